-- uses: common index
-- Returns the counts of ready, delayed and in flight; a mark that changes with the failed stream;
-- and for each stream whose entries are too many to count here, its key, a range of ids, and whether
-- that range's count is to be added to the ready ones (1) or taken from them (-1).
-- A group's own `lag` is no help: it is missing or wrong once entries have been deleted.

-- Returns nil if there are more than about `most`.
local function count_range(key, from, to, most)
  local count = 0
  while count <= most do
    local entries = redis.call('XRANGE', key, from, to, 'COUNT', 20)
    count = count + #entries
    if #entries < 20 then return count end
    from = '(' .. entries[20][1]
  end
end

local now, pending = now_ms(), count_pending(sources())
local due = redis.call('ZCOUNT', delayed, '-inf', now)
  + math.min(index.count_due(now), pending.deferred)
local ready, uncounted = pending.queued + due, {}
local waiting = redis.call('ZCARD', delayed) + pending.deferred - due
for _, key in ipairs({stream, requeued}) do
  local info, length = our_group(key), redis.call('XLEN', key)
  if info then
    local last = field(info, 'last-delivered-id')
    local unread = count_range(key, '(' .. last, '+', 20)
    local read = not unread and field(info, 'pending') <= 20000
      and count_range(key, '-', last, 20000)
    if unread or read then
      ready = ready + (unread or length - read)
    elseif options.delete_after_ack and not is_shared() and field(info, 'pending') < length / 2 then
      ready, uncounted[#uncounted + 1] = ready + length, {key, '0-0', last, -1} -- the shorter side
    else
      uncounted[#uncounted + 1] = {key, last, '+', 1}
    end
  else
    ready = ready + length
  end
end

local newest = redis.call('XREVRANGE', failed, '+', '-', 'COUNT', 1)[1]
local mark = newest and newest[1] .. ' ' .. redis.call('XLEN', failed) or ''
return {ready, waiting, pending.held, mark, uncounted}
