-- Reset the idle time of the entries in ARGV, and return those that are no longer ours.
local has_group = our_group() ~= nil
local gone = {}
for n = 3, #ARGV do
  local id = ARGV[n]
  local row = has_group and pending(id)
  if not row or row[2] ~= me then
    gone[#gone + 1] = id
  elseif redis.call('XRANGE', input, id, id)[1] then
    -- XCLAIM would take a trimmed entry off the pending list, although we can still publish it.
    redis.call('XCLAIM', input, group, me, 0, id, 'JUSTID')
  end
end
return gone
