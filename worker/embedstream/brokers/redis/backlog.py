"""The Redis implementation of `Backlog`. On the output, it needs no permission that a sink lacks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from embedstream.brokers.admin import SINK_SILENT_SECONDS, Waiting
from embedstream.brokers.redis import feed, streams
from embedstream.brokers.redis.client import Client
from embedstream.brokers.redis.entries import format_entry_id, parse_entry_id, to_record
from embedstream.messages.dead_letters import input_timestamp
from embedstream.messages.origin import origin_timestamp
from embedstream.messages.records import Record

_MAX_SEQUENCE = 2**64 - 1


class RedisBacklog:
    def __init__(self, client: Client, output: str) -> None:
        self._client, self._output = client, output
        self._lock = asyncio.Lock()

    async def close(self) -> None:
        await self._client.close()

    async def in_input(self, name: str, group: str) -> list[Waiting]:
        return await self._first_waiting(name, group, input_timestamp)

    async def in_output(self, group: str) -> list[Waiting]:
        return await self._first_waiting(self._output, group, origin_timestamp)

    async def sinks(self) -> dict[str, bool]:
        async with self._routed_by(self._output):
            return {
                group: bool(await streams.members(self._client, self._output, group, SINK_SILENT_SECONDS))
                for group in await feed.sink_groups(self._client, self._output)
            }

    async def _first_waiting(
        self, stream: str, group: str, timestamp_of: Callable[[Record], int]
    ) -> list[Waiting]:
        async with self._routed_by(stream):
            state = await streams.group_info(self._client, stream, group)
            after = state.get(b"last-delivered-id", streams.START)
            if state.get(b"pending") and (oldest := (await self._client.call("XPENDING", stream, group))[1]):
                ms, sequence = parse_entry_id(oldest)
                after = format_entry_id((ms, sequence - 1) if sequence else (ms - 1, _MAX_SEQUENCE))
            reply = await self._client.call("XREAD", "COUNT", 1, "STREAMS", stream, after)
        records = [to_record(stream, *row) for row in (reply[0][1] if reply else ())]
        return [Waiting(each.source, timestamp_of(each)) for each in records]

    @contextlib.asynccontextmanager
    async def _routed_by(self, stream: str) -> AsyncIterator[None]:
        async with self._lock:  # The client's route may change only while no call is running.
            self._client.route_by(stream)
            yield
