-- Hands a worker part `call.part` of a large request, or nothing if the job is gone. Redis cannot read a slice of a
-- field, so the request is cut up once, and each part is deleted as it is taken.
local blobs, field = blobs_key(call.job), 'request:' .. call.part
if redis.call('HEXISTS', blobs, field) == 0 then
  local request = redis.call('HGET', record_key(call.job), 'request')
  if not request then return '' end
  for part = call.part, (#request - 1) / PART_BYTES do
    redis.call('HSET', blobs, 'request:' .. part, string.sub(request, part * PART_BYTES + 1, (part + 1) * PART_BYTES))
  end
  redis.call('PEXPIRE', blobs, math.max(redis.call('PTTL', record_key(call.job)), 1), 'NX')
end
local text = redis.call('HGET', blobs, field)
redis.call('HDEL', blobs, field)
return text or ''
