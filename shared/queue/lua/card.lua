-- Writes a model's card from `call.fields`. With `call.if_lost`, only if no worker has written it since it was lost.
-- With `call.owners`, only if the name belongs to nobody or to one of those; otherwise it returns the name's owner.
if call.if_lost and redis.call('HEXISTS', card, 'context_length') == 1 then return end
local owner = redis.call('HGET', card, 'base') or redis.call('EXISTS', card) == 1 and call.name
if call.owners and owner and not is_listed(owner, call.owners) then return owner end
redis.call('HSETNX', card, 'created', math.floor(now_ms() / 1000))
redis.call('HSET', card, 'v', VERSION)
for name, value in pairs(call.fields) do redis.call('HSET', card, name, value) end
redis.call('PERSIST', card)
