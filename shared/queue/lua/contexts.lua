-- `contexts` has each sort of worker that the model has had lately, by when it lapses. A sort is a context, a
-- fingerprint and adapters, with spaces between. Redis may lose the set, so callers bring a copy: `call.contexts`.
-- A sort whose workers have gone is waited for this long, or longer while some worker is loading.
local ABSENCE_MS, RELOAD_MS = 60000, 600000
local contexts = prefix .. 'contexts'

local function restore_contexts()
  for sort, until_ms in pairs(call.contexts or {}) do redis.call('ZADD', contexts, 'GT', until_ms, sort) end
end

-- The sorts that are worth waiting for, whether Redis or only the caller knows them: {sort, when it lapses, ...}.
local function awaited_contexts()
  local known, awaited = as_table(redis.call('ZRANGE', contexts, 0, -1, 'WITHSCORES')), {}
  for sort, until_ms in pairs(call.contexts or {}) do
    if tonumber(until_ms) > tonumber(known[sort] or 0) then known[sort] = until_ms end
  end
  local since = now_ms() - (tonumber(known.loading or 0) > now_ms() and RELOAD_MS or ABSENCE_MS)
  for sort, until_ms in pairs(known) do
    if sort ~= 'loading' and tonumber(until_ms) > since then
      awaited[#awaited + 1], awaited[#awaited + 2] = sort, until_ms
    end
  end
  return awaited
end
