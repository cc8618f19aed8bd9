-- One API key's limits, for every gateway and batch worker. KEYS[1] holds its two buckets, each of which refills in a
-- minute, and KEYS[2] its open requests, by when they lapse. KEYS[3] lists the bills that it has lately been
-- charged. KEYS[4] holds the tokens that are reserved for its batches' lines. A key with a budget also has
-- KEYS[5] and KEYS[6], which count its tokens of this day and this month.
-- Returns {the limit that refuses `call.admit` or '', requests left, tokens left, the least left of a budget or -1}.
local RESERVED_MS, YIELD_MS = 60000, 3000
local RECENT_BILLS, RECENT_MS, PAID_MS = 64, 600000, 31 * 86400000
local call, time = cjson.decode(ARGV[1]), redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local stored = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at', 'refused_at', 'requests_limit', 'tokens_limit')

-- Redis 7.2.0 to 7.2.4 would pass a round number on as 1e+8, which is no integer to them.
local function whole(number) return string.format('%.0f', number) end

-- A request that is ending has the key as it was at its start. Only `admit` is sure to know the limits of now.
if not call.admit then
  call.requests, call.tokens = tonumber(stored[5]) or call.requests, tonumber(stored[6]) or call.tokens
end

-- A limit that is added starts with a full bucket, and one that is raised gains the difference.
local function refilled(left, per_minute, before)
  if not per_minute then return 1 end
  if not left then return per_minute end
  local gained = math.max(now - stored[3], 0) * per_minute / 60000 + math.max(per_minute - (before or per_minute), 0)
  return math.min(per_minute, left + gained)
end
local requests, tokens = refilled(stored[1], call.requests, stored[5]), refilled(stored[2], call.tokens, stored[6])
local refusal = ''

-- The budget that has the least left, and how much that is.
local function tightest_budget()
  local unit, least = '', math.huge
  for i, budget in ipairs(call.budgets or {}) do
    local left = budget.limit > 0 and math.max(budget.limit - (redis.call('GET', KEYS[4 + i]) or 0), 0)
    if left and left <= least then unit, least = budget.unit, left end
  end
  return unit, least
end

-- A line that is only waiting for another model holds nothing back from one for this model.
local function reserved(model)
  local lines, likely, most, fields = 0, 0, 0, redis.call('HGETALL', KEYS[4])
  for i = 1, #fields, 2 do
    local line = cjson.decode(fields[i + 1])
    if line.lapses < now then
      redis.call('HDEL', KEYS[4], fields[i])
    elseif fields[i] ~= call.admit and (line.model == model or not line.is_waiting) then
      lines, likely, most = lines + 1, likely + line.likely, most + line.most
    end
  end
  return lines, likely, most
end

-- Tokens are charged only after they are made, so a batch's line starts only if there is room for it beside those that
-- are running. It also leaves half of each limit for live requests. One that is too large for that runs alone.
local function line_refusal(line, num_open, budget_left)
  local lines, likely, most = reserved(line.model)
  if call.requests and requests < 1 + math.floor(call.requests / 2) then return 'requests' end
  if call.tokens and tokens - likely - line.likely < call.tokens / 2 then
    if lines > 0 or tokens < 0.9 * call.tokens then return 'tokens' end
  end
  if lines > 0 and most + line.most > budget_left then return 'reserved' end
  if call.concurrency then
    local is_wanted = now - (stored[4] or 0) < YIELD_MS -- A live request was refused, and will be back.
    local has_its_share = lines >= math.max(math.floor(call.concurrency / 2), 1)
    if is_wanted or has_its_share or num_open >= math.max(call.concurrency - 1, 1) then return 'concurrency' end
  end
  return ''
end

local function keep_open(job, condition)
  if call.concurrency then
    redis.call('ZADD', KEYS[2], condition, now + call.ttl_ms, job)
    redis.call('PEXPIRE', KEYS[2], call.ttl_ms)
  end
end

local function reserve(job, line)
  line.lapses = now + RESERVED_MS
  redis.call('HSET', KEYS[4], job, cjson.encode(line))
  redis.call('PEXPIRE', KEYS[4], RESERVED_MS)
  if line.is_waiting then redis.call('ZREM', KEYS[2], job) end
end

-- A line gives up its place while no worker runs it, and takes it back when one does.
if call.waiting then
  for job, is_waiting in pairs(call.waiting) do
    local line = cjson.decode(redis.call('HGET', KEYS[4], job) or 'false')
    if line then
      line.is_waiting = is_waiting
      keep_open(job, 'GT')
      reserve(job, line)
    end
  end
  return {}
end

if call.renew then
  for _, job in ipairs(call.renew) do
    keep_open(job, 'XX')
    local line = redis.call('HGET', KEYS[4], job)
    if line then reserve(job, cjson.decode(line)) end
  end
  return {}
end

local unit, budget_left = tightest_budget()
if call.admit then
  local num_open = 0
  if call.concurrency then
    redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
    num_open = redis.call('ZCARD', KEYS[2])
    -- A run may have ended between admitting this line and queueing it.
    if call.line and redis.call('ZSCORE', KEYS[2], call.admit) then num_open = num_open - 1 end
  end
  if call.is_resumed then -- A reply that has begun is never refused.
  elseif budget_left == 0 then refusal = unit
  elseif call.line then refusal = line_refusal(call.line, num_open, budget_left)
  elseif requests < 1 then refusal = 'requests'
  elseif tokens < 1 then refusal = 'tokens'
  elseif call.concurrency and num_open >= call.concurrency then
    refusal = 'concurrency'
    redis.call('HSET', KEYS[1], 'refused_at', now)
  end
  if refusal == '' then
    if not call.is_resumed then requests = requests - 1 end
    keep_open(call.admit, 'GT')
    if call.line then reserve(call.admit, call.line) end
  end
end
if call.close then
  redis.call('ZREM', KEYS[2], call.close)
  redis.call('HDEL', KEYS[4], call.close)
end
if call.bills then
  local charge = 0
  for bill, amount in pairs(call.bills) do charge = charge + amount * redis.call('ZADD', KEYS[3], 'NX', now, bill) end
  -- A bill comes again if its collector failed before deleting it. That is within seconds, unless no gateway runs.
  local num_old = math.min(redis.call('ZCOUNT', KEYS[3], '-inf', now - RECENT_MS),
                           redis.call('ZCARD', KEYS[3]) - RECENT_BILLS)
  if num_old > 0 then redis.call('ZREMRANGEBYRANK', KEYS[3], 0, num_old - 1) end
  redis.call('PEXPIRE', KEYS[3], whole(PAID_MS))
  tokens = tokens - charge
  for i, budget in ipairs(call.budgets or {}) do
    redis.call('INCRBY', KEYS[4 + i], whole(charge))
    redis.call('EXPIREAT', KEYS[4 + i], whole(budget.kept_until))
  end
end

for name, left in pairs({requests = requests, tokens = tokens}) do
  if call[name] then
    redis.call('HSET', KEYS[1], name, left, name .. '_limit', call[name])
  else
    redis.call('HDEL', KEYS[1], name, name .. '_limit')
  end
end
redis.call('HSET', KEYS[1], 'at', now)
redis.call('PEXPIRE', KEYS[1], whole(math.ceil(60000 * (1 + math.max(-tokens, 0) / (call.tokens or math.huge)))))
return {refusal, tostring(requests), tostring(tokens), budget_left < math.huge and budget_left or -1}
