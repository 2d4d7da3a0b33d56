-- uses:
-- Takes the keys of entries, and returns their values. ARGV[1] is the options of every script.

local values = {}
for i = 2, #ARGV do values[i - 1] = redis.call('GET', ARGV[i]) end
return values
