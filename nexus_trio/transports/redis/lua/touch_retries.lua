-- uses: common
-- Keeps retries from PHP workers, which claim the oldest pending entry once it has long been idle.

if not our_group(stream) then return end
for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', 100)) do
  local is_retry = state_under(pending[2]) == 'deferred'
  if is_retry and pending[3] >= options.foreign_lease / 4 then reset_idle_time(stream, pending) end
end
