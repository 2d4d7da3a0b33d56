-- uses: common
-- Takes a stream and the ids to count after and up to, and counts one stretch: in the failed stream,
-- only our group's entries. Returns the count, and the id to go on from if there is more.

local key, after, last, count = args[1], args[2], args[3], 0
for _ = 1, 100 do
  local entries = redis.call('XRANGE', key, '(' .. after, last, 'COUNT', 20)
  for _, entry in ipairs(entries) do
    if key ~= failed or field(entry[2], 'failed_group') == group then count = count + 1 end
    after = entry[1]
  end
  if #entries < 20 then return {count, ''} end
end
return {count, after}
