-- Adds `call.amounts[i]`, by their fields, to the hash KEYS[i], all at once. KEYS[1] lapses at `call.expires_ms`.
-- It is not safe to repeat, so the caller works the amounts out again from what Redis has.
local call = cjson.decode(ARGV[1])
for i, amounts in ipairs(call.amounts) do
  for field, amount in pairs(amounts) do redis.call('HINCRBY', KEYS[i], field, amount) end
end
if call.expires_ms then redis.call('PEXPIREAT', KEYS[1], call.expires_ms, 'NX') end
