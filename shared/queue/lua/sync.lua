-- Renews a job for its reader, and queues it again if its entry was lost.
-- Returns {state, '', the next chunks}; or {'behind'} if Redis has less than the reader, or {'conflict'} if it has
-- something else.
if not record or not log_is_whole(id, record) then return {'behind'} end
if record.seq < call.seq then return {record.ended and 'conflict' or 'behind'} end
-- A reader that had seen the end would not be asking, so an end at its own position belongs to another chain.
if not log_agrees() or (record.ended and record.seq == call.seq) then return {'conflict'} end

local function is_queued()
  if not record.entry or not job_of(record.entry) then return false end
  if not record.owner then return redis.call('ZSCORE', waiting, record.entry) end
  return redis.pcall('XPENDING', jobs, GROUP, record.entry, record.entry, 1)[1]
end

if not record.ended and not is_queued() then
  create_group()
  enqueue(id, record.entry, record.seq > 0 and FRONT or record.band * BAND_WIDTH)
  record.owner = nil
end
if state() == 'waiting' and redis.call('HEXISTS', card, 'removed') == 1 then -- No worker will come for it.
  fail(id, record, 'model_not_found', 'The model has been removed.')
  record = read_record(id)
end
renew()
return {state(), '', next_chunks()}
