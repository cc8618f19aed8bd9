-- Asks a worker to drain; it reads the mark at its next heartbeat. A plain HSET could revive an expired key.
if redis.call('EXISTS', worker_key(call.worker)) == 0 then return 0 end
redis.call('HSET', worker_key(call.worker), 'drain', 1)
return 1
