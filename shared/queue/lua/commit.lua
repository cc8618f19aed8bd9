-- Appends and publishes one chunk for each of a worker's jobs. `call.chunks[i]` describes the text in ARGV[1 + i].
-- Returns {the ids of the jobs that are no longer this worker's: ended, cancelled or taken over; whether to claim}.
local now = now_ms()

local function commit(chunk, id, lease, seq, checksum, has_output, outcome, prompt, completion, cached, steps,
                      wait_ms, units)
  local key = record_key(id)
  local stored_lease, stored_seq, entry, api_key, quiet_since, fingerprint, band, end_user, is_metered, has_credit =
    unpack(redis.call('HMGET', key, 'lease', 'seq', 'entry', 'key', 'quiet_since', 'fingerprint', 'band', 'end_user',
                      'metered', 'credit'))
  if stored_lease ~= lease then return false end
  if tonumber(stored_seq) == seq then return true end -- A repeat, after the reply was lost.
  if tonumber(stored_seq) ~= seq - 1 then -- Redis has lost writes; the job goes on from what it still has.
    enqueue(id, entry, FRONT)
    return false
  end
  append(id, seq, chunk)
  local is_batch, amounts = is_batch_band(band), units or {}
  amounts.completion_tokens = completion
  if has_credit then spend_credit(id, amounts) end
  local tokens = count_usage(id, api_key or '', end_user, is_batch, prompt, amounts)
  if is_metered then meter(id, api_key, tokens) end
  if seq == 1 and wait_ms >= 0 then observe(is_batch, 'wait', wait_ms, 1) end
  if has_output then
    redis.call('HSET', key, 'seq', seq, 'checksum', checksum, 'strikes', 0, 'fingerprint', call.fingerprint,
               'quiet_since', math.floor(now))
    count_stat(is_batch, 'cached_tokens', cached)
    if steps > 0 then
      local histogram = fingerprint and 'between_tokens' or 'first_token'
      observe(is_batch, histogram, now - quiet_since, fingerprint and steps or 1)
    end
  else
    redis.call('HSET', key, 'seq', seq)
  end
  publish(id, seq, chunk)
  if outcome == '' then return true end
  finish(id, outcome)
  local worker = worker_key(call.worker)
  if redis.call('EXISTS', worker) == 1 then redis.call('HINCRBY', worker, 'served', 1) end
  return false
end

local forget = {}
for i, fields in ipairs(call.chunks) do
  -- Lua has no rollback, so one damaged job must not stop the others halfway.
  local succeeded, still_ours = pcall(commit, ARGV[1 + i], unpack(fields))
  if not (succeeded and still_ours) then forget[#forget + 1] = fields[1] end
end
write_counts()
local has_gained = update_standing()
if has_gained == nil then has_gained = #forget > 0 end
return {forget, has_gained and redis.call('EXISTS', waiting) or 0}
