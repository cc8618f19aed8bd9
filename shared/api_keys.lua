-- Writes one API key's entries in KEYS[1]. `call.digests` names them, and for each ARGV has two texts: what the entry
-- must hold now ('*' for anything), and what it is to hold. '' stands for no entry.
-- Returns 'changed' if an entry holds something else, 'taken' if another key is called `call.name`, or 'written'.
local call = cjson.decode(ARGV[1])
for i, digest in ipairs(call.digests) do
  if ARGV[2 * i] ~= '*' and ARGV[2 * i] ~= (redis.call('HGET', KEYS[1], digest) or '') then return 'changed' end
end

if call.name then
  local is_in_use = {}
  for _, text in ipairs(redis.call('HVALS', KEYS[1])) do
    if string.find(text, call.name, 1, true) then
      local is_json, key = pcall(cjson.decode, text)
      if is_json and type(key) == 'table' and key.name == call.name and key.id and key.id ~= call.id then
        is_in_use[key.id] = is_in_use[key.id] ~= false and not key.is_revoked
      end
    end
  end
  for _, is_taken in pairs(is_in_use) do
    if is_taken then return 'taken' end
  end
end

for i, digest in ipairs(call.digests) do
  local text = ARGV[2 * i + 1]
  if text == '' then redis.call('HDEL', KEYS[1], digest) else redis.call('HSET', KEYS[1], digest, text) end
end
return 'written'
