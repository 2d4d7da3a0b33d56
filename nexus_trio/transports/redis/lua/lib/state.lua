-- A lifetime is in milliseconds, and '0' is for good.
local function set_entry(key, value, lifetime)
  if lifetime == '0' then return redis.call('SET', key, value) end
  return redis.call('SET', key, value, 'PX', lifetime)
end

-- On a stream with several groups each of them replies to an ask, and so each has its own key.
local function is_reply(key)
  local prefix = stream .. '__state__reply:'
  return string.sub(key, 1, #prefix) == prefix
end

local function of_our_group(key) return key .. '__' .. group end
