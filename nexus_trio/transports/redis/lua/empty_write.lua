-- uses: common
-- Gives the replicas a write to confirm, and so all earlier ones. It leaves nothing behind.

allow_writes()
redis.call('ZADD', delayed, '+inf', '')
return redis.call('ZREM', delayed, '')
