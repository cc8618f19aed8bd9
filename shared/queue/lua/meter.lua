-- An older worker's commits meter nothing. This adds what is missing of the `call.tokens` that a job's log has.
local api_key, metered = unpack(redis.call('HMGET', record_key(call.job), 'key', 'metered'))
if metered then meter(call.job, api_key, math.max(call.tokens - metered, 0)) end
write_counts()
