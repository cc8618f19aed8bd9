-- Stands before every script of a model. KEYS[1] is the model's stream, and `call` holds what job_queue.py passes.
local VERSION, NEWEST_JOB_FORMAT, GROUP = 1, 2, 'workers'
local LARGEST_MESSAGE, DEAD_LETTERS = 65536, 1000
local FRONT = 0 -- The score of a job that goes ahead of all others: one that was begun, or that needs no slot.
-- Any other score is its band's start plus its user's virtual time. Bands 1 to 19 are the priorities 9 to -9.
local BAND_WIDTH, ORDINARY, BACKGROUND = 1e12, 10, 20
local LAST_LIVE = BACKGROUND * BAND_WIDTH - 1
local COURTESY_MS = 500 -- How long a job is left for the worker that it was offered to, which may be paused.
local COUNTED_MS = 3600000 -- How long a job's counts outlast its last renewal.
local NO_IDLE_ROOM, NO_ROOM = 1000000, 2000000

local jobs, call = KEYS[1], cjson.decode(ARGV[1])
local prefix = string.sub(jobs, 1, -#'jobs' - 1)
local waiting, card, dead, affinity = prefix .. 'waiting', prefix .. 'card', prefix .. 'dead', prefix .. 'affinity'
local clocks, stats, usage = prefix .. 'clocks', prefix .. 'stats', prefix .. 'usage'
local ready, usage_days, owed = prefix .. 'ready', prefix .. 'usage-days', prefix .. 'owed'
local contexts = prefix .. 'contexts'
local function record_key(id) return prefix .. 'job:' .. id end
local function log_key(id) return prefix .. 'log:' .. id end
local function blobs_key(id) return prefix .. 'blobs:' .. id end
local function counted_key(id) return prefix .. 'counted:' .. id end
local function worker_key(id) return prefix .. 'worker:' .. id end
local function doorbell(id) return prefix .. 'doorbell:' .. id end

local started_ms
local function now_ms()
  if not started_ms then
    local time = redis.call('TIME')
    started_ms = time[1] * 1000 + time[2] / 1000
  end
  return started_ms
end

local function age_ms(entry) return now_ms() - tonumber(string.match(entry, '%d+')) end

local function is_batch_band(band) return tonumber(band) == BACKGROUND end

local function as_table(pairs_list)
  local result = {}
  for i = 1, #pairs_list, 2 do result[pairs_list[i]] = pairs_list[i + 1] end
  return result
end

-- These two keep the caller's copy of `contexts` and Redis's in step. See contexts.py.
local function read_contexts() return {math.floor(now_ms()), redis.call('ZRANGE', contexts, 0, -1, 'WITHSCORES')} end

local function restore_contexts()
  for sort, until_ms in pairs(call.contexts) do redis.call('ZADD', contexts, 'GT', until_ms, sort) end
end

-- A record without its bulky request, or nil.
local function read_record(id)
  local names = {'seq', 'checksum', 'v', 'entry', 'owner', 'lease', 'strikes', 'alone', 'fingerprint', 'ended',
                 'digest', 'prefer', 'conversation', 'adapter', 'user', 'band', 'task', 'min_context', 'offered',
                 'cost', 'score', 'quiet_since', 'cold'}
  local values = redis.call('HMGET', record_key(id), unpack(names))
  if not values[1] then return nil end
  local record = {}
  for i, name in ipairs(names) do record[name] = values[i] or nil end
  record.seq, record.checksum = tonumber(record.seq), tonumber(record.checksum)
  record.user, record.band = record.user or '', record.band or ORDINARY
  return record
end

local function log_is_whole(id, record) return redis.call('XLEN', log_key(id)) == record.seq end

-- Every worker is a consumer: {name, pending}.
local function consumers()
  local reply, result = redis.pcall('XINFO', 'CONSUMERS', jobs, GROUP), {}
  if not reply.err then
    for i, fields in ipairs(reply) do result[i] = as_table(fields) end
  end
  return result
end

local function is_listed(name, names) return string.find(' ' .. (names or '') .. ' ', ' ' .. name .. ' ', 1, true) end

local function can_run(record, worker)
  if tonumber(record.v) > NEWEST_JOB_FORMAT then return false end
  if record.task and not is_listed(record.task, worker.tasks) then return false end
  if tonumber(record.min_context or 0) > tonumber(worker.context_length or 0) then return false end
  if record.fingerprint then return record.fingerprint == worker.fingerprint end
  return not record.adapter or is_listed(record.adapter, worker.adapters)
end

-- `ready` scores each worker by its load, plus NO_IDLE_ROOM or NO_ROOM. A job can go to those below this score.
local function highest_standing(record, score)
  if score == FRONT then return math.huge end
  return is_batch_band(record.band) and NO_IDLE_ROOM or NO_ROOM
end

-- Sends one worker a job's entry, and notes which. False if that worker cannot run it, or is not listening.
local function ring(name, id, record)
  local fields = redis.call('HMGET', worker_key(name), 'state', 'fingerprint', 'adapters', 'tasks', 'context_length')
  local worker = {fingerprint = fields[2], adapters = fields[3], tasks = fields[4], context_length = fields[5]}
  if fields[1] == 'ready' and not can_run(record, worker) then return false end
  local listeners = fields[1] == 'ready' and redis.pcall(call.publish, doorbell(name), record.entry) or 0
  if listeners == 0 then redis.call('ZREM', ready, name) end
  if listeners == 0 or type(listeners) == 'table' then return false end
  redis.call('ZINCRBY', ready, 1, name) -- So that a burst spreads before any of it has been claimed.
  redis.call('HSET', record_key(id), 'offered', name)
  return true
end

-- Offers a job to the worker that holds its conversation's prefix, or else to the least loaded that can run it and
-- stands below `below`. Says whether it found one.
local function offer(id, record, score, below)
  local highest = highest_standing(record, score)
  local standing = record.prefer and record.prefer ~= call.worker and redis.call('ZSCORE', ready, record.prefer)
  if standing and tonumber(standing) < highest and ring(record.prefer, id, record) then return true end
  highest = math.min(highest, below or highest)
  -- Where workers are alike the first will do, so the rest are listed only if it does not.
  for _, count in ipairs({1, -1}) do
    local last = highest == math.huge and '+inf' or '(' .. highest
    local names = redis.call('ZRANGE', ready, '-inf', last, 'BYSCORE', 'LIMIT', 0, count)
    if #names == 0 then return false end
    for _, name in ipairs(names) do
      if name ~= call.worker and ring(name, id, record) then return true end
    end
  end
  return false
end

local function create_group()
  if redis.call('EXISTS', jobs) == 1 then
    for _, group in ipairs(redis.call('XINFO', 'GROUPS', jobs)) do
      if group[2] == GROUP then return end
    end
  end
  redis.call('XGROUP', 'CREATE', jobs, GROUP, '0', 'MKSTREAM')
end

local function job_of(entry)
  local found = redis.call('XRANGE', jobs, entry, entry)[1]
  return found and as_table(found[2]).job
end

-- The job that a stream entry stands for, with its record, or nil if the entry is not that job's one valid entry.
local function resolve(entry)
  local id = job_of(entry)
  local record = id and read_record(id)
  if record and record.entry == entry then return id, record end
end

local function remove_entry(entry)
  if not entry then return end
  redis.call('XACK', jobs, GROUP, entry)
  redis.call('XDEL', jobs, entry)
  redis.call('ZREM', waiting, entry)
end

local function void_lease(id) redis.call('HDEL', record_key(id), 'owner', 'lease', 'alone', 'entry', 'offered') end

-- Gives a job a new entry in place of any old one, and offers it to a worker.
local function enqueue(id, old_entry, score)
  remove_entry(old_entry)
  void_lease(id)
  if score == FRONT and is_batch_band(redis.call('HGET', record_key(id), 'band')) then
    score = BACKGROUND * BAND_WIDTH -- Nobody is waiting for its next token.
  end
  -- An entry without `offered` is offered by the first watcher. So is one whose writer may not publish.
  local may_ring = not redis.acl_check_cmd or redis.acl_check_cmd(call.publish, doorbell(''), '')
  local fields = may_ring and {'v', VERSION, 'offered', 1, 'job', id} or {'v', VERSION, 'job', id}
  local entry = redis.call('XADD', jobs, '*', unpack(fields))
  redis.call('HSET', record_key(id), 'entry', entry)
  redis.call('ZADD', waiting, score, entry)
  if may_ring and offer(id, read_record(id), score) then return end
  -- With no worker ready, it waits for the model to load, and not for its turn.
  if redis.call('EXISTS', ready) == 0 then redis.call('HSET', record_key(id), 'cold', 1) end
end

local function discard(id, record)
  remove_entry(record and record.entry)
  redis.call('DEL', record_key(id), log_key(id))
end

local function append(id, seq, chunk)
  redis.call('XADD', log_key(id), '0-' .. seq, 'chunk', chunk)
  if tonumber(seq) == 1 then redis.call('PEXPIRE', log_key(id), math.max(redis.call('PTTL', record_key(id)), 1)) end
end

-- Pub/sub is only the fast path, so its failure (an ACL without channels, say) fails nothing.
local function publish(id, seq, chunk)
  redis.pcall(call.publish, prefix .. 'chunks:' .. id, #chunk > LARGEST_MESSAGE and seq or chunk)
end

local function finish(id, outcome)
  local entry, keep, band, sheds = unpack(redis.call('HMGET', record_key(id), 'entry', 'keep_ms', 'band', 'sheds'))
  if sheds then redis.call('DEL', blobs_key(id)) end
  remove_entry(entry)
  void_lease(id)
  redis.call('HSET', record_key(id), 'ended', outcome)
  redis.call('HINCRBY', stats, 'ended:' .. outcome, 1)
  if is_batch_band(band) then redis.call('HINCRBY', stats, 'batch:ended:' .. outcome, 1) end
  if keep then
    for _, key in ipairs({record_key(id), log_key(id), blobs_key(id), counted_key(id)}) do
      redis.call('PEXPIRE', key, keep)
    end
  end
end

-- Ends a job with an error chunk. A chunk without choices leaves the checksum as it was.
local function fail(id, record, code, message)
  local seq = record.seq + 1
  local chunk = string.format('{"seq":%d,"checksum":%.0f,"error":%s,"done":true}', seq, record.checksum,
                              cjson.encode({code = code, message = message}))
  append(id, seq, chunk)
  redis.call('HSET', record_key(id), 'seq', seq)
  publish(id, seq, chunk)
  finish(id, code)
end

-- Removes the jobs at the head of the queue whose readers are gone.
local function drop_lapsed()
  for _ = 1, 256 do
    local entry = redis.call('ZRANGE', waiting, 0, 0)[1]
    if not entry or age_ms(entry) < COURTESY_MS or resolve(entry) then return end
    remove_entry(entry)
  end
end
