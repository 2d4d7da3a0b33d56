-- Takes a count and a size. Returns the ids in one string, the messages, and the delivery counts
-- of those at the start that had been delivered before.

local limit, bytes_left = tonumber(args[1]), tonumber(args[2])
local ids, messages, counts, taken, largest = {}, {}, {}, 0, 1
local SUSPECT = 1000000 -- see delivery_count in wire.py

local function has_room() return taken < limit and bytes_left > 0 end

local function take(key, entry)
  local fields = entry[2]
  local message = fields[1] == 'message' and fields[2] or field(fields, 'message') or ''
  taken = taken + 1
  ids[taken], messages[taken] = key == stream and entry[1] or PREFIX[key] .. entry[1], message
  bytes_left = bytes_left - #message
  if #message > largest then largest = #message end
end

local function claim(key)
  local holders = {}
  for _, pending in ipairs(claimable(key, limit)) do
    if not has_room() then break end
    local id, holder, count = pending[1], pending[2], pending[4]
    local entry = redis.call('XRANGE', key, id, id)[1]
    if entry then
      if holder ~= HANDED_BACK and count % (2 * SUSPECT) < SUSPECT then count = count + SUSPECT end
      redis.call('XCLAIM', key, group, me, 0, id, 'JUSTID', 'RETRYCOUNT', count)
      take(key, entry)
      counts[taken] = count
    else -- trimmed or deleted
      redis.call('XACK', key, group, id)
    end
    holders[holder] = true
  end
  for holder in pairs(holders) do forget_if_empty(key, holder) end
end

-- Sizes are known only after reading, so the chunks start small.
local function read(key)
  local chunk = 1
  while has_room() do
    chunk = math.min(chunk, limit - taken, math.ceil(bytes_left / largest))
    local reply = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', chunk, 'STREAMS', key, '>')
    local entries = reply and reply[1] and reply[1][2] or {}
    for _, entry in ipairs(entries) do
      if bytes_left > 0 then take(key, entry) else hand_back(key, entry[1]) end
    end
    if #entries < chunk then return end
    chunk = math.min(chunk * 4, 256)
  end
end

if options.auto_setup then join(stream) end
local keys = sources()
if keys[#keys] ~= stream then
  return redis.error_reply('NOGROUP the stream or its group is missing, and auto_setup is off')
end
if limit > 0 then
  move_due()
  for _, key in ipairs(keys) do claim(key) end
  for _, key in ipairs(keys) do read(key) end
end
return {table.concat(ids, ' '), messages, counts}
