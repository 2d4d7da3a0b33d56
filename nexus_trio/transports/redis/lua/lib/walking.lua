-- Going through a part of the queue, one stretch in each script. It writes nothing.
--
-- A walk takes the cursor that the last one returned, or '' to begin, and returns '' at its end.
-- `visit` gets a table with the `message`, and what there is of `name`, `fields`, `record`, `state`,
-- `due` and `count`. A type travels as '=' and its name, and '' stands for none, or for any.

local walk = {}
local room, bytes_left, largest, chunk

function walk.begin() room, bytes_left, largest, chunk = BATCH, BATCH_BYTES / 4, 1, 1 end
walk.begin()

-- Sizes are known only after reading, so the chunks start small.
local function next_chunk()
  local size = math.min(chunk, room, math.ceil(bytes_left / largest))
  chunk = math.min(chunk * 4, 64)
  return size
end

local function spend(message)
  room, bytes_left = room - 1, bytes_left - #message
  if #message > largest then largest = #message end
end

local function has_room() return room > 0 and bytes_left > 0 end

-- Ends this stretch after the chunk that is being visited.
function walk.stop() room = 0 end

local function type_of(item)
  if item.record and item.record.type_name then return '=' .. item.record.type_name end
  local ok, headers = pcall(headers_in, item.message)
  return ok and type(headers) == 'table' and type(headers.type) == 'string' and '=' .. headers.type
    or ''
end

local function is_of_type(item, wanted) return wanted == '' or type_of(item) == wanted end

local function last_read(key)
  local info = our_group(key)
  return info and field(info, 'last-delivered-id') or '0-0'
end

function walk.entries(key, cursor, last, visit)
  if cursor == '' then cursor = '0-0' end
  while has_room() do
    local entries = redis.call('XRANGE', key, '(' .. cursor, last, 'COUNT', next_chunk())
    if #entries == 0 then return '' end
    for i = 1, #entries do
      local id, fields = entries[i][1], entries[i][2]
      local message = message_in(fields)
      spend(message)
      visit({name = (PREFIX[key] or '') .. id, fields = fields, message = message, state = 'ready'})
    end
    cursor = entries[#entries][1]
    if cursor == last then return '' end
  end
  return cursor
end

function walk.unread(key, cursor, last, visit)
  local read = last_read(key)
  return walk.entries(key, (cursor == '' or before(cursor, read)) and read or cursor, last, visit)
end

-- Takes a row of XPENDING. The item has no fields if its entry has left the stream.
local function pending_item(name, pending, record, now)
  local fields, state, due = fields_of(name), state_under(pending[2]), nil
  if state == 'deferred' then
    due = record and record.wakes or now + math.max(lease_of(pending[2]) - pending[3], 1)
  end
  return {
    name = name, fields = fields, message = fields and message_in(fields) or '', record = record,
    state = state == 'held' and 'in-flight' or due and due > now and 'delayed' or 'ready',
    due = due, count = pending[4],
  }
end

-- A consumer's name may follow, to see only what it has.
function walk.pending(key, cursor, last, visit, ...)
  if not has_group[key] then return '' end
  if cursor == '' then cursor = '0-0' end
  local now = now_ms()
  while has_room() do
    local rows = redis.call('XPENDING', key, group, '(' .. cursor, last, next_chunk(), ...)
    if #rows == 0 then return '' end
    local names = {}
    for i, pending in ipairs(rows) do names[i] = PREFIX[key] .. pending[1] end
    for i, record in ipairs(index.load(names)) do
      local item = pending_item(names[i], rows[i], record, now)
      spend(item.message)
      room = room - 1 -- these cost twice as much
      visit(item)
    end
    cursor = rows[#rows][1]
  end
  return cursor
end

-- The members of a sorted set from the score `first` to `last`, which is backwards if it is the
-- lower. The cursor is a score, and how many with that score were passed. `visit` gets a member and
-- its score, and returns true if it has removed it.
local function walk_scores(key, cursor, first, last, visit)
  local score, passed = string.match(cursor, '(%S+) (%d+)')
  score, passed = score or first, tonumber(passed) or 0
  local backwards = tonumber(last) < tonumber(first)
  while has_room() do
    local size, from, to = next_chunk(), nil, nil
    if backwards then
      to = redis.call('ZCOUNT', key, '-inf', score) - 1 - passed
      from = math.max(to - size + 1, redis.call('ZCOUNT', key, '-inf', '(' .. last))
    else
      from = redis.call('ZCOUNT', key, '-inf', '(' .. score) + passed
      to = math.min(from + size, redis.call('ZCOUNT', key, '-inf', last)) - 1
    end
    if to < from then return '' end
    local found = redis.call('ZRANGE', key, from, to, 'WITHSCORES')
    for i = 1, #found, 2 do
      local at = backwards and #found - i or i
      if found[at + 1] ~= score then score, passed = found[at + 1], 0 end
      if not visit(found[at], tonumber(score)) then passed = passed + 1 end
    end
  end
  return score .. ' ' .. passed
end

-- Backwards, it leaves behind what senders add meanwhile, so that it ends however fast they are.
function walk.delayed(cursor, first, last, visit)
  local now = now_ms()
  return walk_scores(delayed, cursor, first, last, function(message, due)
    spend(message)
    return visit({message = message, due = due, state = due > now and 'delayed' or 'ready'})
  end)
end

function walk.retries(cursor, first, last, visit)
  local now = now_ms()
  return walk_scores(deferred, cursor, first, last, function(name)
    local pending = pending_as(name)
    local waits = pending and state_under(pending[2]) == 'deferred'
    local item = waits and pending_item(name, pending, index.load({name})[1], now)
    spend(item and item.message or '')
    room = room - 1
    if item then visit(item) end
  end)
end
