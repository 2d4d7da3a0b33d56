-- uses: common
-- Takes a stream and the ids to count after and up to, and reads one stretch. Returns how many
-- entries it read, how many of those are our group's, and the id to go on from if there is more.

local key, after, last, read, ours = args[1], args[2], args[3], 0, 0
while read < BATCH do
  local entries = redis.call('XRANGE', key, '(' .. after, last, 'COUNT', 20)
  for _, entry in ipairs(entries) do
    if key ~= failed or field(entry[2], 'failed_group') == group then ours = ours + 1 end
    after = entry[1]
  end
  read = read + #entries
  if #entries < 20 then return {read, ours, ''} end
end
return {read, ours, after}
