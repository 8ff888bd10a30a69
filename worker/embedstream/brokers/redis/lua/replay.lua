-- Add originals to the input and note their letters in the set KEYS[2]; returns how many were new.
-- ARGV goes on with, for each letter: its entry id, how many values, the values.
local replayed = KEYS[2]
if not redis.acl_check_cmd('SADD', replayed, '') then
  return redis.error_reply('NOPERM this user may not run SADD on ' .. replayed)
end
local sent, at = 0, 3
while at <= #ARGV do
  local letter, last = ARGV[at], at + 1 + tonumber(ARGV[at + 1])
  if redis.call('SISMEMBER', replayed, letter) == 0 then
    redis.call('XADD', input, '*', unpack(ARGV, at + 2, last))
    redis.call('SADD', replayed, letter)
    sent = sent + 1
  end
  at = last + 1
end
return sent
