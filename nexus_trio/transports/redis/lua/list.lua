-- uses: common index moves repair deleting walking
-- Takes a cursor, a type, a count, the name of a walk and its arguments. Returns the cursor, how
-- many messages it read, and for each of that type its name, first id, type, delivery count, due
-- time and text.

local cursor, wanted, limit, part = args[1], args[2], tonumber(args[3]), args[4]
local read, found = 0, {}

local function note(item)
  local is_gone = item.name and not item.fields
  if #found == limit or is_gone then return end
  read = read + 1
  if not is_of_type(item, wanted) then return end
  found[#found + 1] = {
    item.name or '', item.fields and first_id_in(item.fields) or '', type_of(item),
    item.count or 1, string.format('%.17g', item.due or 0), item.message,
  }
  if #found == limit then walk.stop() end
end

index.open_to_read()
if part == 'pending' then
  cursor = walk.pending(args[5], cursor, args[6], note, args[7] or HANDED_BACK)
elseif part == 'unread' then
  cursor = walk.unread(args[5], cursor, args[6], note)
else
  cursor = walk[part](cursor, args[5], args[6], note)
end
return {cursor, read, found}
