-- Changes one batch. KEYS are its hash, the bitmap of its finished lines, and its output and error lines.
-- ARGV[2], if given, is the result of line `call.line`, which is kept only the first time that it comes.
-- Returns the batch's fields, or nothing if it is gone or `call.lease` is not the one that it runs under.
local batch, call, time = KEYS[1], cjson.decode(ARGV[1]), redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local status, lease, leased_until = unpack(redis.call('HMGET', batch, 'status', 'lease', 'leased_until'))
if not status then return {} end
if redis.call('PTTL', batch) == -1 then -- Its gateway died before setting the expiry, which its results copy.
  local expires_at, ttl = unpack(redis.call('HMGET', batch, 'expires_at', 'file_ttl'))
  redis.call('EXPIREAT', batch, string.format('%.0f', expires_at + ttl))
end

if call.lease then
  if lease ~= call.lease and tonumber(leased_until or 0) > now then return {} end
  redis.call('HSET', batch, 'lease', call.lease, 'leased_until', now + call.lease_ms)
end
if call.line and redis.call('SETBIT', KEYS[2], call.line, 1) == 0 then
  local lines, outcome = call.has_failed and KEYS[4] or KEYS[3], call.has_failed and 'failed' or 'completed'
  redis.call('RPUSH', lines, ARGV[2])
  redis.call('HINCRBY', batch, outcome, 1)
  redis.call('HINCRBY', batch, outcome .. '_bytes', #ARGV[2])
  for name, count in pairs(call.usage or {}) do redis.call('HINCRBY', batch, name, count) end
  for _, key in ipairs({KEYS[2], lines}) do redis.call('PEXPIREAT', key, redis.call('PEXPIRETIME', batch)) end
end
-- `call.from` lists the statuses that `call.set` applies in, so that a cancellation is never overwritten.
for _, allowed in ipairs(call.from or {}) do
  if allowed == status then
    for name, value in pairs(call.set) do redis.call('HSET', batch, name, value) end
  end
end
return redis.call('HGETALL', batch)
