-- uses: common index
-- Returns the counts of ready, delayed and in flight; a mark that changes with the failed stream,
-- and that stream's length; and the streams whose undelivered entries are still to be counted and
-- added to the ready ones, each as its key, the last id delivered, its length and an upper bound.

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

-- Two figures for the undelivered entries cost nothing, and each can be too high. The length less
-- the pending entries includes acked ones that were kept. The counters of Redis 7 include entries
-- that were deleted before their delivery. The causes differ, so figures that agree are right.
local function bounds(key, info, length)
  local delivered = field(info, 'entries-read')
  local added = delivered and field(redis.call('XINFO', 'STREAM', key), 'entries-added')
  return math.max(length - field(info, 'pending'), 0), added and added - delivered
end

local now, pending = now_ms(), count_pending(sources())
local due = redis.call('ZCOUNT', delayed, '-inf', now)
  + math.min(index.count_due(now), pending.deferred)
local ready, uncounted = pending.queued + due, {}
local waiting = redis.call('ZCARD', delayed) + pending.deferred - due

local function count_undelivered(key)
  local info, length = our_group(key), redis.call('XLEN', key)
  if not info then return length end
  local last = field(info, 'last-delivered-id')
  local ahead = count_range(key, '(' .. last, '+', 20)
  if ahead then return ahead end
  local by_length, by_counters = bounds(key, info, length)
  if by_length == by_counters then return by_length end
  local behind = field(info, 'pending') <= BATCH and count_range(key, '-', last, BATCH)
  if behind then return length - behind end
  uncounted[#uncounted + 1] = {key, last, length, math.min(by_length, by_counters or by_length)}
  return 0
end

ready = ready + count_undelivered(stream) + count_undelivered(requeued)
local newest = redis.call('XREVRANGE', failed, '+', '-', 'COUNT', 1)[1]
local parked = redis.call('XLEN', failed)
local mark = newest and newest[1] .. ' ' .. parked or ''
return {ready, waiting, pending.held, {mark, parked}, uncounted}
