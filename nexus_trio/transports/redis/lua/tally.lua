-- uses: common index moves repair deleting walking
-- Takes a cursor, the name of a walk or 'failed', and then a stream and its last id if it has one.
-- Returns the cursor, how many entries it read, and rows of a state, a type and a count.

local cursor, part, key, last = unpack(args)
local counts = {ready = {}, delayed = {}, ['in-flight'] = {}, failed = {}}
local read = 0

local function count(item)
  read = read + 1
  local of_state, name = counts[item.state], type_of(item)
  of_state[name] = (of_state[name] or 0) + 1
end

local function count_parked(item)
  item.state = 'failed'
  if field(item.fields, 'failed_group') == group then count(item) else read = read + 1 end
end

index.open_to_read()
if part == 'delayed' then
  cursor = walk.delayed(cursor, 'inf', '-inf', count)
elseif part == 'failed' then
  cursor = walk.entries(key, cursor, last, count_parked)
else
  cursor = walk[part](key, cursor, last, count)
end

local rows = {}
for state, of_state in pairs(counts) do
  for name, number in pairs(of_state) do rows[#rows + 1] = {state, name, number} end
end
return {cursor, read, rows}
