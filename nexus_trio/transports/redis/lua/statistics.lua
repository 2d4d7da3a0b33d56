-- uses: common index counting
-- Returns the counts of ready, delayed and in flight, and then two lists. The first describes the
-- failed stream: a version, which changes when its entries do, and its length. The second has the
-- streams whose undelivered entries are too many to count here, and are missing from the ready
-- ones. Each is its key, the last id delivered, its length and an upper bound for that count.

-- Returns nil if there are more than `most`, or if they are too large to read in one script.
local function count_if_few(key, after, last, most)
  local read, _, rest = count_entries(key, after, last, most)
  return rest == '' and read or nil
end

-- Two figures for the undelivered entries cost nothing, and each can be too high. The length less
-- the pending entries includes acked ones that were kept. The counters of Redis 7 include entries
-- that were deleted before their delivery.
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
  local ahead = count_if_few(key, last, '+', 20)
  if ahead then return ahead end
  local behind = field(info, 'pending') <= BATCH and count_if_few(key, '0-0', last, BATCH)
  if behind then return length - behind end
  local by_length, by_counters = bounds(key, info, length)
  -- Where acked entries are kept, both figures can be too high by the same number.
  local keeps_acked = is_shared() or not (options.delete_after_ack and options.delete_after_reject)
  if by_length == by_counters and not keeps_acked then return by_length end
  uncounted[#uncounted + 1] = {key, last, length, math.min(by_length, by_counters or by_length)}
  return 0
end

ready = ready + count_undelivered(stream) + count_undelivered(requeued)
local newest = redis.call('XREVRANGE', failed, '+', '-', 'COUNT', 1)[1]
local parked = redis.call('XLEN', failed)
local version = newest and newest[1] .. ' ' .. parked or ''
return {ready, waiting, pending.held, {version, parked}, uncounted}
