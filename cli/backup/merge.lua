-- Adds a piece of a backup to KEYS[1]. The rest of ARGV are its items, as archive.py describes them. What the key has
-- already stays, unless `call.replaces` it, or `call.are_counts` and the piece's count is the larger.
-- Returns, for a hash, how many fields were new.
local key, call, num_new = KEYS[1], cjson.decode(ARGV[1]), 0
if call.replaces then redis.call('DEL', key) end
local existed = redis.call('EXISTS', key) == 1

local function wins(given, held)
  return not held or call.are_counts and tonumber(given) and tonumber(held) and tonumber(given) > tonumber(held)
end

-- A stream takes entries only at its end, so it is written again with the old ones in their places.
local function merge_stream()
  local entries, ids, place = {}, {}, 2
  while ARGV[place] do
    local last = place + 1 + ARGV[place + 1]
    entries[ARGV[place]] = {unpack(ARGV, place + 2, last)}
    place = last + 1
  end
  for _, entry in ipairs(redis.call('XRANGE', key, '-', '+')) do entries[entry[1]] = entry[2] end
  for id in pairs(entries) do
    local ms, number = string.match(id, '^(%d+)-(%d+)$')
    ids[#ids + 1] = {tonumber(ms), tonumber(number), id}
  end
  table.sort(ids, function(a, b) return a[1] < b[1] or a[1] == b[1] and a[2] < b[2] end)
  redis.call('DEL', key)
  for _, id in ipairs(ids) do redis.call('XADD', key, id[3], unpack(entries[id[3]])) end
end

if call.type == 'string' then
  if wins(ARGV[2], redis.call('GET', key)) then redis.call('SET', key, ARGV[2], 'KEEPTTL') end
elseif call.type == 'hash' then
  for i = 2, #ARGV, 2 do
    if wins(ARGV[i + 1], redis.call('HGET', key, ARGV[i])) then
      num_new = num_new + redis.call('HSET', key, ARGV[i], ARGV[i + 1])
    end
  end
elseif call.type == 'zset' then
  for i = 2, #ARGV, 2 do redis.call('ZADD', key, 'NX', ARGV[i + 1], ARGV[i]) end
elseif call.type == 'set' then
  for i = 2, #ARGV do redis.call('SADD', key, ARGV[i]) end
elseif call.type == 'list' then
  for i = 2, #ARGV do redis.call('RPUSH', key, ARGV[i]) end
else
  merge_stream()
end

if call.expires_ms then redis.call('PEXPIREAT', key, call.expires_ms, existed and 'GT' or 'NX') end
return num_new
