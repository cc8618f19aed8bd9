-- Stores one part of a blob, ARGV[2], under its job. Without `call.ttl_ms` it lives as long as the job's record.
local blobs, ttl_ms = blobs_key(call.job), call.ttl_ms or redis.call('PTTL', record_key(call.job))
if ttl_ms <= 0 then return end
redis.call('HSET', blobs, call.field, ARGV[2])
if redis.call('PTTL', blobs) < ttl_ms then redis.call('PEXPIRE', blobs, string.format('%.0f', ttl_ms)) end
