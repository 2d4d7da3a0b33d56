-- Takes how many entries we hold, a verb, a JSON list of names, a JSON list with a row of values
-- for each, and perhaps a spare copy of each message. Returns the names that are no longer ours and
-- those that it needs a spare copy of, and leaves both alone. Nil means that it must run again.

local holding, verb, names = args[1], args[2], cjson.decode(args[3])
local asked, rows, spares = {[stream] = names, [requeued] = {}}, {}, {}
if args[4] ~= '[]' or string.find(args[3], PREFIX[requeued], 1, true) then -- not for a plain ack
  asked[stream] = {}
  local values = cjson.decode(args[4])
  for i, name in ipairs(names) do
    local key, id = locate(name)
    table.insert(asked[key], id)
    rows[name], spares[name] = values[i], args[4 + i]
  end
end

local lost, trimmed = {}, {}
local function still_ours(key, ids)
  local exists, ours = our_group(key), {}
  -- If as many are pending under our name as we hold, none was taken from us.
  local countable = exists and key == stream
    and (not our_group(requeued) or #redis.call('XPENDING', requeued, group, '-', '+', 1, me) == 0)
  for _, holder in ipairs(countable and holders(key) or {}) do
    if holder[1] == me and holder[2] == holding then return ids end
  end
  -- A batch is most often one run of ids, which this finds in one call.
  local run = exists and redis.call('XPENDING', key, group, ids[1], '+', #ids, me) or {}
  for i = 1, #ids do
    local id = ids[i]
    local in_run = run[i] and run[i][1] == id
    if in_run or exists and #redis.call('XPENDING', key, group, id, id, '1', me) > 0 then
      ours[#ours + 1] = id
    else
      lost[#lost + 1] = PREFIX[key] .. id
    end
  end
  return ours
end

local function names_in(key, ids)
  if key == stream then return ids end
  local prefixed = {}
  for i, id in ipairs(ids) do prefixed[i] = PREFIX[key] .. id end
  return prefixed
end

local function fields_or_spare(name)
  local fields = fields_of(name) or spares[name] and {'message', spares[name]}
  if not fields then trimmed[#trimmed + 1] = name end
  return fields
end

-- Deleting

local shared, acked = is_shared(), {}
local function finish(key, ids, delete)
  redis.call('XACK', key, group, unpack(ids))
  if key == requeued or (delete and not shared) then
    redis.call('XDEL', key, unpack(ids))
  elseif shared then
    for _, id in ipairs(ids) do acked[#acked + 1] = id end
  end
end

-- Drops the start of the stream, as far as every group has acked it.
local function trim()
  local keep, waits, infos = nil, false, groups(stream)
  for _, info in ipairs(infos) do
    local ms, number = string.match(field(info, 'last-delivered-id'), '(%d+)-(%d+)')
    local oldest = redis.call('XPENDING', stream, field(info, 'name'), '-', '+', 1)[1]
    local needed = oldest and oldest[1] or string.format('%s-%.0f', ms, number + 1)
    if not keep or before(needed, keep) then keep = needed end
    waits = waits or oldest and state_under(oldest[2]) ~= 'held'
  end
  redis.call('XTRIM', stream, 'MINID', keep)
  -- An entry that waits for a day must not keep that day's messages in the stream.
  for _, id in ipairs(waits and acked or {}) do
    local needed = false
    for _, info in ipairs(infos) do
      needed = needed or before(field(info, 'last-delivered-id'), id)
        or #redis.call('XPENDING', stream, field(info, 'name'), id, id, '1') > 0
    end
    if not needed then redis.call('XDEL', stream, id) end
  end
end

-- Storing. A row is {delivery count, crashes, delay, type}.

-- Returns the entries that were left without a delay, and those with one.
local function store(stored, new_names)
  local now, at_once, later = now_ms(), {}, {}
  for i, entry in ipairs(index.load_or_add(new_names or stored)) do
    local count, crashes, delay, type_name = unpack(rows[stored[i]])
    if entry then
      entry.count, entry.crashes, entry.due = count, crashes, delay > 0 and now + delay + 1 or 0
      if type_name ~= '' then entry.type = digest(type_name) end
      table.insert(delay > 0 and later or at_once, entry)
    elseif verb ~= 'record' then
      local key, id = locate(stored[i])
      redis.call('XACK', key, group, id)
    end
  end
  index.update(at_once)
  index.update(later)
  return at_once, later
end

-- Moves an entry to the group's own stream, which nobody trims, and returns its new name.
local function shelter(name, fields)
  index.allow_writes()
  join(requeued)
  local copy = PREFIX[requeued] .. add(redis.call, requeued, unpack(with_first_id(fields, name)))
  read_new(requeued, 1)
  local key, id = locate(name)
  finish(key, {id}, options.delete_after_ack)
  local entry = index.load({name})[1]
  if entry then index.rename(entry, copy) end
  return copy
end

-- `shelter` reads its copy back, so nothing may be unread there. Returns true if something was.
local function queue_unread()
  local unread = {}
  for i, entry in ipairs(our_group(requeued) and read_new(requeued, 20) or {}) do
    unread[i] = {entry[1], me, 0, 1}
  end
  if #unread > 0 then index.take_back(requeued, unread) end
  return #unread > 0
end

local may_be_trimmed = options.max_entries ~= '0'
local function hand_back(key, ids)
  local old, new = {}, {}
  for _, name in ipairs(names_in(key, ids)) do
    local waits = rows[name][3] > 0
    local fields = waits and fields_or_spare(name)
    if fields or not waits then
      local moves = fields and (spares[name] or may_be_trimmed and key == stream)
      old[#old + 1], new[#new + 1] = name, moves and shelter(name, fields) or name
    end
  end
  local at_once, later = store(old, new)
  index.defer(later, verb == 'release')
  index.queue(at_once)
end

-- Verbs

local verbs = {release = hand_back, defer = hand_back}

function verbs.ack(key, ids)
  finish(key, ids, options.delete_after_ack)
  if index.exists then index.forget(index.find(names_in(key, ids))) end
end

-- A row is {error, traceback, attempts}.
function verbs.park(key, ids)
  local parked = {}
  for i, name in ipairs(names_in(key, ids)) do
    local fields = fields_or_spare(name)
    if fields then
      local reason, traceback, attempts = unpack(rows[name])
      redis.call('XADD', failed, '*', 'failed_format', '1', 'failed_group', group,
        'failed_id', name, 'failed_error', reason, 'failed_traceback', traceback,
        'failed_attempts', attempts, unpack(fields))
      finish(key, {ids[i]}, options.delete_after_reject)
      parked[#parked + 1] = name
    end
  end
  index.forget(index.find(parked))
end

function verbs.renew(key, ids)
  ids[#ids + 1] = 'JUSTID'
  redis.call('XCLAIM', key, group, me, 0, unpack(ids))
end

function verbs.record(key, ids)
  for _, entries in ipairs({store(names_in(key, ids))}) do
    assign(entries, me)
    index.hold(entries)
  end
end

index.open()
if verbs[verb] == hand_back and (may_be_trimmed or #args > 4) and queue_unread() then
  index.close()
  return nil
end
local ours = {}
for key, ids in pairs(asked) do ours[key] = #ids > 0 and still_ours(key, ids) or {} end
for _, key in ipairs({requeued, stream}) do
  if #ours[key] > 0 then verbs[verb](key, ours[key]) end
end
index.close()
if #acked > 0 and options.delete_after_ack and options.delete_after_reject then trim() end
return {lost, trimmed}
