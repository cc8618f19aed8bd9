-- Asks a worker to drain, and rings for the heartbeat that reads the mark. A plain HSET could revive an expired key.
if redis.call('EXISTS', worker_key(call.worker)) == 0 then return 0 end
redis.call('HSET', worker_key(call.worker), 'drain', 1)
redis.pcall(call.publish, doorbell(call.worker), '')
return 1
