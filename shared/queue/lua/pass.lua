-- A worker hands back a job that needs a longer context than its own.
local record = read_record(call.job)
if not record or record.lease ~= call.lease then return end
redis.call('HSET', record_key(call.job), 'min_context', call.min_context)
-- One that has not begun goes back to its place in the queue.
enqueue(call.job, record.entry, record.fingerprint and FRONT or tonumber(record.score))
