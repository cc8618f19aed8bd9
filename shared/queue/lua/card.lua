-- Writes a model's card from `call.fields`. With `call.if_lost`, only if no worker has written it since it was lost.
if call.if_lost and redis.call('HEXISTS', card, 'context_length') == 1 then return end
redis.call('HSETNX', card, 'created', math.floor(now_ms() / 1000))
redis.call('HSET', card, 'v', VERSION)
for name, value in pairs(call.fields) do redis.call('HSET', card, name, value) end
redis.call('PERSIST', card)
