-- Reads a model's card. If it is gone and the gateway remembers it (`call.remembered`), it is put back first.
if call.remembered and redis.call('HEXISTS', card, 'context_length') == 0 then
  for name, value in pairs(call.remembered) do redis.call('HSET', card, name, value) end
  redis.call('PERSIST', card)
end
return redis.call('HGETALL', card)
