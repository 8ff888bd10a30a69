-- Show that we are alive (or leave), forget dead consumers, and trim what every group has acknowledged.
local dead_idle_ms, leaving, trim = tonumber(ARGV[3]), ARGV[4] == '1', ARGV[5] == '1'
if not our_group() then return end

if not leaving then
  -- Reads nothing, but counts as a sign of life, which an empty read of '>' does not on Redis 7.0.
  redis.call('XREADGROUP', 'GROUP', group, me, 'STREAMS', input, '18446744073709551615-0')
end
for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', input, group)) do
  local consumer = as_map(flat)
  local over = consumer.idle > dead_idle_ms or consumer.name == RETURNED or (leaving and consumer.name == me)
  -- DELCONSUMER would discard pending entries.
  if over and consumer.pending == 0 then redis.call('XGROUP', 'DELCONSUMER', input, group, consumer.name) end
end

local function first_needed(by)
  if by.pending > 0 then return redis.call('XPENDING', input, by.name, '-', '+', 1)[1][1] end
  local ms, sequence = string.match(by['last-delivered-id'], '(%d+)-(%d+)')
  return ms .. '-' .. (#sequence < 15 and string.format('%.0f', sequence + 1) or sequence)
end

if trim then
  local keep_from
  for _, found in ipairs(all_groups()) do
    local id = first_needed(found)
    -- A group that was moved back has unread entries before its pending ones.
    if older(found['last-delivered-id'], id) and found.pending > 0 then id = found['last-delivered-id'] end
    if not keep_from or older(id, keep_from) then keep_from = id end
  end
  redis.call('XTRIM', input, 'MINID', keep_from)
end
