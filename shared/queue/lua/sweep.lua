-- A watcher looks for dead workers, and puts their jobs back in the queue. It looks at those that hold jobs, or with
-- `call.is_thorough` at all. A worker is dead if its key has expired; or, with `call.trusts_doorbells`, if it has gone
-- GRACE_MS with neither its subscription nor a heartbeat, since a killed process's connections close at once.
-- Returns {it is still a watcher, some job is running, a job is overdue}.
local GRACE_MS = 200
local now = math.floor(now_ms())
if redis.call('GET', watcher_keys[call.watcher]) ~= call.worker then return {0, 0, 0} end
redis.call('PEXPIRE', watcher_keys[call.watcher], WATCH_MS)

local beat_at, steady_since = unpack(redis.call('HMGET', worker_key(call.worker), 'beat_at', 'steady_since'))
local trusts_ttl = beat_at and now - beat_at <= call.ttl_ms * 0.7 and now - steady_since >= call.ttl_ms

local function is_dead(name, has_listener)
  local state, subscribed, missing =
    unpack(redis.call('HMGET', worker_key(name), 'state', 'subscribed', 'missing_since'))
  if not state then return trusts_ttl end
  if has_listener or subscribed ~= '1' then return false end
  if not missing then redis.call('HSET', worker_key(name), 'missing_since', now) end
  return missing and now - missing >= GRACE_MS
end

local summary, names, keys = redis.pcall('XPENDING', jobs, GROUP), {}, {}
for _, consumer in ipairs(call.is_thorough and consumers() or summary[4] or {}) do
  local name = consumer.name or consumer[1]
  if name ~= call.worker then names[#names + 1], keys[#names + 1] = name, worker_key(name) end
end
if #names > 0 then
  local all_have_keys = redis.call('EXISTS', unpack(keys)) == #names
  local listeners = count_listeners({call.worker, unpack(names)})
  -- After a failover, subscriptions may still be on the old master. The watcher's own shows that.
  local trusts_doorbells = call.trusts_doorbells and listeners[2] ~= 0
  local gone = {}
  for i, name in ipairs(names) do
    local has_listener = listeners[2 * i + 2] ~= 0 or not trusts_doorbells
    if not (all_have_keys and has_listener) and is_dead(name, has_listener) then
      redis.call('DEL', worker_key(name))
      redis.call('ZREM', ready, name)
      gone[#gone + 1] = name
    end
  end
  call.worker = nil -- This worker may be offered their jobs too.
  for _, name in ipairs(gone) do
    release(name, true, {})
    redis.call('XGROUP', 'DELCONSUMER', jobs, GROUP, name)
  end
end
return {1, (summary[1] or 0) > 0 and 1 or 0, has_overdue_job() and 1 or 0}
