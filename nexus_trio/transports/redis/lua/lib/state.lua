-- A lifetime is in milliseconds, and '0' is for good.
local function set_entry(key, value, lifetime)
  if lifetime == '0' then return redis.call('SET', key, value) end
  return redis.call('SET', key, value, 'PX', lifetime)
end

