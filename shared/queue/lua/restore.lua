-- Writes back what Redis has lost of a job. ARGV[2] is its request, and the rest are all of its reader's chunks: the
-- reader is the authority on what the client received.
-- Returns {'restored'} or {'conflict'}.
if record and not log_is_whole(id, record) then
  discard(id, record)
  record = nil
end
if not record then
  create()
  carry_credit(id)
  record = read_record(id)
end
if record.seq >= call.seq then return {'restored'} end
if record.ended or (record.seq > 0 and checksum_of(ARGV[2 + record.seq]) ~= record.checksum) then
  return {'conflict'}
end

local has_credit = redis.call('HEXISTS', key, 'credit') == 1
local function account_for(chunk)
  local amounts = {completion_tokens = 0}
  for _, choice in ipairs(chunk.choices or {}) do
    amounts.completion_tokens = amounts.completion_tokens + #(choice.ids or {}) + (choice.extra_tokens or 0)
    for name, amount in pairs(choice.units or {}) do amounts[name] = (amounts[name] or 0) + amount end
  end
  if has_credit then spend_credit(id, amounts) end
  if not call.counted then -- Its usage was lost with it.
    local prompt_tokens = chunk.accepted and chunk.accepted.prompt_tokens or 0
    local tokens = count_usage(id, call.key, call.end_user, call.is_background, prompt_tokens, amounts)
    if call.metered then meter(id, call.key, tokens) end
  end
end

for seq = record.seq + 1, call.seq do
  append(id, seq, ARGV[2 + seq])
  -- Decoding is slow, so it is skipped when there is nothing to count.
  if has_credit or not call.counted then account_for(cjson.decode(ARGV[2 + seq])) end
end
write_counts()
redis.call('HSET', key, 'seq', call.seq, 'checksum', call.checksum)
if call.fingerprint then redis.call('HSET', key, 'fingerprint', call.fingerprint) end
enqueue(id, record.entry, FRONT)
return {'restored'}
