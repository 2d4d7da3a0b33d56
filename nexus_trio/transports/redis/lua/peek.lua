-- Takes the longest wait in milliseconds, and leases nothing. Returns nothing if a fetch is worth
-- making; otherwise how long to block, and after which id in each stream.

if not our_group(stream) then return {} end
move_due()
local after = {[requeued] = '0'}
for _, key in ipairs(sources()) do
  if #claimable(key, 1) > 0 then return {} end
  after[key] = field(our_group(key), 'last-delivered-id')
end

local wait = tonumber(args[1])
local due, now = redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2], now_ms()
if due and tonumber(due) >= now then wait = math.min(wait, math.ceil(due - now) + 1) end
return {wait, after[stream], after[requeued]}
