-- The start of every script. Redis runs a script with nothing in between, but never undoes one
-- that fails: so a copy is always written before its original is removed.

local stream, delayed, failed, requeued = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local overdue_since = KEYS[11] -- index.lua names those in between
local options = cjson.decode(ARGV[1])
local group, me = options.group, options.consumer
local args = {}
for i = 2, #ARGV do args[i - 1] = ARGV[i] end

-- Redis serves nobody else during a script, so each deals with about this much at most.
local BATCH, BATCH_BYTES = 2000, 16 * 2 ^ 20

-- Holds what the group has read and no worker has. Such an entry looks ancient, so PHP workers
-- take it too.
local HANDED_BACK = 'nexus-trio:handed-back'
-- Begins the names that hold retries. Each ends in a lease that outlasts its retries' waits, so a
-- worker that knows only leases takes them late, and not early or never.
local DEFERRED = 'nexus-trio:deferred:nexus-trio:lease='
-- A delivery count from here up holds attempts, or marks a suspect: see wire.py.
local SUSPECT = 1000000
-- Two streams can hold the same id, so an entry's name is its id with this prefix.
local PREFIX = {[stream] = '', [requeued] = 'requeued-'}

-- Returns the stream and the id.
local function locate(name)
  if string.byte(name) == string.byte('r') then return requeued, string.sub(name, 10) end
  return stream, name
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- A full server refuses to store more, unless the script has written already. Only consuming makes
-- room there, so a script that consuming needs first makes this write, which changes nothing.
local function allow_writes() redis.call('ZREM', delayed, '') end

local function field(fields, name)
  for i = 1, #fields, 2 do
    if fields[i] == name then return fields[i + 1] end
  end
end

-- Nil if the entry was trimmed or deleted.
local function fields_of(name)
  local key, id = locate(name)
  local entry = redis.call('XRANGE', key, id, id)[1]
  return entry and entry[2]
end

-- An entry's message, as wire.py reads it. One that has the fields `body` and `headers` in place
-- of `message` is given as a zero byte, the headers, another zero byte and the body.
local function message_in(fields)
  if fields[1] == 'message' then return fields[2] end
  local message, body = field(fields, 'message'), field(fields, 'body')
  if message or not body then return message or '' end
  return '\0' .. string.gsub(field(fields, 'headers') or '', '%z', '?') .. '\0' .. body
end

-- The name of the entry that this one is a copy of. A producer may have a field of that name too.
local function first_id_in(fields)
  for i = #fields - 1, 1, -2 do
    if fields[i] == 'first_id' then
      local id = string.gsub(fields[i + 1], '^requeued%-', '')
      return string.find(id, '^%d+%-%d+$') and fields[i + 1] or nil
    end
  end
end

-- A script can give a command 8,000 arguments at most. So a copy of an entry with thousands of
-- fields has those that are not read here in one, as a MessagePack array of names and values.
local function copyable(fields)
  if #fields <= 6000 then return fields end
  local kept, rest, read = {}, {}, {message = true, body = true, headers = true}
  for i = 1, #fields, 2 do
    local list = read[fields[i]] and kept or rest
    list[#list + 1], list[#list + 2], read[fields[i]] = fields[i], fields[i + 1], nil
  end
  kept[#kept + 1], kept[#kept + 2] = 'packed_fields', cmsgpack.pack(rest)
  local first_id = first_id_in(fields)
  if first_id then kept[#kept + 1], kept[#kept + 2] = 'first_id', first_id end
  return kept
end

-- For a copy of the entry `name`. A message with no id of its own goes by its first name.
local function with_first_id(fields, name)
  if not first_id_in(fields) then fields[#fields + 1], fields[#fields + 2] = 'first_id', name end
  return copyable(fields)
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

-- The group's next entries, which are then pending under our name.
local function read_new(key, count)
  local reply = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', count, 'STREAMS', key, '>')
  return reply and reply[1] and reply[1][2] or {}
end

-- Consumers

-- In milliseconds. Our consumers carry it in their names; for any other this is nil.
local function lease_of(consumer)
  if consumer == HANDED_BACK then return '0' end
  return string.match(consumer, ':nexus%-trio:lease=(%d+)$')
end

-- What it means for an entry to be pending under this name: 'queued', 'deferred' or 'held'.
local function state_under(consumer)
  if consumer == HANDED_BACK then return 'queued' end
  return string.sub(consumer, 1, #DEFERRED) == DEFERRED and 'deferred' or 'held'
end

local function php_reads_too()
  for _, info in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    if not lease_of(field(info, 'name')) then return true end
  end
end

-- The consumers that have pending entries, as {name, count}.
local function holders(key)
  return redis.call('XPENDING', key, group)[4] or {}
end

local function count_pending(keys)
  local counts = {queued = 0, deferred = 0, held = 0}
  for _, key in ipairs(keys) do
    for _, holder in ipairs(holders(key)) do
      local state = state_under(holder[1])
      counts[state] = counts[state] + holder[2]
    end
  end
  return counts
end

-- Takes a row of XPENDING.
local function reset_idle_time(key, pending)
  redis.call('XCLAIM', key, group, pending[2], 0, pending[1], 'JUSTID')
end

-- Deleting a consumer would drop its pending entries. A live one comes back with its next read.
local function forget_if_empty(key, consumer)
  if lease_of(consumer) and #redis.call('XPENDING', key, group, '-', '+', 1, consumer) == 0 then
    allow_writes()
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
