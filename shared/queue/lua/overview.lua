-- Whose a job is and how it stands. Returns nothing if it is gone; or else {its API key, its worker if that is alive,
-- how it ended, its batch, its entry, its request if that has at most `call.largest_request` bytes}.
local key, record = record_key(call.job), read_record(call.job)
if not record then return {} end
local is_held = record.owner and redis.call('EXISTS', worker_key(record.owner)) == 1
local is_small = redis.call('HSTRLEN', key, 'request') <= call.largest_request
return {redis.call('HGET', key, 'key') or '', is_held and record.owner or '', record.ended or '',
        is_batch_band(record.band) and record.user or '', record.entry or '',
        is_small and redis.call('HGET', key, 'request') or ''}
