-- What the gateway's scripts share. `call.job` is the job's id; `call.seq` and `call.checksum` name the last chunk
-- that its reader has.
local PAGE_CHUNKS = 128
local CLOCKS_MS = 3600000
local id, key = call.job, record_key(call.job)
local record = read_record(id)
-- Redis 7.2.0 to 7.2.4 would pass a round number on as 1e+8, which is no integer to them.
for _, name in ipairs({'ttl_ms', 'keep_ms'}) do call[name] = call[name] and string.format('%.0f', call[name]) end

if record and call.digest and record.digest ~= call.digest then return {'mismatch'} end

local function logged_chunk(seq) return redis.call('XRANGE', log_key(id), '0-' .. seq, '0-' .. seq)[1][2][2] end
local function checksum_of(chunk) return cjson.decode(chunk).checksum end

local function log_agrees()
  if call.seq == record.seq then return call.checksum == record.checksum end
  return call.seq == 0 or checksum_of(logged_chunk(call.seq)) == call.checksum
end

local function state()
  if record.ended then return 'ended' end
  return record.owner and redis.call('EXISTS', worker_key(record.owner)) == 1 and 'running' or 'waiting'
end

local function next_chunks()
  local chunks, bytes = {}, 0
  for seq = call.seq + 1, math.min(record.seq, call.seq + PAGE_CHUNKS) do
    if bytes > PART_BYTES then break end
    chunks[#chunks + 1] = logged_chunk(seq)
    bytes = bytes + #chunks[#chunks]
  end
  return chunks
end

local function renew()
  for _, own in ipairs({key, log_key(id), blobs_key(id)}) do redis.call('PEXPIRE', own, call.ttl_ms, 'GT') end
  if not record.ended then redis.call('PEXPIRE', counted_key(id), COUNTED_MS) end
end

-- Fair queueing by virtual time. A job delays its user's next by its cost, which is at least 1, and a user's first is
-- 0.5 after the last job claimed. So users get equal shares of work, and a new one goes ahead of any backlog.
local function fair_score()
  if redis.call('EXISTS', waiting) == 0 then redis.call('DEL', clocks) end
  local start, field = call.band * BAND_WIDTH, call.band .. ':' .. call.user
  local claimed, own = unpack(redis.call('HMGET', clocks, call.band, field))
  local score = math.max((claimed or start) + 0.5, (own or start - 1) + 1)
  -- A queue that never empties would otherwise remember every user.
  for other, time in pairs(claimed and as_table(redis.call('HRANDFIELD', clocks, 4, 'WITHVALUES')) or {}) do
    local band = string.match(other, '^(%d+):')
    if tonumber(band) == call.band and tonumber(time) < tonumber(claimed) then redis.call('HDEL', clocks, other) end
  end
  redis.call('HSET', clocks, field, score + call.cost - 1)
  redis.call('PEXPIRE', clocks, CLOCKS_MS)
  return score
end

-- Stores a new record around the request in ARGV[2], and queues it.
local function create()
  if redis.call('EXISTS', jobs) == 0 then create_group() end
  restore_contexts() -- Or a short worker that is new to an emptied Redis would refuse what a longer one can do.
  call.band = call.is_background and BACKGROUND or ORDINARY - call.priority
  redis.call('DEL', log_key(id))
  local fields = {'v', call.format, 'seq', 0, 'checksum', 0, 'strikes', 0, 'quiet_since', math.floor(now_ms())}
  local names = {'digest', 'keep_ms', 'conversation', 'adapter', 'key', 'user', 'band', 'counted', 'task', 'cost',
                 'end_user', 'metered', 'sheds'}
  for _, name in ipairs(names) do
    if call[name] then fields[#fields + 1], fields[#fields + 2] = name, call[name] end
  end
  redis.call('HSET', key, 'request', ARGV[2], unpack(fields))
  redis.call('PEXPIRE', key, call.ttl_ms)
  redis.call('HSET', stats, 'v', VERSION, 'last_job_ms', math.floor(now_ms()))
  local holder = call.previous_turn and redis.call('HGET', affinity, call.previous_turn)
  if holder then
    -- Only one job is steered there, or a burst of jobs with the same history would pile on one worker.
    redis.call('HDEL', affinity, call.previous_turn)
    redis.call('HSET', key, 'prefer', holder)
  end
  enqueue(id, nil, call.uses_engine and fair_score() or FRONT)
end
