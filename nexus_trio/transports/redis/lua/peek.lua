-- uses: common index moves repair
-- Takes the longest wait in milliseconds and a JSON list of types to skip, and leases nothing.
-- Returns nothing if a fetch is worth making; otherwise how long to wait, and after which id in
-- each stream there would be news.

if not has_group[stream] then return {} end
move_due()
open_and_compare()
index.close()
local wait, now, wake = tonumber(args[1]), now_ms(), index.next_wake()
if index.sweep or wake <= now or index.ready_types(index.type_set(args[2]), 1)[1] then return {} end

local after = {[requeued] = '0'}
for _, key in ipairs(keys) do after[key] = field(our_group(key), 'last-delivered-id') end
local due = redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2]
if due and tonumber(due) >= now then wake = math.min(wake, tonumber(due)) end
return {math.min(wait, math.ceil(wake - now) + 1), after[stream], after[requeued]}
