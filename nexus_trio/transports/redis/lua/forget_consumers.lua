-- uses: common
-- Deletes the consumers that are done with. Takes 'leaving' if ours is one of them.

local keys = sources()
for _, key in ipairs(keys) do
  for _, info in ipairs(redis.call('XINFO', 'CONSUMERS', key, group)) do
    local name = field(info, 'name')
    local is_silent = field(info, 'idle') >= tonumber(lease_of(name) or 0)
    if is_silent or state_under(name) ~= 'held' or name == me and args[1] == 'leaving' then
      forget_if_empty(key, name)
    end
  end
end
if count_pending(keys).held == 0 then redis.call('DEL', overdue_since) end
