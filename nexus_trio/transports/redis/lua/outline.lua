-- uses: common deleting
-- Returns what walks need to know: the server's time; for each stream of the queue its key, its
-- last id and the consumers that workers have entries under; and the failed stream's last id.

-- An entry can be pending although it has left the stream.
local function last_id(key)
  local newest, info = redis.call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1], our_group(key)
  local last, read = newest and newest[1] or '0-1', info and field(info, 'last-delivered-id')
  return read and before(last, read) and read or last
end

local streams = {}
for i, key in ipairs({requeued, stream}) do
  local workers = {}
  for _, holder in ipairs(our_group(key) and holders(key) or {}) do
    if state_under(holder[1]) == 'held' then workers[#workers + 1] = holder[1] end
  end
  streams[i] = {key, last_id(key), workers}
end
return {now_ms(), streams, last_id(failed)}
