-- Usage and statistics, for the scripts that add chunks. They are counted where a chunk is stored, and so only once.
local counts = {[stats] = {}, [usage] = {}}

local function count(hash, field, amount) counts[hash][field] = (counts[hash][field] or 0) + amount end

-- Every worker that takes a job over accepts it again, and only the first acceptance counts.
local function count_usage(id, api_key, prompt_tokens, completion_tokens)
  if prompt_tokens > 0 and redis.call('HSETNX', record_key(id), 'counted', 1) == 1 then
    count(usage, api_key .. ':requests', 1)
    count(usage, api_key .. ':prompt_tokens', prompt_tokens)
    count(stats, 'prompt_tokens', prompt_tokens)
  end
  count(usage, api_key .. ':completion_tokens', completion_tokens)
  count(stats, 'completion_tokens', completion_tokens)
end

-- `times` observations of a histogram that took `total_ms` together.
local function observe(name, total_ms, times)
  local bucket = 1
  while BOUNDS_MS[bucket] and total_ms / times > BOUNDS_MS[bucket] do bucket = bucket + 1 end
  count(stats, name .. ':' .. (BOUNDS_MS[bucket] or 'inf'), times)
  count(stats, name .. ':ms', math.max(math.floor(total_ms), 0))
end

local function write_counts()
  for hash, fields in pairs(counts) do
    for field, amount in pairs(fields) do
      if amount > 0 then redis.call('HINCRBY', hash, field, amount) end
    end
    if next(fields) then redis.call('HSETNX', hash, 'v', VERSION) end
  end
end
