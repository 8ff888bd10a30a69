-- Stands before every script. Lua has no rollback, so a script checks what it can before its first write.
local input, group, me = KEYS[1], ARGV[1], ARGV[2]

-- The consumer that holds entries which were given back. No worker has this name.
local RETURNED = 'returned'

local function as_map(flat)
  local map = {}
  for n = 1, #flat, 2 do map[flat[n]] = flat[n + 1] end
  return map
end

local function all_groups()
  local groups = {}
  if redis.call('TYPE', input).ok ~= 'none' then
    for n, flat in ipairs(redis.call('XINFO', 'GROUPS', input)) do groups[n] = as_map(flat) end
  end
  return groups
end

local function our_group()
  for _, found in ipairs(all_groups()) do
    if found.name == group then return found end
  end
end

-- The parts of an entry id can pass 2^53, so they are compared as text.
local function older(a, b)
  local function padded(id)
    local ms, sequence = string.match(id, '(%d+)-(%d+)')
    return string.rep('0', 20 - #ms) .. ms .. string.rep('0', 20 - #sequence) .. sequence
  end
  return padded(a) < padded(b)
end

-- {id, owner, idle ms, deliveries}, or nil.
local function pending(id)
  return redis.call('XPENDING', input, group, id, id, 1)[1]
end
