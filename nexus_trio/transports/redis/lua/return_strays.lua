-- uses: common index moves repair
-- Takes the names of what we hold, in one string, and queues all else that is pending under our
-- name. Returns 1 if it must be called again.

local ours, count, again = {}, 0, 0
for name in string.gmatch(args[1], '%S+') do ours[name], count = true, count + 1 end

open_and_compare()
for _, key in ipairs(keys) do
  local strays = {}
  for _, pending in ipairs(redis.call('XPENDING', key, group, '-', '+', count + BATCH, me)) do
    if not ours[PREFIX[key] .. pending[1]] then strays[#strays + 1] = pending end
    if #strays == BATCH then break end
  end
  if #strays > 0 then index.take_back(key, strays) end
  if #strays == BATCH then again = 1 end
end
index.close()
return again
