-- uses: common index
-- Begins a sweep if a worker of version 0.1 holds entries. It indexes nothing, and one of them may
-- be the first of its key.

index.open()
for _, key in ipairs(index.exists and {} or sources()) do
  for _, holder in ipairs(holders(key)) do
    local name = holder[1]
    local is_new = string.find(name, ':v2:nexus-trio:', 1, true)
    if state_under(name) == 'held' and lease_of(name) and not is_new then index.sweep = '' end
  end
end
index.close()
