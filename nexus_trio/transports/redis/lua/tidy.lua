-- Takes the ids that we hold, in one string. Hands back all else that is pending under our name,
-- and deletes the names that are done with: ours, and those of workers that died empty-handed.

local held = {}
for name in string.gmatch(args[1], '%S+') do held[name] = true end

for _, key in ipairs(sources()) do
  for _, entry in ipairs(redis.call('XPENDING', key, group, '-', '+', 2 ^ 31, me)) do
    if not held[PREFIX[key] .. entry[1]] then hand_back(key, entry[1]) end
  end
  for _, info in ipairs(redis.call('XINFO', 'CONSUMERS', key, group)) do
    local name = field(info, 'name')
    if name == me or field(info, 'idle') >= tonumber(lease_of(name) or 0) then
      forget_if_empty(key, name)
    end
  end
end
