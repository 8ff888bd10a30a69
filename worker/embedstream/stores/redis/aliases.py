"""Aliases in Redis. An alias is a string key that holds PREFIX and then the name of a vector set.

The key has the alias's own name, so no vector set can take that name. The prefix keeps us from mistaking
another program's string for an alias, and from overwriting that string.
"""

import redis

from embedstream.stores.aliases import name_taken_error

PREFIX = "embedstream-alias:"
_RESERVED_SUFFIXES = (".bookmark", ".versions")  # a collection's other keys

_READ = f"""
local function read_target()
  local value = redis.call('TYPE', KEYS[1]).ok == 'string' and redis.call('GET', KEYS[1])
  return value and string.sub(value, 1, {len(PREFIX)}) == '{PREFIX}' and string.sub(value, {len(PREFIX) + 1})
end
"""
# KEYS has the alias, and the key at which a collection of that name would have its checkpoint. A collection
# without rows has no vector set, so only that second key shows that the collection exists. ARGV has the new
# target, and the expected target or "".
_POINT = f"""#!lua
{_READ}
local target = read_target()
if not target and redis.call('EXISTS', KEYS[1], KEYS[2]) > 0 then return -1 end
if target ~= ARGV[1] and (target or '') ~= ARGV[2] then return 0 end
redis.call('SET', KEYS[1], '{PREFIX}' .. ARGV[1])
return 1
"""


def read(client: redis.Redis, alias: str) -> str | None:
    target = client.execute_command("EVAL_RO", f"{_READ} return read_target()", 1, alias)
    return target.decode(errors="replace") if target else None


def point(client: redis.Redis, alias: str, target: str, expected: str | None) -> bool:
    if alias.endswith(_RESERVED_SUFFIXES):
        raise name_taken_error(alias)
    outcome = client.execute_command("EVAL", _POINT, 2, alias, f"{alias}.bookmark", target, expected or "")
    if outcome < 0:
        raise name_taken_error(alias)
    return bool(outcome)
