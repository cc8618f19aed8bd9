-- What a worker's scripts share. `call.load` is its sequences; `call.live` and `call.idle` are how many more jobs it
-- has room for, with and without making background jobs give way.
local function standing() return call.load + (call.live <= 0 and NO_ROOM or call.idle <= 0 and NO_IDLE_ROOM or 0) end

-- Nothing is offered to a worker without room, so one that has gained some must search for itself. Says whether this
-- one has, or gives nil if it is not in `ready`.
local function update_standing()
  local before = tonumber(redis.call('ZSCORE', ready, call.worker))
  if before and before ~= standing() then redis.call('ZADD', ready, standing(), call.worker) end
  return before and math.floor(before / NO_IDLE_ROOM) > math.floor(standing() / NO_IDLE_ROOM)
end

-- How many are subscribed to each of these workers' doorbells: {channel, count, ...}, or no counts if that is refused.
local function count_listeners(names)
  local doorbells = {}
  for i, name in ipairs(names) do doorbells[i] = doorbell(name) end
  return redis.pcall('PUBSUB', call.publish == 'PUBLISH' and 'NUMSUB' or 'SHARDNUMSUB', unpack(doorbells))
end

-- Puts a consumer's jobs back in the queue, but for those that `leases` lists. Says whether there were any.
local function release(name, has_died, leases)
  local has_released = false
  for _, pending in ipairs(redis.call('XPENDING', jobs, GROUP, '-', '+', 1000000, name)) do
    local id, record = resolve(pending[1])
    if not id then
      remove_entry(pending[1])
    elseif not record.lease or leases[id] ~= record.lease then
      has_released = true
      if has_died and record.alone and record.strikes ~= '0' then
        local message = 'This request was given up on: it ended each worker that ran it, the last while running alone.'
        redis.call('XADD', dead, 'MAXLEN', DEAD_LETTERS, '*', 'v', VERSION, 'job', id, 'worker', name, 'cause', message)
        fail(id, record, 'job_killed_workers', message)
      else
        if has_died then redis.call('HINCRBY', record_key(id), 'strikes', 1) end
        enqueue(id, pending[1], FRONT)
      end
    end
  end
  return has_released
end

-- Such a job was offered to nobody, or to a worker that has not come for it.
local function has_overdue_job()
  for _, entry in ipairs(redis.call('ZRANGE', waiting, 0, 15)) do
    if age_ms(entry) > COURTESY_MS then return true end
  end
  return false
end

-- Two of a model's workers are its watchers, which sweep for dead peers.
local WATCH_MS = 1000
local watcher_keys = {prefix .. 'watcher:1', prefix .. 'watcher:2'}
