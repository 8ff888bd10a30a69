"""Searches a Redis vector set, with commands that each block the server only briefly.

Redis runs a search (VSIM) in a background thread. But a removal from the set (VREM) waits for that thread,
and every other client waits for the VREM. So a long VSIM can stall the whole server. We therefore limit how
many nodes of the HNSW index a VSIM may visit. When we need an exact search, we read the set a slice at a time
and compute the similarities in this process.
"""

import heapq
from collections.abc import Sequence

import numpy as np
import orjson
import redis

from embedstream.engine.jobs import Vectors
from embedstream.messages.parse import parse_exactly
from embedstream.stores.base import Hit, ResultTooLarge
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.payloads import hit_of

MAX_FILTER_EFFORT = 1000  # how many nodes of the HNSW graph a filtered search may expand
SLICE_ROWS, SLICE_BYTES = 512, 1 << 20

# Each row has a JSON payload, which begins with a list of terms: hashes of the row's metadata values, which
# filters look for (stores/conditions.py). So the first "]" in a payload ends that list.
_MATCHES = """
local function matches(payload, filters)
  local terms = string.sub(payload, 1, string.find(payload, ']', 1, true) or 0)
  for _, alternatives in ipairs(filters) do
    local any = false
    for _, term in ipairs(alternatives) do any = any or string.find(terms, term, 1, true) end
    if not any then return false end
  end
  return true
end
"""
# Scans one slice of the set for the rows that match the filters.
# ARGV has the start of the range, the maximum rows, the maximum bytes, and the filters' terms. The script
# returns the start of the next slice, or "" at the end, followed by each matching row's name and vector.
_SCAN = (
    _MATCHES
    + """
local names = redis.pcall('VRANGE', KEYS[1], ARGV[1], '+', ARGV[2])
if names.err then return false end
local filters, capacity, found = cjson.decode(ARGV[4]), tonumber(ARGV[3]), {''}
for i, name in ipairs(names) do
  local payload = #filters > 0 and redis.call('VGETATTR', KEYS[1], name) or ''
  capacity = capacity - #payload
  if matches(payload, filters) then
    local vector = redis.call('VEMB', KEYS[1], name, 'RAW')[2]
    capacity = capacity - #vector
    found[#found + 1], found[#found + 2] = name, vector
  end
  if capacity <= 0 or i == tonumber(ARGV[2]) then
    found[1] = '(' .. name
    break
  end
end
return found
"""
)
# Fetches the payloads of some rows, without their lists of terms. The rows' names start at ARGV[4]. Two
# limits on the total bytes can stop the script early. ARGV[1] is what remains of the search's size limit, and
# is never exceeded. ARGV[2] keeps each call short: the script stops once it has reached that size, and the
# caller asks again for the remaining rows. For a row that has been deleted, the payload is an empty string.
# A search gives its filters' terms in ARGV[3]. A row that does not match then counts as deleted, and each
# payload is followed by the row's vector.
_FETCH = (
    _MATCHES
    + """
local found, size, filters = {}, 0, ARGV[3] ~= '' and cjson.decode(ARGV[3])
for i = 4, #ARGV do
  local payload = redis.call('VGETATTR', KEYS[1], ARGV[i])
  payload = payload and (not filters or matches(payload, filters)) and payload
  payload = payload and '{' .. string.sub(payload, (string.find(payload, ']', 1, true) or 0) + 2) or ''
  size = size + #payload
  if size > tonumber(ARGV[1]) then break end
  found[#found + 1] = payload
  if filters then
    found[#found + 1] = payload ~= '' and redis.call('VEMB', KEYS[1], ARGV[i], 'RAW')[2] or ''
  end
  if size >= tonumber(ARGV[2]) then break end
end
return found
"""
)
_NO_LIMIT = 1 << 50

Scored = list[tuple[float, bytes]]  # each element's cosine similarity and name, nearest first


