-- Returns those of `call.jobs` that have a record.
local found = {}
for _, id in ipairs(call.jobs) do
  if redis.call('EXISTS', record_key(id)) == 1 then found[#found + 1] = id end
end
return found
