"""A vector cache in Redis, which the workers of a group share.

Each entry is a string with an expiry. A sorted set lists the entries by the time at which they were written,
so that we can remove the oldest. We cannot leave that to Redis, because the server may also be the broker,
which must not evict keys. For the same reason, the cache takes at most half of the memory that the server's
other data leaves free, and shrinks as that data grows.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from redis import exceptions

from embedstream.config.urls import split_url
from embedstream.engine.cache.entries import Entries
from embedstream.engine.cache.external import EXPIRY_SECONDS
from embedstream.redis_client import client_for
from embedstream.redis_errors import classify

# The hash tag keeps all keys in one slot, for a proxy that refuses a command across slots.
PREFIX = b"embedstream:{vector-cache}:"
INDEX = PREFIX + b"index"
_TIMEOUT = 2.0
_ENTRIES_PER_REQUEST = 500  # so that no request blocks the server for long
# An entry takes up to a quarter more than its length, since the allocator rounds sizes up. Its key, its
# expiry and its place in the index take this many bytes more.
_ENTRY_OVERHEAD = 400


class RedisStorage:
    def __init__(self, url: str, max_bytes: int) -> None:
        self.name = split_url(url).address
        self._client: Any = client_for(url, "--vector-cache", _TIMEOUT, _TIMEOUT)
        self._max_bytes = max_bytes
        self._entry_bytes = 0  # the length of the entries that we have seen

    def get(self, keys: Sequence[bytes]) -> Entries:
        with _plain_errors():
            found = self._client.mget([_name(key) for key in keys])
        entries = {key: entry for key, entry in zip(keys, found, strict=True) if entry is not None}
        self._entry_bytes = self._entry_bytes or len(next(iter(entries.values()), b""))
        return entries

    def put(self, entries: Entries) -> None:
        self._entry_bytes = max(map(len, entries.values()), default=self._entry_bytes)
        if not self._entry_bytes:
            return
        with _plain_errors():
            capacity = self._make_room(len(entries))
            new = [(_name(key), entry) for key, entry in entries.items()][:capacity]
            for start in range(0, len(new), _ENTRIES_PER_REQUEST):
                some = dict(new[start : start + _ENTRIES_PER_REQUEST])
                # The index comes first, so that a failure cannot leave entries that it does not list.
                request = self._client.pipeline(transaction=False)
                _send(request.zadd(INDEX, dict.fromkeys(some, time.time())).expire(INDEX, EXPIRY_SECONDS))
                for name, entry in some.items():
                    request.execute_command("SET", name, entry, "EX", EXPIRY_SECONDS)
                _send(request)

    def check(self) -> None:
        with _plain_errors():
            self._client.info("memory")
            self._client.zcard(INDEX)

    def close(self) -> None:
        self._client.close()

    def _make_room(self, new: int) -> int:
        """Removes old entries until `new` more fit. Returns how many entries the cache may hold."""
        request = self._client.pipeline(transaction=False)
        request.zremrangebyscore(INDEX, "-inf", time.time() - EXPIRY_SECONDS).zcard(INDEX).info("memory")
        _, count, memory = _send(request)
        size, limit = self._entry_bytes * 5 // 4 + _ENTRY_OVERHEAD, self._max_bytes
        if total := memory.get("maxmemory") or memory.get("total_system_memory"):
            other_data = memory["used_memory"] - count * self._entry_bytes
            limit = min(limit, (total - other_data) // 2)
        capacity = max(0, int(limit // size))
        for excess in range(min(count, count + new - capacity), 0, -_ENTRIES_PER_REQUEST):
            if oldest := self._client.zrange(INDEX, 0, min(excess, _ENTRIES_PER_REQUEST) - 1):
                # Whatever the index lists, we delete only keys of the cache.
                if ours := [name for name in oldest if name.startswith(PREFIX)]:
                    self._client.delete(*ours)
                self._client.zrem(INDEX, *oldest)
        return capacity


def _name(key: bytes) -> bytes:
    return PREFIX + key.hex().encode()


def _send(pipeline: Any) -> Any:
    """Executes the pipeline. We raise its error ourselves, since redis-py would quote the failed command."""
    replies = pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Leaves a command's arguments out of its error, since they may be a password or a vector."""
    try:
        yield
    except exceptions.RedisError as error:
        raise OSError(classify(error).text) from None
