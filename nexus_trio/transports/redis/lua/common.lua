-- The start of every script. Redis runs a script with nothing in between, but never undoes one
-- that fails: so a copy is always written before its original is removed.

local stream, delayed, failed, requeued = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local options = cjson.decode(ARGV[1])
local group, me = options.group, options.consumer
local args = {}
for i = 2, #ARGV do args[i - 1] = ARGV[i] end

-- Holds what workers have handed back. Such an entry looks ancient, so PHP workers take it too.
local HANDED_BACK = 'nexus-trio:handed-back'
-- Two streams can hold the same id, so a delivery from the group's own stream has a prefix.
local PREFIX = {[stream] = '', [requeued] = 'requeued-'}

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function field(fields, name)
  for i = 1, #fields, 2 do
    if fields[i] == name then return fields[i + 1] end
  end
end

local function before(a, b)
  local a_ms, a_count = string.match(a, '(%d+)-(%d+)')
  local b_ms, b_count = string.match(b, '(%d+)-(%d+)')
  if a_ms ~= b_ms then return tonumber(a_ms) < tonumber(b_ms) end
  return tonumber(a_count) < tonumber(b_count)
end

-- Groups

local function groups(key)
  return redis.call('EXISTS', key) == 1 and redis.call('XINFO', 'GROUPS', key) or {}
end

local function our_group(key)
  for _, info in ipairs(groups(key)) do
    if field(info, 'name') == group then return info end
  end
end

local function join(key)
  if not our_group(key) then redis.call('XGROUP', 'CREATE', key, group, '0', 'MKSTREAM') end
end

local function is_shared()
  return #groups(stream) > (our_group(stream) and 1 or 0)
end

-- The streams on which our group exists.
local function sources()
  local keys = {}
  for _, key in ipairs({requeued, stream}) do
    if our_group(key) then keys[#keys + 1] = key end
  end
  return keys
end

-- Leases

-- In milliseconds. Our consumers carry it in their names; for any other this is nil.
local function lease_of(consumer)
  if consumer == HANDED_BACK then return '0' end
  return string.match(consumer, ':nexus%-trio:lease=(%d+)$')
end

-- Pending entries that anyone may take, oldest first, as {id, consumer, idle, delivery count}.
local function claimable(key, limit)
  local found = {}
  for _, holder in ipairs(redis.call('XPENDING', key, group)[4] or {}) do
    local lease = lease_of(holder[1]) or options.foreign_lease
    local overdue = redis.call('XPENDING', key, group, 'IDLE', lease, '-', '+', limit, holder[1])
    for _, entry in ipairs(overdue) do found[#found + 1] = entry end
  end
  table.sort(found, function(a, b) return before(a[1], b[1]) end)
  return found
end

local function hand_back(key, id, ...)
  redis.call('XCLAIM', key, group, HANDED_BACK, 0, id, 'JUSTID', 'TIME', 1, ...)
end

-- Deleting a consumer would drop its pending entries. A live one comes back with its next read.
local function forget_if_empty(key, consumer)
  if lease_of(consumer) and #redis.call('XPENDING', key, group, '-', '+', 1, consumer) == 0 then
    redis.call('XGROUP', 'DELCONSUMER', key, group, consumer)
  end
end

-- Adding

local function add(call, key, ...)
  if key == stream and options.max_entries ~= '0' then
    return call('XADD', key, 'MAXLEN', '~', options.max_entries, '*', ...)
  end
  return call('XADD', key, '*', ...)
end

-- Returns true if more are due than one script should move.
local function move_due()
  local now = now_ms()
  for _ = 1, 50 do
    local due = redis.call('ZRANGEBYSCORE', delayed, '-inf', now, 'LIMIT', 0, 20)
    for _, message in ipairs(due) do
      -- A full server refuses this, and only consuming makes room.
      if type(add(redis.pcall, stream, 'message', message)) == 'table' then return false end
      redis.call('ZREM', delayed, message)
    end
    if #due < 20 then return false end
  end
  return true
end
