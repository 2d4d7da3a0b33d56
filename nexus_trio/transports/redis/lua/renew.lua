-- uses: common holding
-- Starts the leases of entries anew.

return with_ours(function(key, ids)
  ids[#ids + 1] = 'JUSTID'
  redis.call('XCLAIM', key, group, me, 0, unpack(ids))
end)
