-- Gives the calling worker waiting jobs under a new lease. Which job comes next is decided here and nowhere else.
-- With `call.entries`, it looks only at those, which were offered to it.
-- Returns {what to do next, {{id, request, chunks, its wait}, ...}, the contexts if there is a job}. The first
-- is 'wait' for the doorbell, ask 'again' now, or 'suspect' (ask again with `call.alone`, once nothing else is
-- running). For a large request it gives only the size, for request.lua. A wait is a Wait, of job_queue.py.
local PAGE, MOST_READ, MOST_TAKEN = 128, 256, 64
local STRIKES_BEFORE_TRIAL = 2
local AFFINITY_MS, PASSED_MS = 3600000, 10000
-- The entries that workers like this one cannot run. They are skipped unread, however many there are.
local passed = prefix .. 'passed:' .. call.likeness
local taken, bytes, num_read = {}, 0, 0

local function is_left_for_another(entry, score, id, record)
  if record.offered == call.worker or age_ms(entry) > COURTESY_MS then return false end
  local standing = record.offered and redis.call('ZSCORE', ready, record.offered)
  if standing then return tonumber(standing) < highest_standing(record, score) end
  -- A gateway of format 1 offers its jobs to nobody.
  return record.prefer ~= call.worker and offer(id, record, score, call.load)
end

local function take(entry, score, id, record)
  local claim = {'XCLAIM', jobs, GROUP, call.worker, 0, entry, 'FORCE', 'JUSTID'}
  if redis.pcall(unpack(claim)).err then
    create_group()
    redis.call(unpack(claim))
  end
  if score ~= FRONT and redis.call('EXISTS', clocks) == 1 then
    local field = record.band .. ':' .. record.user
    redis.call('HSET', clocks, record.band, score)
    if tonumber(redis.call('HGET', clocks, field)) == score then redis.call('HDEL', clocks, field) end
  end
  if record.seq > 0 then
    redis.call('HINCRBY', stats, 'takeovers', 1)
    if is_batch_band(record.band) then redis.call('HINCRBY', stats, 'batch:takeovers', 1) end
  end
  redis.call('ZREM', waiting, entry)
  redis.call('HSET', record_key(id), 'owner', call.worker, 'lease', call.lease, 'score', score)
  redis.call('HDEL', record_key(id), 'prefer', 'offered')
  if call.alone then redis.call('HSET', record_key(id), 'alone', 1) end
  if record.conversation then
    redis.call('HSET', affinity, record.conversation, call.worker)
    redis.call('PEXPIRE', affinity, AFFINITY_MS)
  end
  local chunks, size = {}, redis.call('HSTRLEN', record_key(id), 'request')
  for i, logged in ipairs(record.seq > 0 and redis.call('XRANGE', log_key(id), '-', '+') or {}) do
    chunks[i], bytes = logged[2][2], bytes + #logged[2][2]
  end
  local now = math.floor(now_ms())
  local wait = {math.min(tonumber(record.quiet_since) or now, now), now, record.cold and 1 or 0}
  taken[#taken + 1] = {id, size > PART_BYTES and size or redis.call('HGET', record_key(id), 'request'), chunks, wait}
  bytes, call.load, call.idle = bytes + size, call.load + 1, call.idle - 1
  if score <= LAST_LIVE then call.live = call.live - 1 end
end

-- A full worker still takes jobs that were handed over: their clients are in the middle of a reply.
local function has_room_for(score)
  return score == FRONT or (score <= LAST_LIVE and call.live or call.idle) > 0
end

-- Returns what the worker should do next, if the search ends here; and whether the entry is still waiting.
local function consider(entry, score)
  if #taken == MOST_TAKEN or bytes > PART_BYTES or num_read == MOST_READ then return 'again' end
  local id, record = resolve(entry)
  if not id or not log_is_whole(id, record) then
    num_read = num_read + 1
    if id then discard(id, record) else remove_entry(entry) end -- Its reader, if it has one, will restore it.
  elseif not can_run(record, call) then
    num_read = num_read + 1
    redis.call('SADD', passed, entry)
    redis.call('PEXPIRE', passed, PASSED_MS, 'NX')
    if not record.offered then offer(id, record, score) end
    return nil, true
  elseif tonumber(record.strikes) >= STRIKES_BEFORE_TRIAL then
    if not call.alone then return 'suspect' end
    take(entry, score, id, record)
    return 'again'
  elseif call.alone or is_left_for_another(entry, score, id, record) then
    return nil, true
  else
    take(entry, score, id, record)
  end
end

local function search()
  local rank, has_passed = 0, redis.call('EXISTS', passed) == 1
  while true do
    local page, entries = redis.call('ZRANGE', waiting, rank, rank + PAGE - 1, 'WITHSCORES'), {}
    for i = 1, #page / 2 do entries[i] = page[2 * i - 1] end
    local is_passed = has_passed and #entries > 0 and redis.call('SMISMEMBER', passed, unpack(entries)) or {}
    for i, entry in ipairs(entries) do
      local score, answer, is_still_waiting = tonumber(page[2 * i]), nil, true
      if not has_room_for(score) then return 'wait' end
      if is_passed[i] ~= 1 then answer, is_still_waiting = consider(entry, score) end
      if answer then return answer end
      if is_still_waiting then rank = rank + 1 end
    end
    if #entries < PAGE then return 'wait' end
  end
end

local function take_offered()
  for i, score in ipairs(redis.call('ZMSCORE', waiting, unpack(call.entries))) do
    local answer = score and has_room_for(tonumber(score)) and consider(call.entries[i], tonumber(score))
    if answer then return answer end
  end
  return 'wait'
end

-- This worker may have been offered more than it has room for, so another is asked to search. If that one fills up
-- too, it does the same.
local function hand_on()
  if redis.call('EXISTS', waiting) == 0 then return end
  for _, name in ipairs(redis.call('ZRANGE', ready, '-inf', '(' .. NO_ROOM, 'BYSCORE', 'LIMIT', 0, 4)) do
    if name ~= call.worker and redis.pcall(call.publish, doorbell(name), '*') ~= 0 then return end
  end
end

-- A worker without its key would lose the job at once, with a strike, and one that has failed would never run it.
if redis.call('HGET', worker_key(call.worker), 'state') ~= 'ready' then return {'wait', {}, {}} end
local has_gained = call.entries and update_standing()
local answer = call.entries and not has_gained and take_offered() or search()
update_standing()
if call.idle <= 0 and (#taken > 0 or call.entries) then hand_on() end
return {answer, taken, #taken > 0 and read_contexts() or {}}
