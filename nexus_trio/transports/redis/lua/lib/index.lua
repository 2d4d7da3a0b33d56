-- A group's index of its pending entries: what they wait for, and which may go next.
--
-- Messages never leave their stream for it, and the list of pending entries stays the truth, so
-- repair.lua can rebuild it. An entry is indexed once it has a key, has to wait, or has something
-- stored for it. It is then held, deferred or queued, and a queued one is also ready unless an
-- earlier one has its key.
--
-- A script calls `index.open` before it uses the index, and `index.close` once it may have changed.

local records = KEYS[5] -- a hash, from an entry's name to the rest of the table that `load` gives
local lines = KEYS[6] -- key .. place .. name, sorted as bytes: each key's entries in their order
local ready = KEYS[7] -- type .. turn .. name, sorted as bytes
local deferred = KEYS[8] -- names, scored by when they wake
local held = KEYS[9] -- a set of names
local summary = KEYS[10] -- a hash: the format, the sizes of the five above, and a sweep's position

local index = {}
local FORMAT = '2'
local NAME_AT = 33 -- a key, a type, a place and a turn take 16 bytes each
local END = '\255' -- sorts after any place

-- Plumbing

-- Ends a command with all of `list`, and returns the replies. Lua can unpack only so many at once.
local function call_with(command, key, list)
  local all = {}
  for first = 1, #list, 4000 do
    local reply = redis.call(command, key, unpack(list, first, math.min(first + 3999, #list)))
    if first == 1 then
      all = reply
    elseif type(reply) == 'table' then
      for i = 1, #reply do all[first + i - 1] = reply[i] end
    end
  end
  return all
end

local function names_of(entries)
  local names = {}
  for i = 1, #entries do names[i] = entries[i].name end
  return names
end

local function add_sorted(key, members)
  local scored = {}
  for i = 1, #members do scored[2 * i - 1], scored[2 * i] = '0', members[i] end
  call_with('ZADD', key, scored)
end

local digests = {}
local function digest(text)
  digests[text] = digests[text] or string.sub(redis.sha1hex(text), 1, 16)
  return digests[text]
end

local function line_member(entry) return entry.key .. entry.place .. entry.name end

-- A retry has its turn as if it had been sent when it woke, or retries could keep the rest out.
local function ready_member(entry)
  local turn = entry.wakes > 0 and struct.pack('>dd', entry.wakes, 0) or entry.place
  return entry.type .. turn .. entry.name
end

-- The two numbers of an entry's id. A place is such a pair, packed so that it sorts as bytes.
local function position_of(name)
  local ms, number = string.match(name, '(%d+)%-(%d+)')
  return tonumber(ms), tonumber(number)
end

-- Opening and closing

local function sizes()
  return {
    redis.call('HLEN', records), redis.call('SCARD', held), redis.call('ZCARD', deferred),
    redis.call('ZCARD', lines), redis.call('ZCARD', ready),
  }
end

function index.clear()
  redis.call('UNLINK', records, lines, ready, deferred, held, summary)
  index.exists, index.sweep, index.sizes = false, nil, nil
end

function index.begin_writing()
  allow_writes()
  index.exists = true
end

-- This repairs nothing, and needs no `close`. Returns the summary, if there is an index.
function index.open_to_read()
  index.exists = redis.call('EXISTS', records, lines, ready, deferred, held, summary) > 0
  if not index.exists then return end
  local stored = redis.call('HMGET', summary, 'format', 'sizes', 'sweep')
  if stored[1] and stored[1] ~= FORMAT then
    error('the index ' .. summary .. ' needs a newer version of nexus-trio', 0)
  end
  return stored
end

function index.open()
  local stored = index.open_to_read()
  if not stored then return end
  index.sizes, index.sweep = table.concat(sizes(), ' '), stored[3] or nil
  index.stored_sweep = index.sweep
  if index.sizes ~= stored[2] then -- a part was deleted or evicted, or a script failed half way
    index.clear()
    index.sweep = ''
  end
end

function index.close()
  if not (index.exists or index.sweep) then return end
  local now = sizes()
  local text = table.concat(now, ' ')
  if now[1] == 0 and not index.sweep then return index.clear() end
  if text == index.sizes and index.sweep == index.stored_sweep then return end
  redis.call('HDEL', summary, 'sweep')
  redis.call('HSET', summary, 'format', FORMAT, 'sizes', text)
  if index.sweep then redis.call('HSET', summary, 'sweep', index.sweep) end
end

-- Reading

function index.counts()
  if not index.exists then return {queued = 0, deferred = 0, held = 0} end
  local all, with_workers, waiting = unpack(sizes())
  return {queued = all - with_workers - waiting, deferred = waiting, held = with_workers}
end

-- In the order of `names`, with false for one that is not indexed. `count` is the delivery count,
-- `due` is when its retry may run, and `wakes` is the same unless it is to wait in a worker.
-- `type_name` is there only if a worker has given it another type than its header does.
function index.load(names)
  local entries = index.exists and call_with('HMGET', records, names) or {}
  for i = 1, #names do
    if entries[i] then
      local place, key, type, size, count, crashes, due, wakes, type_name =
        cmsgpack.unpack(entries[i])
      entries[i] = {
        name = names[i], place = place, key = key, type = type, size = size, count = count,
        crashes = crashes, due = due, wakes = wakes, type_name = type_name,
      }
    else
      entries[i] = false
    end
  end
  return entries
end

-- Those of `names` that are indexed.
function index.find(names)
  local found = {}
  for _, entry in ipairs(index.exists and index.load(names) or {}) do
    if entry then found[#found + 1] = entry end
  end
  return found
end

function index.states(names)
  local states = call_with('SMISMEMBER', held, names)
  local wakes = call_with('ZMSCORE', deferred, names)
  for i = 1, #names do
    states[i] = states[i] == 1 and 'held' or wakes[i] and 'deferred' or 'queued'
  end
  return states
end

-- The names of up to `count` entries right behind this one, on its key.
function index.behind(entry, count)
  local from, to = '(' .. line_member(entry), '(' .. entry.key .. END
  local names = redis.call('ZRANGEBYLEX', lines, from, to, 'LIMIT', '0', count)
  for i = 1, #names do names[i] = string.sub(names[i], NAME_AT) end
  return names
end

local last_places = {}
-- The place of the last entry on `key`, or false.
function index.last_place(key)
  if last_places[key] == nil then
    local last = index.exists
      and redis.call('ZREVRANGEBYLEX', lines, '(' .. key .. END, '(' .. key, 'LIMIT', '0', '1')[1]
    last_places[key] = last and string.sub(last, 17, 32) or false
  end
  return last_places[key]
end

-- Takes a JSON list of names.
function index.type_set(json)
  local types = {}
  for _, name in ipairs(cjson.decode(json)) do types[digest(name)] = true end
  return types
end

-- Up to `most` types that have ready entries, the one with the oldest entry first. The search
-- starts anywhere, so that every type has its turn however many there are.
function index.ready_types(skipped, most)
  if not index.exists then return {} end
  local types, oldest, start = {}, {}, digest(tostring(now_ms()))
  for _, range in ipairs({{'[' .. start, '+'}, {'-', '(' .. start}}) do
    while #types < most do
      local first = redis.call('ZRANGEBYLEX', ready, range[1], range[2], 'LIMIT', '0', '1')[1]
      if not first then break end
      local type = string.sub(first, 1, 16)
      if not skipped[type] then
        types[#types + 1], oldest[type] = type, struct.unpack('>d', first, 17)
      end
      range[1] = '(' .. type .. END
    end
  end
  table.sort(types, function(a, b) return oldest[a] < oldest[b] end)
  return types
end

function index.ready(type, count)
  local names = redis.call('ZRANGEBYLEX', ready, '(' .. type, '(' .. type .. END, 'LIMIT', 0, count)
  for i = 1, #names do names[i] = string.sub(names[i], NAME_AT) end
  return index.load(names)
end

function index.due(now, count)
  if not index.exists then return {} end
  return redis.call('ZRANGEBYSCORE', deferred, '-inf', now, 'LIMIT', 0, count)
end

function index.count_due(now) return redis.call('ZCOUNT', deferred, '-inf', now) end

function index.next_wake()
  return tonumber(redis.call('ZRANGE', deferred, 0, 0, 'WITHSCORES')[2]) or math.huge
end

-- Names at random: some of the held, and some of all.
function index.sample(of_held, of_all)
  return redis.call('SRANDMEMBER', held, of_held), redis.call('HRANDFIELD', records, of_all)
end
