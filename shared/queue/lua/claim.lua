-- Gives the calling worker one waiting job under a new lease. Which job comes next is decided here and nowhere else.
-- Returns {'job', id, request, chunks}, or {'none'}, {'later'} (ask again soon) or {'suspect'} (ask again with
-- `call.alone`, once nothing else is running). For a large request it gives only the size; request.lua has the rest.
local LOOK_AHEAD = 32
local COURTESY_MS = 500 -- How long a job is left for a better-placed worker, which may have just died.
local STRIKES_BEFORE_TRIAL = 2
local AFFINITY_MS = 3600000

local known_peers
local function any_peer(test)
  known_peers = known_peers or ready_peers()
  for _, peer in ipairs(known_peers) do
    if test(peer) then return true end
  end
  return false
end

local function is_listed(name, names) return string.find(' ' .. (names or '') .. ' ', ' ' .. name .. ' ', 1, true) end

local function can_run(record, worker)
  if record.fingerprint then return record.fingerprint == worker.fingerprint end
  return not record.adapter or is_listed(record.adapter, worker.adapters)
end

local function give_up(id, record)
  if record.fingerprint then
    fail(id, record, 'model_changed', 'The worker that began this reply is gone, and the model has changed since.')
  else
    fail(id, record, 'no_worker', 'No worker that is running has the adapter ' .. record.adapter .. '.')
  end
end

-- The worker that holds the conversation's prefix is best placed; failing that, one with fewer jobs.
local function is_better_placed_elsewhere(entry, record)
  if now_ms() - tonumber(string.match(entry, '%d+')) > COURTESY_MS then return false end
  if record.prefer == call.worker and call.has_room then return false end
  if call.load == 0 and not record.prefer then return false end
  return any_peer(function(peer)
    return peer.has_room and can_run(record, peer)
      and (peer.name == record.prefer or peer.pending < call.load)
  end)
end

local function take(entry, id, record)
  create_group()
  redis.call('XCLAIM', jobs, GROUP, call.worker, 0, entry, 'FORCE', 'JUSTID')
  local score, field = redis.call('ZSCORE', waiting, entry), record.band .. ':' .. record.user
  if tonumber(score) ~= FRONT and redis.call('EXISTS', clocks) == 1 then
    redis.call('HSET', clocks, record.band, score)
    if tonumber(redis.call('HGET', clocks, field)) == tonumber(score) then redis.call('HDEL', clocks, field) end
  end
  if record.seq > 0 then redis.call('HINCRBY', stats, 'takeovers', 1) end
  redis.call('ZREM', waiting, entry)
  redis.call('HSET', record_key(id), 'owner', call.worker, 'lease', call.lease)
  redis.call('HDEL', record_key(id), 'prefer')
  if call.alone then redis.call('HSET', record_key(id), 'alone', 1) end
  if record.conversation then
    redis.call('HSET', affinity, record.conversation, call.worker)
    redis.call('PEXPIRE', affinity, AFFINITY_MS)
  end
  local chunks = {}
  for i, logged in ipairs(redis.call('XRANGE', log_key(id), '-', '+')) do chunks[i] = logged[2][2] end
  local size = redis.call('HSTRLEN', record_key(id), 'request')
  return {'job', id, size > PART_BYTES and size or redis.call('HGET', record_key(id), 'request'), chunks}
end

-- A worker without its key would lose the job at once, with a strike, and one that has failed would never run it.
if redis.call('HGET', worker_key(call.worker), 'state') ~= 'ready' then return {'none'} end

local answer = 'none'
-- A full worker still takes jobs that were handed over: their clients are in the middle of a reply.
-- `call.has_room` counts the slots of background jobs as free, and `call.has_idle_room` does not.
local last = call.has_idle_room and '+inf' or call.has_room and LAST_LIVE or FRONT
local candidates = redis.call('ZRANGE', waiting, '-inf', last, 'BYSCORE', 'LIMIT', 0, LOOK_AHEAD)
for _, entry in ipairs(candidates) do
  local id, record = resolve(entry)
  if not id then
    remove_entry(entry)
    answer = 'later'
  elseif tonumber(record.v) > NEWEST_JOB_FORMAT or (record.task and not is_listed(record.task, call.tasks)) then
    -- It is left for a worker that knows its format and its kind.
  elseif not log_is_whole(id, record) then
    discard(id, record) -- Its reader will restore it.
  elseif not can_run(record, call) then
    if not any_peer(function(peer) return can_run(record, peer) end) then give_up(id, record) end
  elseif tonumber(record.strikes) >= STRIKES_BEFORE_TRIAL then
    return call.alone and take(entry, id, record) or {'suspect'}
  elseif call.alone or is_better_placed_elsewhere(entry, record) then
    answer = 'later'
  else
    return take(entry, id, record)
  end
end
return {answer}
