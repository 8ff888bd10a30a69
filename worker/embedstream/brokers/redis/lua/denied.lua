-- Which of the commands in ARGV, each a JSON array, this user may not run; counted from 0.
local denied = {}
for n = 3, #ARGV do
  if not redis.acl_check_cmd(unpack(cjson.decode(ARGV[n]))) then denied[#denied + 1] = n - 3 end
end
return denied
