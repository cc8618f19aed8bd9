-- Queues a new job, unless its id is there already.
-- Returns {'waiting'}, {'attached', the stored request}, {'mismatch'} (the id is another request's), {'full'},
-- {'removed'} if the model has been, or {'behind'} if `call.only_attaches` and there is nothing to attach to.
if record then
  -- A request that is sent again after it timed out in the queue, with nothing generated, gets another try.
  local is_retry = not record.fingerprint and (record.ended == 'no_worker' or record.ended == 'queue_timeout')
  if not is_retry and log_is_whole(id, record) then
    renew()
    if record.ended and call.sheds then redis.call('DEL', blobs_key(id)) end
    return {'attached', call.digest and redis.call('HGET', key, 'request') or ''}
  end
end
if call.only_attaches then
  if not record then redis.call('DEL', blobs_key(id)) end
  return {'behind'}
end
if record then discard(id, record) end
drop_lapsed()
local refusal = redis.call('HEXISTS', card, 'removed') == 1 and 'removed' or
                redis.call('ZCOUNT', waiting, '-inf', LAST_LIVE) >= call.max_queue and 'full'
if refusal then
  redis.call('DEL', blobs_key(id))
  return {refusal}
end
redis.call('DEL', counted_key(id)) -- An earlier job may have had this id.
create()
return {'waiting'}
