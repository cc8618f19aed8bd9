-- Looks at a job, and changes nothing. Returns as sync.lua does, with the request or with the next chunks.
if not record or not log_is_whole(id, record) or record.seq < call.seq then return {'behind'} end
if not log_agrees() then return {'conflict'} end
if call.wants_request then return {state(), redis.call('HGET', key, 'request'), {}} end
return {state(), '', next_chunks()}
