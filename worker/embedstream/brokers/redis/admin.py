"""The tools' side of Redis Streams. `brokers/admin.py` states what each method promises."""

import contextlib
import re
from collections.abc import AsyncGenerator, Sequence

from embedstream.brokers.admin import Finding, GroupStatus, Progress
from embedstream.brokers.letters import replay_headers
from embedstream.brokers.redis import preflight, scripts, streams
from embedstream.brokers.redis.entries import MAX_COMMAND_BYTES, as_map, flatten, position
from embedstream.brokers.redis.link import Argument, Command, Link
from embedstream.messages.records import Record
from embedstream.settings import Settings

_CALL_MESSAGES = 1000
_CALL_BYTES = 4 << 20
_FOLLOW_SECONDS = 1


class RedisAdmin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._link = Link(settings)
        self._replayed_key = f"{settings.dead_letter}.replayed"

    async def connect(self) -> None:
        await self._link.connect()

    async def close(self) -> None:
        await self._link.close()

    async def check(self) -> list[Finding]:
        return await preflight.inspect(self._link, self._settings)

    async def status(self) -> GroupStatus:
        stream, group = self._settings.input, self._settings.group
        members = []
        if await streams.group_info(self._link, stream, group):
            consumers = map(as_map, await self._link.call("XINFO", "CONSUMERS", stream, group))
            members = [
                consumer[b"name"].decode(errors="replace")
                for consumer in consumers
                if consumer[b"name"] != scripts.RETURNED
                and consumer[b"idle"] <= self._settings.session_timeout * 1000
            ]
        lag = await streams.group_lag(self._link, stream, group)
        produced = (await streams.stream_info(self._link, stream)).get(b"entries-added", 0)
        progress = Progress(stream, lag, max(0, produced - lag), produced)
        return GroupStatus([progress], members, await self._link.call("XLEN", self._settings.dead_letter))

    async def send(self, messages: Sequence[tuple[str | None, bytes]]) -> list[tuple[int, str]]:
        refused = []
        commands: list[Command] = []
        for index, (message_id, value) in enumerate(messages):
            if len(value) > MAX_COMMAND_BYTES:
                refused.append((index, f"it takes {len(value)} bytes, and the limit is {MAX_COMMAND_BYTES}"))
            else:
                named = () if message_id is None else ("id", message_id)
                commands.append(("XADD", self._settings.input, "*", *named, "data", value))
        for some in _in_calls(commands):
            await self._link.call_many(some)
        return refused

    async def read(
        self, name: str, *, last: int | None = None, follow: bool = False
    ) -> AsyncGenerator[list[Record], None]:
        end = await streams.last_entry_id(self._link, name)
        first = b"-" if last is None else await self._start_of_last(name, last, end)
        while True:
            if first is not None:
                async with contextlib.aclosing(streams.pages(self._link, name, first, end)) as pages:
                    async for page in pages:
                        yield page
            if not follow:
                return
            wait = ("XREAD", "COUNT", 1, "BLOCK", _FOLLOW_SECONDS * 1000, "STREAMS", name, end)
            first = None
            if reply := await self._link.call(*wait, blocks=_FOLLOW_SECONDS):
                first, end = reply[0][1][0][0], await streams.last_entry_id(self._link, name)

    async def _start_of_last(self, name: str, count: int, end: bytes) -> bytes | None:
        start = None
        async with contextlib.aclosing(streams.pages(self._link, name, last=end, backwards=True)) as pages:
            while count > 0 and (page := await anext(pages, None)):
                start = page[:count][-1].receipt
                count -= len(page)
        return start

    async def retains(self, source: str) -> bool:
        stream, _, entry_id = source.rpartition("/")
        if not re.fullmatch(r"[0-9]+-[0-9]+", entry_id):
            return False
        if not (info := await streams.stream_info(self._link, stream)):
            return False
        at, newest = position(entry_id.encode()), position(info[b"last-generated-id"])
        if at >= newest:
            return at == newest
        # Trimming leaves no trace of what it took, so the entry itself must have been spared.
        spared = info[b"length"] > 0 and position(info[b"recorded-first-entry-id"]) <= at
        return bool(spared and position(info[b"max-deleted-entry-id"]) <= at)

    async def replayed(self, letters: Sequence[Record]) -> list[bool]:
        if not letters:
            return []
        marks = await self._link.call("SMISMEMBER", self._replayed_key, *(item.receipt for item in letters))
        return [bool(mark) for mark in marks]

    async def replay(self, letters: Sequence[Record]) -> int:
        originals: list[Command] = []
        for letter in letters:
            fields = flatten(replay_headers(letter, self._settings.group))
            originals.append((letter.receipt, len(fields), *fields))
        sent = 0
        for some in _in_calls(originals):
            arguments: list[Argument] = [self._settings.group, "", *(part for item in some for part in item)]
            keys = [self._settings.input, self._replayed_key]
            sent += await self._link.run(scripts.REPLAY, keys, arguments)
        return sent


def _in_calls(items: list[Command]) -> list[list[Command]]:
    """Groups that Redis can take well within one deadline."""
    calls: list[list[Command]] = []
    size = 0
    for item in items:
        if not calls or len(calls[-1]) == _CALL_MESSAGES or size >= _CALL_BYTES:
            calls.append([])
            size = 0
        calls[-1].append(item)
        size += sum(len(part) for part in item if isinstance(part, bytes))
    return calls
