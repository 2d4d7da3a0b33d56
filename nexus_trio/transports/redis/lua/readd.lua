-- A PHP worker claims only one pending entry a minute. So where PHP shares the group, what was
-- handed back is added anew, if that loses nothing: no key order, no attempts, no other group.

local function php_reads_too()
  for _, info in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    if not lease_of(field(info, 'name')) then return true end
  end
end

if not our_group(stream) or is_shared() or not php_reads_too() then return end
for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', 20000, HANDED_BACK)) do
  local id = pending[1]
  local entry = pending[4] == 1 and redis.call('XRANGE', stream, id, id)[1]
  if entry and not string.find(field(entry[2], 'message') or '', '"X-Nexus-Key', 1, true) then
    add(redis.call, stream, unpack(entry[2]))
    redis.call('XACK', stream, group, id)
    redis.call('XDEL', stream, id)
  end
end
