-- Ends a job. With `call.code` it leaves an error for whoever reads the job, now or later;
-- without, it leaves nothing.
local record = read_record(call.job)
if record and record.entry and record.seq == 0 and not record.owner then -- It never ran, so it costs its user no share.
  local field = record.band .. ':' .. record.user
  local own = redis.call('HGET', clocks, field)
  if own then redis.call('HSET', clocks, field, own - (record.cost or 1)) end
end
if not call.code then
  discard(call.job, record)
  redis.call('DEL', blobs_key(call.job), counted_key(call.job))
elseif record and not record.ended then
  fail(call.job, record, call.code, call.message)
end
return record and 1 or 0
