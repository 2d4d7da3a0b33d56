-- uses: common
-- Takes a stream and an id, and counts one stretch of the entries after it: in the failed stream,
-- only our group's. Returns the count, and the id to go on from if there is more.

local key, after, count = args[1], args[2], 0
for _ = 1, 100 do
  local entries = redis.call('XRANGE', key, '(' .. after, '+', 'COUNT', 20)
  for _, entry in ipairs(entries) do
    if key ~= failed or field(entry[2], 'failed_group') == group then count = count + 1 end
    after = entry[1]
  end
  if #entries < 20 then return {count, ''} end
end
return {count, after}
