-- Usage and statistics, for the scripts that add chunks. They are counted where a chunk is stored, and so only once.
local DAY_SECONDS, OTHER_USERS = 86400, '(others)'
local counts = {[stats] = {}, [usage] = {}, [owed] = {}}

local function count(hash, field, amount) counts[hash][field] = (counts[hash][field] or 0) + amount end

-- A batch's lines are counted a second time, under `batch:`. Live traffic is the difference.
local function count_stat(is_batch, field, amount)
  count(stats, field, amount)
  if is_batch then count(stats, 'batch:' .. field, amount) end
end

-- Redis's Lua has no calendar. This is Howard Hinnant's civil_from_days, in which a year starts in March.
local function date_of(day)
  local floor = math.floor
  local era, of_era = floor((day + 719468) / 146097), (day + 719468) % 146097
  local year = floor((of_era - floor(of_era / 1460) + floor(of_era / 36524) - floor(of_era / 146096)) / 365)
  local of_year = of_era - (365 * year + floor(year / 4) - floor(year / 100))
  local month = floor((5 * of_year + 2) / 153)
  return string.format('%04d-%02d-%02d', era * 400 + year + (month >= 10 and 1 or 0), (month + 2) % 12 + 1,
                       of_year - floor((153 * month + 2) / 5) + 1)
end

local today, usage_today
local function open_day()
  today = math.floor(now_ms() / 1000 / DAY_SECONDS)
  usage_today = usage .. ':' .. date_of(today)
  counts[usage_today] = {}
end

local function list_day()
  redis.call('EXPIREAT', usage_today, string.format('%.0f', (today + USAGE_DAYS) * DAY_SECONDS))
  redis.call('ZADD', usage_days, today, date_of(today))
  redis.call('ZREMRANGEBYSCORE', usage_days, '-inf', today - USAGE_DAYS)
end

-- Callers choose these names, so only an API key's first MOST_END_USERS of a day get fields of their own.
local function admit_end_user(api_key, name)
  local field = api_key .. ':requests:' .. name
  if redis.call('HEXISTS', usage_today, field) == 1 then return name end
  if tonumber(redis.call('HGET', usage_today, api_key .. ':users') or 0) >= MOST_END_USERS then return OTHER_USERS end
  redis.call('HINCRBY', usage_today, api_key .. ':users', 1)
  redis.call('HSET', usage_today, field, 0)
  return name
end

-- An outage can outlast a job's record. The job then goes on from its reader's last chunk, and makes again what Redis
-- had counted but not delivered. So its counts have a key that lasts longer, and become the new record's credit.
local function carry_credit(id)
  local amounts = as_table(redis.call('HGETALL', counted_key(id)))
  if amounts.prompt_tokens then redis.call('HSET', record_key(id), 'counted', 1) end
  amounts.prompt_tokens = nil
  if next(amounts) then redis.call('HSET', record_key(id), 'credit', cjson.encode(amounts)) end
end

-- Takes from `amounts` what the job's credit covers.
local function spend_credit(id, amounts)
  local stored = redis.call('HGET', record_key(id), 'credit')
  if not stored then return end
  local credit = cjson.decode(stored)
  for name, amount in pairs(amounts) do
    local spent = math.min(amount, tonumber(credit[name] or 0))
    amounts[name], credit[name] = amount - spent, (credit[name] or 0) - spent
  end
  redis.call('HSET', record_key(id), 'credit', cjson.encode(credit))
end

-- `amounts` has `completion_tokens`, and any other units. Every worker that takes a job over accepts it again, and only
-- the first acceptance counts. Returns the tokens that it has counted.
local function count_usage(id, api_key, end_user, is_batch, prompt_tokens, amounts)
  if prompt_tokens > 0 and redis.call('HSETNX', record_key(id), 'counted', 1) == 1 then
    amounts.prompt_tokens = prompt_tokens
  end
  local filed_under
  local function add(name, amount)
    if not today then open_day() end
    local field = api_key .. ':' .. name
    count(usage, field, amount)
    count(usage_today, field, amount)
    filed_under = filed_under or end_user and admit_end_user(api_key, end_user)
    if filed_under then count(usage_today, field .. ':' .. filed_under, amount) end
  end
  if amounts.prompt_tokens then add('requests', 1) end
  for name, amount in pairs(amounts) do
    if amount > 0 then
      add(name, amount)
      count_stat(is_batch, name, amount)
      local is_new = redis.call('HINCRBY', counted_key(id), name, amount) == amount
      if is_new then redis.call('PEXPIRE', counted_key(id), COUNTED_MS) end
    end
  end
  return (amounts.prompt_tokens or 0) + amounts.completion_tokens
end

-- For a job whose API key has a limit on tokens. The key owes them from now on, whether or not anyone reads the reply.
local function meter(id, api_key, tokens)
  if tokens == 0 then return end
  redis.call('HINCRBY', record_key(id), 'metered', tokens)
  count(owed, api_key, tokens)
end

-- `times` observations of a histogram that took `total_ms` together.
local function observe(is_batch, name, total_ms, times)
  local bucket = 1
  while BOUNDS_MS[bucket] and total_ms / times > BOUNDS_MS[bucket] do bucket = bucket + 1 end
  count_stat(is_batch, name .. ':' .. (BOUNDS_MS[bucket] or 'inf'), times)
  count_stat(is_batch, name .. ':ms', math.max(math.floor(total_ms), 0))
end

local function write_counts()
  for hash, fields in pairs(counts) do
    for field, amount in pairs(fields) do
      if amount > 0 then redis.call('HINCRBY', hash, field, amount) end
    end
    local is_new = next(fields) and hash ~= owed and redis.call('HSETNX', hash, 'v', VERSION) == 1
    if is_new and hash == usage_today then list_day() end
  end
end
