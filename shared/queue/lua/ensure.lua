-- The gateway's one call: submit, renew, catch up and repair. `call.seq` and `call.checksum` are what its reader has.
-- ARGV[3], if given, is the request, and the rest are all of the reader's chunks; it sends them when told 'behind'.
-- `call.max_queue` marks a new request, and `call.probe` a call that only asks whether the log agrees.
-- Returns {status, the stored request if asked for, chunks after call.seq}.
local PAGE_CHUNKS = 128
local CLOCKS_MS = 3600000
local id, request = call.job, ARGV[3]
local key = record_key(id)
if request then call.band = call.is_background and BACKGROUND or ORDINARY - (call.priority or 0) end
-- Redis 7.2.0 to 7.2.4 would pass a round number on as 1e+8, which is no integer to them.
for _, name in ipairs({'ttl_ms', 'keep_ms'}) do call[name] = call[name] and string.format('%.0f', call[name]) end

local function logged_chunk(seq) return redis.call('XRANGE', log_key(id), '0-' .. seq, '0-' .. seq)[1][2][2] end
local function checksum_of(chunk) return cjson.decode(chunk).checksum end

-- Fair queueing. A user's waiting jobs are a step apart, and the first is half a step after the last one claimed, so
-- it comes before anyone's backlog.
local function fair_score()
  if redis.call('EXISTS', waiting) == 0 then redis.call('DEL', clocks) end
  local start, field = call.band * BAND_WIDTH, call.band .. ':' .. call.user
  local claimed, own = unpack(redis.call('HMGET', clocks, call.band, field))
  local score = math.max((claimed or start) + 0.5, (own or start - 1) + 1)
  redis.call('HSET', clocks, field, score)
  redis.call('PEXPIRE', clocks, CLOCKS_MS)
  return score
end

local function submit()
  create_group()
  redis.call('HSET', key, 'v', VERSION, 'request', request, 'seq', 0, 'checksum', 0, 'strikes', 0,
             'quiet_since', math.floor(now_ms()))
  for _, name in ipairs({'digest', 'keep_ms', 'conversation', 'adapter', 'key', 'user', 'band', 'counted'}) do
    if call[name] then redis.call('HSET', key, name, call[name]) end
  end
  redis.call('PEXPIRE', key, call.ttl_ms)
  redis.call('HSET', stats, 'v', VERSION, 'last_job_ms', math.floor(now_ms()))
  local holder = call.previous_turn and redis.call('HGET', affinity, call.previous_turn)
  if holder then
    -- Only one successor is steered, or a burst that shares its history would pile on one worker.
    redis.call('HDEL', affinity, call.previous_turn)
    redis.call('HSET', key, 'prefer', holder)
  end
  -- A job that needs no place in a batch does not wait for one.
  enqueue(id, nil, call.is_light and HANDED_OVER or fair_score())
end

-- The reader is the authority on what the client saw, so the log is extended to match it.
local function restore(record)
  if record.seq > 0 and checksum_of(ARGV[3 + record.seq]) ~= record.checksum then return false end
  for seq = record.seq + 1, call.seq do
    append(id, seq, ARGV[3 + seq])
    -- Its usage was lost with it, unless the reply has only moved here from another id.
    local chunk, num_tokens = cjson.decode(ARGV[3 + seq]), 0
    for _, choice in ipairs(chunk.choices or {}) do num_tokens = num_tokens + #(choice.ids or {}) end
    if not call.counted then count_usage(id, call.key, chunk.accepted and chunk.accepted.prompt_tokens or 0, num_tokens) end
  end
  write_counts()
  redis.call('HSET', key, 'seq', call.seq, 'checksum', call.checksum)
  if call.fingerprint then redis.call('HSET', key, 'fingerprint', call.fingerprint) end
  enqueue(id, record.entry, HANDED_OVER)
  return true
end

local function log_agrees(record)
  if call.seq == record.seq then return call.checksum == record.checksum end
  if call.seq == 0 then return true end
  return checksum_of(logged_chunk(call.seq)) == call.checksum
end

local function is_queued(record)
  if not record.entry or not job_of(record.entry) then return false end
  if not record.owner then return redis.call('ZSCORE', waiting, record.entry) end
  return redis.pcall('XPENDING', jobs, GROUP, record.entry, record.entry, 1)[1]
end

local record = read_record(id)
if record and call.digest and record.digest ~= call.digest then return {'mismatch'} end
-- A request that is sent again after it timed out in the queue, with nothing generated, gets another try.
local is_retry = record and call.max_queue and not record.fingerprint
  and (record.ended == 'no_worker' or record.ended == 'queue_timeout')
if record and (is_retry or not log_is_whole(id, record)) then
  discard(id, record)
  record = nil
end

if not record or record.seq < call.seq then
  if record and record.ended then return {'conflict'} end
  if not request then return {'behind'} end
  if not record then
    if call.max_queue then
      drop_lapsed()
      if redis.call('ZCOUNT', waiting, '-inf', LAST_LIVE) >= call.max_queue then return {'full'} end
    end
    redis.call('DEL', log_key(id))
    submit()
    if call.seq == 0 then return {'waiting'} end
  end
  if not restore(read_record(id)) then return {'conflict'} end
  record = read_record(id)
end

-- A reader that had seen the end would not be asking, so an end at its own position is another chain's.
if not log_agrees(record) or (record.ended and record.seq == call.seq and not call.probe) then return {'conflict'} end

if not record.ended and not is_queued(record) then
  create_group()
  enqueue(id, record.entry, record.seq > 0 and HANDED_OVER or record.band * BAND_WIDTH)
  record.owner = nil
end
if call.ttl_ms then
  redis.call('PEXPIRE', key, call.ttl_ms, 'GT')
  redis.call('PEXPIRE', log_key(id), call.ttl_ms, 'GT')
end

local status = 'waiting'
if record.ended then
  status = 'ended'
elseif record.owner and redis.call('EXISTS', worker_key(record.owner)) == 1 then
  status = 'running'
end
local chunks, bytes = {}, 0
for seq = call.seq + 1, call.probe and 0 or math.min(record.seq, call.seq + PAGE_CHUNKS) do
  if bytes > PIECE_BYTES then break end
  chunks[#chunks + 1] = logged_chunk(seq)
  bytes = bytes + #chunks[#chunks]
end
return {status, call.want_request and redis.call('HGET', key, 'request') or '', chunks}
