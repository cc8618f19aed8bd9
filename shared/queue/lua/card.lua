-- Reads a model's card. If it is gone and the caller knows it (`call.remembered`), it is put back first.
-- `call.replace` is a worker's word on a name that it serves from another queue, and is written in any case.
if call.replace or call.remembered and redis.call('HEXISTS', card, 'context_length') == 0 then
  redis.call('HSETNX', card, 'created', math.floor(now_ms() / 1000))
  redis.call('HSET', card, 'v', VERSION)
  for name, value in pairs(call.replace or call.remembered) do redis.call('HSET', card, name, value) end
  redis.call('PERSIST', card)
end
return redis.call('HGETALL', card)
