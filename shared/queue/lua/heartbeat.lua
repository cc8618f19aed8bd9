-- A worker's heartbeat. It rewrites the worker's key, and puts back in the queue those of its jobs that `call.leases`
-- does not list. It walks no list of workers, so its cost does not grow with the fleet.
-- Returns the fields of HeartbeatReply, in job_queue.py, and then the contexts.
local key, now, status = worker_key(call.worker), math.floor(now_ms()), call.status

local function write_hash(hash, fields)
  local flat = {'v', VERSION}
  for name, value in pairs(fields) do flat[#flat + 1], flat[#flat + 2] = name, value end
  redis.call('HSET', hash, unpack(flat))
end

-- An outage expires everyone's key, so `steady_since` notes since when this worker's own heartbeats are unbroken.
local function announce()
  local beat_at, steady_since, drain, missing =
    unpack(redis.call('HMGET', key, 'beat_at', 'steady_since', 'drain', 'missing_since'))
  if not beat_at or now - beat_at > call.ttl_ms * 0.7 then steady_since = now end
  status.beat_at, status.steady_since = now, steady_since
  write_hash(key, status)
  if not beat_at then redis.call('HSET', key, 'served', call.served) end
  if missing then redis.call('HDEL', key, 'missing_since') end
  redis.call('PEXPIRE', key, call.ttl_ms)
  if type(redis.pcall('XGROUP', 'CREATECONSUMER', jobs, GROUP, call.worker)) == 'table' then
    create_group()
    redis.call('XGROUP', 'CREATECONSUMER', jobs, GROUP, call.worker)
  end
  return not beat_at, drain
end

-- Notes this worker's sort. Gives the longest context that is served now.
local function survey_contexts()
  local served = status.context_length or 0
  local own = status.state == 'ready' and served .. ' ' .. status.fingerprint .. ' ' .. status.adapters
  if own or status.state == 'loading' then redis.call('ZADD', contexts, 'GT', now + call.ttl_ms, own or 'loading') end
  restore_contexts()
  redis.call('ZREMRANGEBYSCORE', contexts, '-inf', now - RELOAD_MS)
  for _, sort in ipairs(redis.call('ZRANGE', contexts, now + 1, '+inf', 'BYSCORE')) do
    served = math.max(served, string.match(sort, '^%d+') or 0)
  end
  return served
end

-- Until some worker has loaded the model, its card lasts only as long as the workers that are trying.
local function restore_card()
  redis.call('HSETNX', card, 'created', math.floor(now / 1000))
  write_hash(card, call.card or {})
  if call.card then
    redis.call('HDEL', card, 'base', 'adapter', 'failed') -- The name may have been another model's alias.
    redis.call('PERSIST', card)
  elseif redis.call('HEXISTS', card, 'context_length') == 0 and redis.call('HEXISTS', card, 'removed') == 0 then
    if status.state == 'failed' then redis.call('HSET', card, 'failed', 1) end
    redis.call('PEXPIRE', card, math.max(call.ttl_ms, redis.call('PTTL', card)))
  end
end

-- Which watcher this worker is, or 0. The first also watches the stream, so it has to be ready. A watcher
-- whose doorbell has closed may have been killed, and is replaced at once.
local function elect(is_leaving)
  local holders, wanted = redis.call('MGET', unpack(watcher_keys)), 0
  local listeners = status.subscribed == 1 and count_listeners({holders[1] or '', holders[2] or ''}) or {}
  for place = is_leaving and 3 or status.state == 'ready' and 1 or 2, 2 do
    local is_free = (holders[place] or call.worker) == call.worker or listeners[2 * place] == 0
    if wanted == 0 and is_free then wanted = place end
  end
  for place, holder in ipairs(holders) do
    if place == wanted then
      redis.call('SET', watcher_keys[place], call.worker, 'PX', WATCH_MS)
    elseif holder == call.worker then
      redis.call('DEL', watcher_keys[place])
    end
  end
  return wanted
end

local function has_successor()
  for _, peer in ipairs(consumers()) do
    local fields = redis.call('HMGET', worker_key(peer.name), 'state', 'fingerprint', 'context_length')
    local is_as_long = not fields[3] or tonumber(fields[3]) >= status.context_length
    if fields[1] == 'ready' and fields[2] == status.fingerprint and is_as_long then return true end
  end
  return false
end

local is_new, drain = announce()
local served = survey_contexts()
if call.card then call.card.context_length = served end
if call.card or not status.fingerprint then restore_card() end
local is_card_stale = status.fingerprint and tonumber(redis.call('HGET', card, 'context_length')) ~= served
local has_gained = false
if status.state == 'ready' and status.subscribed == 1 and not call.leaving then
  has_gained = update_standing()
  if has_gained == nil then has_gained = redis.call('ZADD', ready, standing(), call.worker) end
else
  redis.call('ZREM', ready, call.worker)
end
local has_overdue = has_overdue_job()
if has_overdue then drop_lapsed() end
local has_released = release(call.worker, status.state == 'failed', call.leases)
local watcher = elect(call.leaving or status.state == 'failed')
if call.leaving then
  redis.call('XGROUP', 'DELCONSUMER', jobs, GROUP, call.worker)
  redis.call('DEL', key)
end

local lost = {}
for id, lease in pairs(call.leases) do
  if redis.call('HGET', record_key(id), 'lease') ~= lease then lost[#lost + 1] = id end
end
local function flag(value) return value and 1 or 0 end
return {lost, flag(has_overdue or has_released or has_gained), flag(drain),
        flag(status.state == 'draining' and next(call.leases) and has_successor()), flag(is_new or is_card_stale),
        watcher, redis.call('ZCARD', ready), served, redis.call('HEXISTS', card, 'removed'), read_contexts()}
