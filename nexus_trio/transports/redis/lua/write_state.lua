-- uses: common state
-- Takes a lifetime, and then the key and the value of each entry.

allow_writes() -- an ack waits for this
for i = 2, #args, 2 do set_entry(args[i], args[i + 1], args[1]) end
return 1
