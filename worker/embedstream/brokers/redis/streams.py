"""Questions about streams and groups, in read-only commands."""

from collections.abc import AsyncGenerator
from typing import Any

from embedstream.brokers.redis.entries import as_map, to_record
from embedstream.brokers.redis.link import Link, Refused
from embedstream.messages.records import Record

START = b"0-0"
_PAGE_ENTRIES = 1000
_PAGE_BYTES = 4 << 20


async def _info(link: Link, *command: str) -> list[Any]:
    try:
        reply: list[Any] = await link.call("XINFO", *command)
    except Refused as error:
        if "no such key" not in str(error):
            raise
        return []
    return reply


async def stream_info(link: Link, stream: str) -> dict[bytes, Any]:
    """Empty if there is no such stream."""
    return as_map(await _info(link, "STREAM", stream))


async def last_entry_id(link: Link, stream: str) -> bytes:
    return bytes((await stream_info(link, stream)).get(b"last-generated-id", START))


async def group_info(link: Link, stream: str, group: str) -> dict[bytes, Any]:
    """Empty if there is no such group."""
    groups = map(as_map, await _info(link, "GROUPS", stream))
    return next((found for found in groups if found[b"name"] == group.encode()), {})


async def group_lag(link: Link, stream: str, group: str) -> int:
    """Entries unread or pending. An upper bound after XDEL or SETID, until the group has caught up."""
    state = await group_info(link, stream, group)
    unread = length = int(await link.call("XLEN", stream))
    if not state:
        return length
    if state[b"lag"] is not None:
        unread = state[b"lag"]
    elif state[b"entries-read"] is not None:
        unread = (await stream_info(link, stream)).get(b"entries-added", 0) - state[b"entries-read"]
    return max(0, min(unread, length)) + int(state[b"pending"])


async def pages(
    link: Link, stream: str, first: bytes = b"-", last: bytes = b"+", *, backwards: bool = False
) -> AsyncGenerator[list[Record], None]:
    """A page grows only while its entries are small."""
    count = 1
    while True:
        command = ("XREVRANGE", stream, last, first) if backwards else ("XRANGE", stream, first, last)
        page = to_records(stream, await link.call(*command, "COUNT", count))
        if page:
            yield page
        if len(page) < count or page[-1].receipt == (first if backwards else last):
            return
        beyond = b"(" + page[-1].receipt
        first, last = (first, beyond) if backwards else (beyond, last)
        fitting = _PAGE_BYTES * count // (1 + sum(record.size for record in page))
        count = max(1, min(4 * count, fitting, _PAGE_ENTRIES))


def to_records(stream: str, entries: list[Any]) -> list[Record]:
    return [to_record(stream, entry_id, flat, sum(map(len, flat))) for entry_id, flat in entries]
