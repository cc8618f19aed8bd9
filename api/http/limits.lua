-- One API key's limits, for every gateway. KEYS[1] holds its two buckets, each of which refills in a minute, and
-- KEYS[2] its open requests, by when they lapse. KEYS[3] remembers what a job that can be resumed has been charged.
-- Returns {the limit that refuses `call.admit` or '', requests left, tokens left}.
local call, time = cjson.decode(ARGV[1]), redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local stored = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at')

local function refilled(left, per_minute)
  if not per_minute then return 1 end
  if not left then return per_minute end
  return math.min(per_minute, left + math.max(now - stored[3], 0) * per_minute / 60000)
end
local requests, tokens, refusal = refilled(stored[1], call.requests), refilled(stored[2], call.tokens), ''

if call.admit then
  if call.concurrency then redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now) end
  if call.is_resumed then -- A reply that has begun is never refused.
  elseif requests < 1 then refusal = 'requests'
  elseif tokens < 1 then refusal = 'tokens'
  elseif call.concurrency and redis.call('ZCARD', KEYS[2]) >= call.concurrency then refusal = 'concurrency'
  else requests = requests - 1 end
end
for _, job in ipairs(refusal == '' and call.concurrency and call.open or {}) do
  redis.call('ZADD', KEYS[2], call.admit and 'GT' or 'XX', now + call.ttl_ms, job)
  redis.call('PEXPIRE', KEYS[2], call.ttl_ms)
end
if call.close then redis.call('ZREM', KEYS[2], call.close) end
if call.charge then
  local before = call.keep_ms and tonumber(redis.call('GET', KEYS[3])) or 0
  tokens = tokens - math.max(call.charge - before, 0)
  if call.keep_ms then redis.call('SET', KEYS[3], math.max(call.charge, before), 'PX', call.keep_ms) end
end

redis.call('HSET', KEYS[1], 'requests', requests, 'tokens', tokens, 'at', now)
redis.call('PEXPIRE', KEYS[1], math.ceil(60000 * (1 + math.max(-tokens, 0) / (call.tokens or math.huge))))
return {refusal, tostring(requests), tostring(tokens)}
