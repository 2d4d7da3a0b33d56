-- uses: common index moves
-- A PHP worker claims only one pending entry a minute. So where PHP shares the group, what is
-- queued is added anew, if that loses nothing: no key order, no attempts, no other group.
-- Takes the id to start after, and returns the id to go on from if there is more.

if not our_group(stream) or is_shared() or not php_reads_too() then return '' end
index.open()
local queued = redis.call('XPENDING', stream, group, '(' .. args[1], '+', 500, HANDED_BACK)
local bytes_left, after = BATCH_BYTES, ''
for i, pending in ipairs(queued) do
  local id = pending[1]
  local entry = pending[4] < SUSPECT and index.load({id})[1]
  local is_plain = entry and entry.key == '' and entry.crashes == 0 and entry.due <= now_ms()
  local fields = is_plain and fields_of(id)
  if fields then
    if type(add(redis.pcall, stream, unpack(with_first_id(fields, id)))) == 'table' then break end
    redis.call('XACK', stream, group, id)
    redis.call('XDEL', stream, id)
    index.forget({entry})
    bytes_left = bytes_left - entry.size
  end
  if i == 500 or bytes_left <= 0 then
    after = id
    break
  end
end
index.close()
return after
