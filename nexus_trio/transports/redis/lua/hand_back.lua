-- uses: common index moves holding deleting
-- Queues entries, and defers those with a delay. Returns nil if it must be called again.
-- `apply_row` says what a row is.

local stream_is_capped = options.max_entries ~= '0'

-- Moves an entry to the group's own stream, which nobody trims, and returns its new name.
local function move_to_requeued(name, fields)
  index.begin_writing()
  join(requeued)
  local copy = PREFIX[requeued] .. add(redis.call, requeued, unpack(with_first_id(fields, name)))
  read_new(requeued, 1)
  local key, id = locate(name)
  finish(key, {id}, options.delete_after_ack)
  local entry = index.load({name})[1]
  if entry then index.rename(entry, copy) end
  rows[copy] = rows[name]
  return copy
end

-- That move reads its copy back, so nothing may be unread there. Returns true if something was.
local function queue_unread()
  local unread = {}
  for i, entry in ipairs(our_group(requeued) and read_new(requeued, 20) or {}) do
    unread[i] = {entry[1], me, 0, 1}
  end
  if #unread > 0 then index.take_back(requeued, unread) end
  return #unread > 0
end

-- A retry must outlive the trimming of its stream. Returns its name then, or nil if it cannot yet.
local function keep_safe(name)
  if rows[name][3] == 0 then return name end
  local fields = fields_or_spare(name)
  local moves = fields and (spares[name] or stream_is_capped and locate(name) == stream)
  return moves and move_to_requeued(name, fields) or fields and name
end

local function hand_back(key, ids)
  local safe, now, at_once, later = {}, now_ms(), {}, {}
  for _, name in ipairs(names_in(key, ids)) do safe[#safe + 1] = keep_safe(name) or nil end
  for i, entry in ipairs(index.load_or_add(safe)) do
    if entry then
      apply_row(entry, rows[entry.name], now)
      table.insert(entry.due > 0 and later or at_once, entry)
    else -- it has left the stream
      redis.call('XACK', key, group, (select(2, locate(safe[i]))))
    end
  end
  index.update(later)
  index.update(at_once)
  index.defer(later)
  index.queue(at_once)
end

index.open()
local must_wait = (stream_is_capped or next(spares)) and queue_unread()
local answer = not must_wait and with_ours(hand_back)
index.close()
trim()
return answer
