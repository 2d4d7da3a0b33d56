-- uses: common
-- Takes a delay in milliseconds, then messages. Returns 0 if it must be called again.

-- A producer that names no group must not make one: nobody would read it, and it would keep
-- every entry from being deleted.
if options.auto_setup and options.names_group then join(stream) end

local delay = tonumber(args[1])
if delay > 0 then
  local due = now_ms() + delay
  for i = 2, #args do redis.call('ZADD', delayed, due, args[i]) end
  return 1
end
if move_due() then return 0 end
for i = 2, #args do add(redis.call, stream, 'message', args[i]) end
return 1
