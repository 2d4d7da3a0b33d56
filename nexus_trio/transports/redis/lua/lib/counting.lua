-- Reads at most `most` entries between two ids, and fewer if they are large. Returns how many it
-- read, how many of those are our group's, and the id to go on from, or '' if there are no more.
local function count_entries(key, after, last, most)
  local read, ours, bytes_left, largest, chunk = 0, 0, BATCH_BYTES / 4, 1, 1
  while read < most and bytes_left > 0 do
    chunk = math.min(chunk, most - read, math.ceil(bytes_left / largest))
    local entries = redis.call('XRANGE', key, '(' .. after, last, 'COUNT', chunk)
    for _, entry in ipairs(entries) do
      local size = 0
      for _, part in ipairs(entry[2]) do size = size + #part end
      if size > largest then largest = size end
      if key ~= failed or field(entry[2], 'failed_group') == group then ours = ours + 1 end
      after, bytes_left = entry[1], bytes_left - size
    end
    read = read + #entries
    if #entries < chunk then return read, ours, '' end
    chunk = math.min(chunk * 4, 64) -- sizes are known only after reading, so it starts small
  end
  local has_more = redis.call('XRANGE', key, '(' .. after, last, 'COUNT', 1)[1]
  return read, ours, has_more and after or ''
end
