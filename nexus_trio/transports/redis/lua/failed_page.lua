-- uses: common
-- Takes the ids to read after and up to ('' for the newest), a count and a size.
-- Returns our group's entries, the id to go on from if there is more, and the id to end at.

local after, last, bytes_left, page = args[1], args[2], tonumber(args[4]), {}
if last == '' then
  local newest = redis.call('XREVRANGE', failed, '+', '-', 'COUNT', 1)[1]
  last = newest and newest[1] or '0-1'
end
for _ = 1, tonumber(args[3]) do
  local entry = redis.call('XRANGE', failed, '(' .. after, last, 'COUNT', 1)[1]
  if not entry then return {page, '', last} end
  after = entry[1]
  if field(entry[2], 'failed_group') == group then page[#page + 1] = entry end
  for _, part in ipairs(entry[2]) do bytes_left = bytes_left - #part end
  if bytes_left <= 0 then break end
end
return {page, after, last}
