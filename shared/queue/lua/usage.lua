-- A model's usage at one instant. Days before the last two no longer change, so a report can read them at leisure.
-- Returns {the totals, the days that are kept, {the same fields' counts on each of the last two days}}.
local totals, days, recent = redis.call('HGETALL', usage), redis.call('ZRANGE', usage_days, 0, -1), {}
for place = math.max(#days - 1, 1), #days do
  local amounts = {}
  for i = 1, #totals, 2 do amounts[#amounts + 1] = redis.call('HGET', usage .. ':' .. days[place], totals[i]) or 0 end
  recent[#recent + 1] = amounts
end
return {totals, days, recent}
