-- uses: common index moves repair
-- Checks a sample of the index, since an entry that another kind of worker has finished would hold
-- its key for ever. Returns how many it put right.

-- The held are few. The rest need a close look only if some are known to be missing.
local some_are_missing, repaired = open_and_compare(), 0
if index.exists then
  for _, names in ipairs({index.sample(200, some_are_missing and 1000 or 20)}) do
    repaired = repaired + reconcile(index.find(names))
  end
end
index.close()
return repaired
