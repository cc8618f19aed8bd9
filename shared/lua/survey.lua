-- One model's queue and workers at one instant:
-- {has a card of its own, unfinished jobs, {{worker id, jobs held, fields}, ...}}.
local workers = {}
for _, consumer in ipairs(consumers()) do
  local fields = redis.call('HGETALL', worker_key(consumer.name))
  if #fields > 0 then workers[#workers + 1] = {consumer.name, consumer.pending, fields} end
end
return {redis.call('EXISTS', card) - redis.call('HEXISTS', card, 'base'), redis.call('XLEN', jobs), workers}
