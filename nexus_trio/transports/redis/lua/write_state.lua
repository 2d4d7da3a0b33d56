-- uses: common state
-- Takes a lifetime, and then the key and the value of each entry.

allow_writes() -- an ack waits for this
local shared = is_shared()
for i = 2, #args, 2 do
  local key = shared and is_reply(args[i]) and of_our_group(args[i]) or args[i]
  set_entry(key, args[i + 1], args[1])
end
return 1
