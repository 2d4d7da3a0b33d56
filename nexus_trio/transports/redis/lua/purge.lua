-- uses: common index moves repair deleting walking
-- Takes a cursor, a type, the name of a walk, and then a stream and its last id if it has one.
-- Returns the cursor, or nil to be called again with the same, and how many messages it deleted.

local cursor, wanted, part, key, last = unpack(args)
local count = 0

local function id_of(item) return (select(2, locate(item.name))) end

local function purge_delayed()
  if shared then -- they are every group's, until they are in the stream
    return not move_due() and ''
  end
  return walk.delayed(cursor, 'inf', '-inf', function(item)
    if not is_of_type(item, wanted) then return false end
    count = count + redis.call('ZREM', delayed, item.message)
    return true
  end)
end

local function purge_pending()
  local ids, indexed, names = {}, {}, holders(key)
  local next_cursor = walk.pending(key, cursor, last, function(item)
    if item.state ~= 'in-flight' and is_of_type(item, wanted) then
      ids[#ids + 1], indexed[#indexed + 1] = id_of(item), item.record or nil
    end
  end)
  count = #ids
  if count > 0 then
    finish(key, ids, true)
    index.forget(indexed)
    for _, holder in ipairs(names) do forget_if_empty(key, holder[1]) end
  end
  return next_cursor
end

local function delete_unread()
  local ids = {}
  local next_cursor = walk.unread(key, cursor, last, function(item)
    if is_of_type(item, wanted) then ids[#ids + 1] = id_of(item) end
  end)
  if #ids > 0 then count = redis.call('XDEL', key, unpack(ids)) end
  return next_cursor
end

-- Other groups need these entries, so ours reads and acks them. What it has to read on the way
-- goes to the index, which costs memory, so it reads on only when it has seen one to ack.
local function pass_unread()
  local has_found = false
  local next_cursor = walk.unread(key, cursor, last, function(item)
    has_found = has_found or is_of_type(item, wanted)
    if has_found then walk.stop() end
  end)
  if not has_found then return next_cursor end

  local ids, kept = {}, {}
  walk.begin()
  walk.unread(key, '', last, function(item)
    if is_of_type(item, wanted) then
      ids[#ids + 1] = id_of(item)
    else
      kept[#kept + 1] = index.describe(item.name, item.message)
    end
  end)
  read_new(key, #ids + #kept)
  count = #ids
  if count > 0 then finish(key, ids, true) end
  index.add(kept)
  index.queue(kept)
  forget_if_empty(key, me)
  return false
end

allow_writes()
open_and_compare()
if index.sweep then sweep() end -- it goes first, as in a fetch
if index.sweep then
  cursor = false
elseif part == 'delayed' then
  cursor = purge_delayed()
elseif part == 'pending' then
  cursor = has_group[key] and purge_pending() or ''
else
  cursor = (shared and key == stream and pass_unread or delete_unread)()
end
index.close()
trim()
return {cursor, count}
