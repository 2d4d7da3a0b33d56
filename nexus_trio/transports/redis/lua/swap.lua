-- uses: common state
-- Takes an entry's key, '=' and its expected value or else '', its new value, its lifetime, a delay
-- in milliseconds, and messages. Returns 1 if it was made, 0 if not, and -1 to be called again.

local old = redis.call('GET', args[1])
if (old and '=' .. old or '') ~= args[2] then return 0 end

if #args > 5 then
  if options.auto_setup and options.names_group then join(stream) end
  if move_due() then return -1 end
else
  allow_writes() -- so that a full server can still be resumed
end

-- The messages come first: if one is refused, the entry must not say that it was sent.
local delay = tonumber(args[5])
for i = 6, #args do
  if delay > 0 then
    redis.call('ZADD', delayed, now_ms() + delay, args[i])
  else
    add(redis.call, stream, 'message', args[i])
  end
end
set_entry(args[1], args[3], args[4])
return 1
