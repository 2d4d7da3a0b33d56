-- uses: common index moves holding deleting
-- Ends entries that were handled, so that their keys go on.

index.open()
local answer = with_ours(function(key, ids)
  finish(key, ids, options.delete_after_ack)
  if index.exists then index.forget(index.find(names_in(key, ids))) end
end)
index.close()
trim()
return answer
