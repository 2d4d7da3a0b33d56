-- uses: common index moves holding
-- Stores what entries come back with if we die. They stay ours. `apply_row` says what a row is.

index.open()
local answer = with_ours(function(key, ids)
  local now, entries = now_ms(), {}
  for _, entry in ipairs(index.load_or_add(names_in(key, ids))) do
    if entry then
      apply_row(entry, rows[entry.name], now)
      entries[#entries + 1] = entry
    end
  end
  index.update(entries)
  assign(entries, me)
  index.hold(entries)
end)
index.close()
return answer
