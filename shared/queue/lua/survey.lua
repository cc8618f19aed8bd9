-- One model's queue and workers at one instant: {has a card of its own, unfinished jobs, the longest wait in ms,
-- statistics, {{worker id, jobs held, fields}, ...}}.
local workers, num_held, longest_wait = {}, 0, 0
for _, consumer in ipairs(consumers()) do
  local fields = redis.call('HGETALL', worker_key(consumer.name))
  if #fields > 0 then workers[#workers + 1] = {consumer.name, consumer.pending, fields} end
  num_held = num_held + consumer.pending
end
-- The lines of a batch are meant to wait, so they do not count.
local num_background = redis.call('ZCOUNT', waiting, LAST_LIVE + 1, '+inf')
for _, entry in ipairs(redis.call('XRANGE', jobs, '-', '+', 'COUNT', num_held + num_background + 1)) do
  if tonumber(redis.call('ZSCORE', waiting, entry[1]) or LAST_LIVE + 1) <= LAST_LIVE then
    longest_wait = math.max(now_ms() - tonumber(string.match(entry[1], '%d+')), 0)
    break
  end
end
local base, removed = unpack(redis.call('HMGET', card, 'base', 'removed'))
local has_card = (base or removed) and 0 or redis.call('EXISTS', card)
return {has_card, redis.call('XLEN', jobs), longest_wait, redis.call('HGETALL', stats), workers}
