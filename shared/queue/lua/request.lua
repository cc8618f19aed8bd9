-- One piece of a job's request, from the byte after `call.start`. Nothing if the job is gone.
return string.sub(redis.call('HGET', record_key(call.job), 'request') or '', call.start + 1, call.start + PIECE_BYTES)
