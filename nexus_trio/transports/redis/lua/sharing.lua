-- uses: common
-- Returns whether other groups read the stream, whether ours exists, whether PHP workers are in it,
-- and how many delayed messages are not yet due.

local exists = our_group(stream)
return {
  is_shared() and 1 or 0, exists and 1 or 0, exists and php_reads_too() and 1 or 0,
  redis.call('ZCOUNT', delayed, string.format('(%.0f', now_ms()), '+inf'),
}
