-- Takes the names of what we hold, in one string. Hands back all else that is pending under our
-- name, and deletes the consumers that are done with: ours, and those of workers that died
-- empty-handed. Returns 1 if it must be called again.

local ours, count, again = {}, 0, 0
for name in string.gmatch(args[1], '%S+') do ours[name], count = true, count + 1 end

open_and_compare()
for _, key in ipairs(keys) do
  local unknown = {}
  for _, pending in ipairs(redis.call('XPENDING', key, group, '-', '+', count + BATCH, me)) do
    if not ours[PREFIX[key] .. pending[1]] then unknown[#unknown + 1] = pending end
    if #unknown == BATCH then break end
  end
  if #unknown > 0 then index.take_back(key, unknown) end
  if #unknown == BATCH then again = 1 end

  for _, info in ipairs(redis.call('XINFO', 'CONSUMERS', key, group)) do
    local name = field(info, 'name')
    local is_worker, lease = state_under(name) == 'held', lease_of(name)
    if name == me or not is_worker or field(info, 'idle') >= tonumber(lease or 0) then
      forget_if_empty(key, name)
    end
    -- A worker of version 0.1 indexes nothing, and may hold the first entry of a key.
    local is_old = is_worker and lease and not string.find(name, ':v2:nexus-trio:', 1, true)
    if is_old and field(info, 'pending') > 0 and not index.exists then
      index.sweep = index.sweep or ''
    end
  end
end
index.close()
if count_pending(keys).held == 0 then redis.call('DEL', KEYS[11]) end
return again
