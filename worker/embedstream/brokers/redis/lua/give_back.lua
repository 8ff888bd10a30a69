-- Make the entries in ARGV free for any worker at once, as if they had not been delivered to us.
-- Returns how many of them had been trimmed.
local lost = 0
for n = 3, #ARGV do
  local row = pending(ARGV[n])
  if row and row[2] == me then
    local deliveries = math.max(0, row[4] - 1)
    local moved = redis.call(
      'XCLAIM', input, group, RETURNED, 0, row[1], 'TIME', 1, 'RETRYCOUNT', deliveries, 'JUSTID')
    lost = lost + 1 - #moved
  end
end
return lost
