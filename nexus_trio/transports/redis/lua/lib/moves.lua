-- What happens to an indexed entry. Each move changes its consumer and the index together.

local function save(entries)
  local values = {}
  for i, e in ipairs(entries) do
    values[2 * i - 1] = e.name
    values[2 * i] =
      cmsgpack.pack(e.place, e.key, e.type, e.size, e.count, e.crashes, e.due, e.wakes, e.type_name)
  end
  call_with('HSET', records, values)
end

-- Gives pending entries to `consumer` with their delivery counts. XCLAIM's options follow.
local function assign(entries, consumer, ...)
  local batches = {[stream] = {}, [requeued] = {}}
  for _, entry in ipairs(entries) do
    local key, id = locate(entry.name)
    local ids = batches[key][entry.count] or {}
    batches[key][entry.count], ids[#ids + 1] = ids, id
  end
  for key, by_count in pairs(batches) do
    for count, ids in pairs(by_count) do
      for _, option in ipairs({'JUSTID', 'RETRYCOUNT', count, ...}) do ids[#ids + 1] = option end
      redis.call('XCLAIM', key, group, consumer, 0, unpack(ids))
    end
  end
end

-- Makes the first entry on each of these entries' keys ready, if it is queued.
local function advance(entries)
  local seen, firsts, members = {[''] = true}, {}, {}
  for _, entry in ipairs(entries) do
    local key = entry.key
    if not seen[key] then
      seen[key] = true
      local from = '(' .. key
      local first = redis.call('ZRANGEBYLEX', lines, from, from .. END, 'LIMIT', '0', '1')
      firsts[#firsts + 1] = first[1] and string.sub(first[1], NAME_AT)
    end
  end
  local queued = {}
  for i, state in ipairs(index.states(firsts)) do
    if state == 'queued' then queued[#queued + 1] = firsts[i] end
  end
  for i, entry in ipairs(index.load(queued)) do members[i] = ready_member(entry) end
  add_sorted(ready, members)
end

local function withdraw(entries, names)
  local members = {}
  for i, entry in ipairs(entries) do members[i] = ready_member(entry) end
  call_with('ZREM', ready, members)
  call_with('ZREM', deferred, names)
end

local function join_lines(entries)
  local members = {}
  for _, entry in ipairs(entries) do
    if entry.key ~= '' then members[#members + 1] = line_member(entry) end
  end
  add_sorted(lines, members)
end

local function erase(entries)
  local names, members = names_of(entries), {}
  for _, entry in ipairs(entries) do
    if entry.key ~= '' then members[#members + 1] = line_member(entry) end
    last_places[entry.key] = nil
  end
  -- Most often all were held, and then none is ready or deferred.
  if call_with('SREM', held, names) ~= #names then withdraw(entries, names) end
  call_with('ZREM', lines, members)
  call_with('HDEL', records, names)
end

-- These are pending no more, so their keys go on.
function index.forget(entries)
  erase(entries)
  advance(entries)
end

local function headers_in(message)
  local bare = string.match(message, '^%z(%Z*)')
  if bare then return cjson.decode(bare) end
  local wrapped = string.sub(message, 1, 2) == 's:' and string.find(message, '"', 1, true)
  return cjson.decode(wrapped and string.sub(message, wrapped + 1, -3) or message).headers
end

-- What the index would hold for a message. `key` is '' if it has none, and `add` gives it a place.
function index.describe(name, message)
  local ok, headers = pcall(headers_in, message)
  if not ok or type(headers) ~= 'table' then headers = {} end
  local key = headers['X-Nexus-Key'] or headers['X-Nexus-Key-Base64']
  return {
    name = name, place = '', key = key and digest(tostring(key)) or '',
    type = digest(type(headers.type) == 'string' and headers.type or ''),
    size = #message, count = 1, crashes = 0, due = 0, wakes = 0,
  }
end

-- Puts described entries at the back of their keys. Each must then be held, queued or deferred.
function index.add(entries)
  if #entries == 0 then return end
  local stale = index.find(names_of(entries)) -- a group that was made anew reads them again
  index.begin_writing()
  index.forget(stale)
  for _, entry in ipairs(entries) do
    local ms, number = position_of(entry.name)
    local last = entry.key ~= '' and index.last_place(entry.key)
    if last then -- ids from two streams need not be in the order of reading
      local last_ms, last_number = struct.unpack('>dd', last)
      if ms < last_ms or ms == last_ms and number <= last_number then
        ms, number = last_ms, last_number + 1
      end
      entry.joined_behind = true
    end
    entry.place = struct.pack('>dd', ms, number)
    last_places[entry.key] = entry.place
  end
  save(entries)
  join_lines(entries)
end

-- Like `load`, but adds those that are not indexed. False is for one that is not in its stream.
function index.load_or_add(names)
  local entries, new = index.load(names), {}
  for i, name in ipairs(names) do
    local fields = not entries[i] and fields_of(name)
    if fields then
      entries[i] = index.describe(name, message_in(fields))
      new[#new + 1] = entries[i]
    end
  end
  index.add(new)
  return entries
end

-- Takes what a worker says of an entry, as a row of {delivery count, crashes, delay, type, and
-- whether it is to wait out that delay here}.
local function apply_row(entry, row, now)
  local count, crashes, delay, type_name, waits_here = unpack(row)
  entry.count, entry.crashes, entry.due = count, crashes, delay > 0 and now + delay + 1 or 0
  entry.wakes = waits_here and entry.due or 0
  if type_name ~= '' and digest(type_name) ~= entry.type then
    entry.type, entry.type_name = digest(type_name), type_name
  end
end

-- Stores changed fields. A ready entry must not change its type, or when it wakes.
function index.update(entries)
  index.begin_writing()
  save(entries)
end

-- A held entry was copied, and the copy takes its place.
function index.rename(entry, name)
  erase({entry})
  entry.name = name
  save({entry})
  join_lines({entry})
end

-- These are with a worker.
function index.hold(entries)
  local names = names_of(entries)
  withdraw(entries, names)
  call_with('SADD', held, names)
end

function index.queue(entries)
  local names, unkeyed, may_be_first = names_of(entries), {}, {}
  assign(entries, HANDED_BACK, 'TIME', 1)
  call_with('SREM', held, names)
  call_with('ZREM', deferred, names)
  for _, entry in ipairs(entries) do
    if entry.key == '' then
      unkeyed[#unkeyed + 1] = ready_member(entry)
    elseif not entry.joined_behind then
      may_be_first[#may_be_first + 1] = entry
    end
  end
  add_sorted(ready, unkeyed)
  advance(may_be_first)
end

-- These stay out of the queue until they wake.
function index.defer(entries)
  local now, names, by_lease, scored = now_ms(), names_of(entries), {}, {}
  for i, entry in ipairs(entries) do
    local _, power = math.frexp(math.max(entry.due - now, 1000))
    by_lease[power] = by_lease[power] or {}
    table.insert(by_lease[power], entry)
    scored[2 * i - 1], scored[2 * i] = entry.wakes, entry.name
  end
  for power, some in pairs(by_lease) do
    assign(some, DEFERRED .. string.format('%.0f', 2 ^ power))
  end
  withdraw(entries, names)
  call_with('SREM', held, names)
  call_with('ZADD', deferred, scored)
end

-- Queues pending entries, given as XPENDING lists them, whose holder has no say in it.
function index.take_back(key, pending)
  local names, found = {}, {}
  for i, each in ipairs(pending) do names[i] = PREFIX[key] .. each[1] end
  for i, entry in ipairs(index.load_or_add(names)) do
    if entry then
      entry.count, found[#found + 1] = pending[i][4], entry
    else
      redis.call('XACK', key, group, pending[i][1])
    end
  end
  index.update(found)
  index.queue(found)
end
