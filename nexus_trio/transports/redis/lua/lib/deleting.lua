-- Taking finished entries out of a stream that other groups may read too.

local shared, acked = is_shared(), {}

-- A script that calls this ends with `trim`.
local function finish(key, ids, delete)
  redis.call('XACK', key, group, unpack(ids))
  if key == requeued or (delete and not shared) then
    redis.call('XDEL', key, unpack(ids))
  elseif shared then
    for _, id in ipairs(ids) do acked[#acked + 1] = id end
  end
end

local function before(a, b)
  local a_ms, a_count = string.match(a, '(%d+)-(%d+)')
  local b_ms, b_count = string.match(b, '(%d+)-(%d+)')
  if a_ms ~= b_ms then return tonumber(a_ms) < tonumber(b_ms) end
  return tonumber(a_count) < tonumber(b_count)
end

-- Drops the start of a shared stream, as far as every group has acked it.
local function trim()
  if #acked == 0 or not (options.delete_after_ack and options.delete_after_reject) then return end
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
