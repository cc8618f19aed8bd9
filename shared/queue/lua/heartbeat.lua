-- A worker's heartbeat. It rewrites the worker's key, restores card and group, and puts back in the queue every
-- job that nobody is running: those of dead workers, and the caller's own that `call.leases` does not list.
-- Returns {ids of the listed jobs that are no longer the caller's, jobs waiting, asked to drain, a peer could go on}.
local key, now = worker_key(call.worker), math.floor(now_ms())

local function write_hash(hash, fields)
  local flat = {'v', VERSION}
  for name, value in pairs(fields) do flat[#flat + 1], flat[#flat + 2] = name, value end
  redis.call('HSET', hash, unpack(flat))
end

-- An outage expires everyone's key, so a worker judges others only after a whole TTL of its own unbroken heartbeats.
local function announce()
  local beat_at, steady_since, drain = unpack(redis.call('HMGET', key, 'beat_at', 'steady_since', 'drain'))
  if not beat_at or now - beat_at > call.ttl_ms * 0.7 then steady_since = now end
  call.status.beat_at, call.status.steady_since = now, steady_since
  write_hash(key, call.status)
  redis.call('HSETNX', key, 'served', call.served)
  redis.call('PEXPIRE', key, call.ttl_ms)
  create_group()
  redis.call('XGROUP', 'CREATECONSUMER', jobs, GROUP, call.worker)
  return now - steady_since >= call.ttl_ms, drain
end

-- Until some worker has loaded the model, its card lasts only as long as the workers that are trying.
local function restore_card()
  redis.call('HSETNX', card, 'created', math.floor(now / 1000))
  write_hash(card, call.card or {})
  if call.card then
    redis.call('HDEL', card, 'base', 'adapter') -- The name may have been another model's alias.
    redis.call('PERSIST', card)
  elseif redis.call('HEXISTS', card, 'context_length') == 0 then
    redis.call('PEXPIRE', card, math.max(call.ttl_ms, redis.call('PTTL', card)))
  end
end

local function dead_letter(id, record)
  local message = 'This request was given up on: it ended each worker that ran it, the last while running alone.'
  redis.call('XADD', dead, 'MAXLEN', DEAD_LETTERS, '*', 'v', VERSION, 'job', id, 'worker', record.owner,
             'cause', message)
  fail(id, record, 'job_killed_workers', message)
end

local function release(consumer, has_died, leases)
  for _, pending in ipairs(redis.call('XPENDING', jobs, GROUP, '-', '+', consumer.pending, consumer.name)) do
    local id, record = resolve(pending[1])
    if not id then
      remove_entry(pending[1])
    elseif not record.lease or leases[id] ~= record.lease then
      if has_died and record.alone and record.strikes ~= '0' then
        dead_letter(id, record)
      else
        if has_died then redis.call('HINCRBY', record_key(id), 'strikes', 1) end
        enqueue(id, pending[1], FRONT)
      end
    end
  end
end

local may_judge, drain = announce()
restore_card()
for _, consumer in ipairs(consumers()) do
  if consumer.name == call.worker then
    if consumer.pending > 0 then release(consumer, call.status.state == 'failed', call.leases) end
  elseif may_judge and redis.call('EXISTS', worker_key(consumer.name)) == 0 then
    if consumer.pending > 0 then release(consumer, true, {}) end
    redis.call('XGROUP', 'DELCONSUMER', jobs, GROUP, consumer.name)
  end
end
drop_lapsed()
if call.leaving then
  redis.call('XGROUP', 'DELCONSUMER', jobs, GROUP, call.worker)
  redis.call('DEL', key)
end

local lost = {}
for id, lease in pairs(call.leases) do
  if redis.call('HGET', record_key(id), 'lease') ~= lease then lost[#lost + 1] = id end
end
local has_successor = false
for _, peer in ipairs(call.status.state == 'draining' and ready_peers() or {}) do
  has_successor = has_successor or peer.fingerprint == call.status.fingerprint
end
return {lost, redis.call('ZCARD', waiting), drain and 1 or 0, has_successor and 1 or 0}