def find_nearest(
    client: redis.Redis, key: str, vector: Vectors, top: int, where: Sequence[MetadataFilter]
) -> Scored:
    query = ["VSIM", key, "FP32", vector.astype("<f4").tobytes(), "WITHSCORES", "COUNT", top]
    if where:
        tests = (" or ".join(f'("{term}" in .terms)' for term in each.terms) for each in where)
        query += ["FILTER", " and ".join(f"({test})" for test in tests)]
        query += ["FILTER-EF", min(100 * top, max(MAX_FILTER_EFFORT, 2 * top))]
    # A filtered index search stops after FILTER-EF nodes, so with a selective filter it can miss matches. If
    # it finds fewer than `top` rows, we run an exact search. We use `_scan` if the server supports it, and
    # otherwise VSIM's TRUTH option, which compares the query with every vector in a single command.
    # VSIM's reply has two items for each row, a name and a score, so `top` rows make `2 * top` items.
    if len(found := client.execute_command(*query, "EF", max(100, 2 * top))) < 2 * top:
        if (scanned := _scan(client, key, vector, top, where)) is not None:
            return scanned
        found = client.execute_command(*query, "TRUTH")
    # Redis scales the cosine to a score from 0 (opposite) to 1 (same direction).
    return [(2 * float(score) - 1, name) for name, score in zip(found[::2], found[1::2], strict=True)]


def load_hits(
    client: redis.Redis,
    key: str,
    scored: Scored,
    vector: Vectors,
    where: Sequence[MetadataFilter],
    max_bytes: int | None,
) -> list[Hit]:
    """Fetches and parses the rows that `find_nearest` found.

    A sink may have changed a row in between. So a row that was deleted or no longer matches the filters is
    left out, and each score is computed again from the vector that belongs to the fetched text.
    """
    limit = _NO_LIMIT if max_bytes is None else max_bytes
    filters, direction = orjson.dumps([each.terms for each in where]), vector / np.linalg.norm(vector)
    found: list[bytes] = []
    while names := [name for _, name in scored[len(found) // 2 :]]:
        capacity = limit - sum(map(len, found[::2]))
        if not (
            fetched := client.execute_command(
                "EVAL_RO", _FETCH, 1, key, capacity, SLICE_BYTES, filters, *names
            )
        ):
            raise ResultTooLarge(limit)
        found += fetched
    payloads = [payload for payload in found[::2] if payload]
    stored = np.frombuffer(b"".join(found[1::2]), "<f4").reshape(len(payloads), len(vector))
    hits = map(hit_of, map(parse_exactly, payloads), np.clip(stored @ direction, -1, 1).tolist())
    return sorted(hits, key=lambda hit: -hit.score)


def fetch_payloads(client: redis.Redis, key: str, names: Sequence[bytes]) -> list[bytes]:
    """Returns the payloads of as many of the first rows as one short call can fetch (see `_FETCH`)."""
    return list(client.execute_command("EVAL_RO", _FETCH, 1, key, _NO_LIMIT, SLICE_BYTES, "", *names))


def _scan(
    client: redis.Redis, key: str, vector: Vectors, top: int, where: Sequence[MetadataFilter]
) -> Scored | None:
    """Runs an exact search, or returns None if the server refuses VRANGE, as it does before Redis 8.4."""
    filters, direction = orjson.dumps([each.terms for each in where]), vector / np.linalg.norm(vector)
    best: Scored = []
    start = b"-"
    while start:
        reply = client.execute_command("EVAL_RO", _SCAN, 1, key, start, SLICE_ROWS, SLICE_BYTES, filters)
        if reply is None:
            return None
        start, names = reply[0], reply[1::2]
        # Redis stores each vector normalized, so a dot product gives the cosine.
        stored = np.frombuffer(b"".join(reply[2::2]), "<f4").reshape(len(names), len(vector))
        best = heapq.nlargest(top, [*best, *zip((stored @ direction).tolist(), names, strict=True)])
    return best
