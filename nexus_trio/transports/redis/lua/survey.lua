-- Every worker runs this a few times a second. Returns the server's time; since when some lease has
-- looked overdue; the holders of those leases, as {stream, consumer, lease}; and whether the index
-- needed repair.

local overdue_since = KEYS[11]
local now, overdue = now_ms(), {}

local function renew(key, pending)
  redis.call('XCLAIM', key, group, pending[2], 0, pending[1], 'JUSTID')
end

local function check_leases(key, holder)
  -- After a step back of the clock, leases begin in the future, which Redis shows as no time idle.
  if redis.call('XPENDING', key, group, '-', '+', 1, holder)[1][3] <= 0 then
    for _, pending in ipairs(redis.call('XPENDING', key, group, '-', '+', 10 * BATCH, holder)) do
      if pending[3] <= 0 then renew(key, pending) end
    end
  end
  local lease = lease_of(holder) or options.foreign_lease
  if redis.call('XPENDING', key, group, 'IDLE', lease, '-', '+', 1, holder)[1] then
    overdue[#overdue + 1] = {key, holder, tonumber(lease)}
  end
end

-- A PHP worker claims the oldest pending entry once that has been idle for long enough.
local function keep_retries_from_php()
  for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', 100)) do
    local is_retry = state_under(pending[2]) == 'deferred'
    if is_retry and pending[3] >= options.foreign_lease / 4 then renew(stream, pending) end
  end
end

-- An entry that another kind of worker has finished would hold its key for ever. The held are few,
-- and the rest need a close look only if some are known to be missing.
local some_are_missing, repaired = open_and_compare(), 0
if index.exists then
  for _, names in ipairs({index.sample(200, some_are_missing and 1000 or 20)}) do
    repaired = repaired + reconcile(index.find(names))
  end
end
index.close()

for _, key in ipairs(keys) do
  for _, holder in ipairs(holders(key)) do
    if state_under(holder[1]) == 'held' then check_leases(key, holder[1]) end
  end
  for _, info in ipairs(redis.call('XINFO', 'CONSUMERS', key, group)) do
    local name = field(info, 'name')
    if state_under(name) ~= 'held' then forget_if_empty(key, name) end
  end
end
if has_group[stream] and index.exists then keep_retries_from_php() end

local since = tonumber(redis.call('GET', overdue_since))
if #overdue == 0 then
  if since then redis.call('DEL', overdue_since) end
elseif not since or since > now then
  redis.call('DEL', overdue_since) -- after a write, even a full server takes the next
  redis.call('SET', overdue_since, now)
  since = now
end
return {now, since or now, overdue, repaired}
