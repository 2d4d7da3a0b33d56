-- uses: common state
-- Takes the keys of entries, and returns their values. It returns nil if one of them is a reply
-- that cannot come, because the stream has several groups and ours is not among them.

local function has_only_other_groups()
  if options.names_group and options.auto_setup then return false end -- the send has made ours
  return #groups(stream) > 1 and not our_group(stream)
end

local values, lacks_a_reply = {}, false
for i, key in ipairs(args) do
  values[i] = redis.call('GET', key)
  if not values[i] and is_reply(key) then
    values[i] = redis.call('GET', of_our_group(key))
    lacks_a_reply = lacks_a_reply or not values[i]
  end
end
if lacks_a_reply then
  local may_look, is_hopeless = pcall(has_only_other_groups) -- a sender may lack the permission
  if may_look and is_hopeless then return nil end
end
return values
