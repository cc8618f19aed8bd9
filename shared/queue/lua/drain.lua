-- Asks a worker to drain; it reads the mark at its next beat. A plain HSET could revive an expired key, without a TTL.
if redis.call('EXISTS', worker_key(call.worker)) == 0 then return 0 end
redis.call('HSET', worker_key(call.worker), 'drain', 1)
return 1
