-- uses: common index
-- Returns for how many milliseconds the oldest ready message has waited. It looks only at the front
-- of each place where one can be.

local FRONT = 200
local now = now_ms()
local oldest = now

-- A retry has waited since it fell due, so the first of these need not be the oldest.
local function consider(names)
  for i, record in ipairs(index.load(names)) do
    oldest = math.min(oldest, math.max(position_of(names[i]), record and record.due or 0))
  end
end

index.open_to_read()
for _, key in ipairs({stream, requeued}) do
  local info, queued = our_group(key), {}
  local read = info and field(info, 'last-delivered-id') or '0-0'
  local unread = redis.call('XRANGE', key, '(' .. read, '+', 'COUNT', 1)[1]
  if unread then oldest = math.min(oldest, (position_of(unread[1]))) end
  local pending = info and redis.call('XPENDING', key, group, '-', '+', FRONT, HANDED_BACK) or {}
  for i, each in ipairs(pending) do queued[i] = PREFIX[key] .. each[1] end
  consider(queued)
end
consider(index.due(now, FRONT))
if redis.call('ZCOUNT', delayed, '-inf', now) > 0 then
  oldest = math.min(oldest, tonumber(redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2]))
end
return now - math.max(oldest, 0)
