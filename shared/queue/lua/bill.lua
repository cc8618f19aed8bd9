-- Turns the tokens that API keys owe into bills named `call.bill`: those of `call.key`, or else of every key. A key's
-- limits are in another Cluster slot, so the caller charges each bill there, and only then deletes it here.
-- Returns the bills that have yet to be deleted, older ones too: {{key, bill, tokens}, ...}.
local bills = {}
for field, tokens in pairs(as_table(redis.call('HGETALL', owed))) do
  local api_key, bill = string.match(field, '^([^:]*):?(.*)$')
  if api_key == (call.key or api_key) then
    if bill == '' then
      bill = call.bill
      redis.call('HSET', owed, api_key .. ':' .. bill, tokens)
      redis.call('HDEL', owed, field)
    end
    bills[#bills + 1] = {api_key, bill, tokens}
  end
end
return bills
