-- Ends a job from the gateway's side. With `call.code` it leaves an error for whoever reads the job, now or later;
-- without, it leaves nothing.
local record = read_record(call.job)
if record and record.entry and record.seq == 0 and not record.owner then -- Its user gets the turn back.
  local field = record.band .. ':' .. record.user
  local own = redis.call('HGET', clocks, field)
  if own then redis.call('HSET', clocks, field, own - 1) end
end
if not call.code then
  discard(call.job, record)
elseif record and not record.ended then
  fail(call.job, record, call.code, call.message)
end
return record and 1 or 0
