-- Counts a model's jobs at one instant: {waiting, running, batch lines that are waiting, those that are running}.
local held, num_batch = redis.pcall('XPENDING', jobs, GROUP, '-', '+', 1000000), 0
for _, pending in ipairs(held) do
  local id = job_of(pending[1])
  if id and is_batch_band(redis.call('HGET', record_key(id), 'band')) then num_batch = num_batch + 1 end
end
return {redis.call('ZCARD', waiting), #held, redis.call('ZCOUNT', waiting, LAST_LIVE + 1, '+inf'), num_batch}
