"""What the command-line tools need from Redis Streams. `brokers/admin.py` states each method's promise."""

import contextlib
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any

from embedstream.brokers.admin import CheckResult, GroupStatus, Progress
from embedstream.brokers.input_history import InputHistory
from embedstream.brokers.redis import feed, preflight, scripts, streams
from embedstream.brokers.redis.backlog import RedisBacklog
from embedstream.brokers.redis.client import Argument, Client, Command, Refused
from embedstream.brokers.redis.entries import MAX_COMMAND_BYTES, entry_id_of, flatten, parse_entry_id
from embedstream.brokers.redis.groups import input_history
from embedstream.brokers.redis.history import Mark, ReadHistory
from embedstream.brokers.redis.keys import replayed_key, require_one_slot
from embedstream.brokers.redis.output import OutputStream
from embedstream.config.parts import ConnectionSettings, StreamSettings
from embedstream.errors import BrokerError, SettingsError
from embedstream.messages.dead_letters import replay_headers
from embedstream.messages.manifest import Manifest
from embedstream.messages.records import Record

_MAX_CALL_MESSAGES = 1000
_MAX_CALL_BYTES = 4 << 20
_FOLLOW_SECONDS = 1
_SCAN_PAGES, _SCAN_STREAMS = 10, 200


class RedisAdmin:
    def __init__(self, connection: ConnectionSettings, settings: StreamSettings) -> None:
        self._settings = settings
        self._client = Client(connection, settings.input)
        self._output = OutputStream(self._client, settings)
        self.backlog = RedisBacklog(self._client, settings.output)
        self._replayed_key = replayed_key(settings.dead_letter)
        self._last_sent: list[tuple[bytes, Command]] = []
        self._input_read_to = b""  # the input's last entry id when `read` last reached its end

    async def connect(self) -> None:
        await self._client.connect()

    async def close(self) -> None:
        await self._client.close()

    async def check(self) -> list[CheckResult]:
        self._client.route_by(self._settings.input)
        results = await preflight.inspect(self._client, self._settings)
        try:
            if all(each.ok for each in results):
                await self._output.refuse_second_input()
        except SettingsError as error:
            return [
                CheckResult("topics", False, str(error), SettingsError) if each.subject == "topics" else each
                for each in results
            ]
        return results

    async def status(self) -> GroupStatus:
        self._route_to_shared_slot()
        stream, group = self._settings.input, self._settings.group
        members = await streams.members(self._client, stream, group, self._settings.session_timeout)
        lag = await streams.group_lag(self._client, stream, group)
        produced = (await streams.stream_info(self._client, stream)).get(b"entries-added", 0)
        progress = Progress(stream, lag, max(0, produced - lag), produced)
        dead_letters = await self._client.call("XLEN", self._settings.dead_letter)
        # A worker that is just starting can create the group on our own input while we search for other
        # inputs. The search then finds our own input, and we ignore that result.
        others = await self._other_inputs()
        return GroupStatus([progress], members, dead_letters, [] if stream in others else others)

    async def backlog_start(self) -> list[str]:
        stream, group = self._settings.input, self._settings.group
        self._client.route_by(stream)
        if not (info := await streams.group_info(self._client, stream, group)):
            return []
        last = info[b"last-delivered-id"]
        for oldest, *_ in await self._client.call("XPENDING", stream, group, "-", "+", 1):
            earlier = await self._client.call("XREVRANGE", stream, b"(" + oldest, "-", "COUNT", 1)
            last = earlier[0][0] if earlier else streams.START
        return [f"{stream}/{last.decode()}"]

    async def backlog_spans(self) -> dict[str, range]:
        stream, group = self._settings.input, self._settings.group
        self._client.route_by(stream)
        stop = _ordinal(await streams.last_entry_id(self._client, stream)) + 1
        info = await streams.group_info(self._client, stream, group)
        start = _ordinal(info.get(b"last-delivered-id", streams.START)) + 1
        for oldest, *_ in await self._client.call("XPENDING", stream, group, "-", "+", 1) if info else ():
            start = min(start, _ordinal(oldest))
        return {stream: range(start, stop)} if start < stop else {}

    async def uncommitted(self, records: Sequence[Record]) -> list[Record]:
        stream, group = self._settings.input, self._settings.group
        self._client.route_by(stream)
        info = await streams.group_info(self._client, stream, group)
        delivered = parse_entry_id(info.get(b"last-delivered-id", streams.START))
        return [
            record
            for record in records
            if parse_entry_id(entry_id := entry_id_of(record)) > delivered
            or await self._client.call("XPENDING", stream, group, entry_id, entry_id, 1)
        ]

    async def sinks(self) -> dict[str, int]:
        self._client.route_by(self._settings.output)
        return await feed.sink_lags(self._client, self._settings.output)

    def _route_to_shared_slot(self) -> None:
        """Prepares for a call that uses several keys, which on a Cluster must share a slot.

        A tool that uses a single stream skips this check, and so works whatever the other keys are called.
        """
        if self._client.is_cluster:
            require_one_slot(self._settings, self._client.display_name)
        self._client.route_by(self._settings.input)

    async def _other_inputs(self) -> list[str]:
        """If our input has no group of the configured name, looks for another stream that has such a group.

        Redis cannot list the streams that have a given group. So we first try the input that the output's
        latest results came from, and then scan a few pages of keys.
        """
        client, group = self._client, self._settings.group
        if await streams.group_info(client, self._settings.input, group):
            return []
        with contextlib.suppress(Refused):
            if (known := await self._output.last_source_input()) and await streams.group_info(
                client, known, group
            ):
                return [known]
            cursor = b"0"
            for _ in range(_SCAN_PAGES):
                cursor, keys = await client.call("SCAN", cursor, "COUNT", 1000, "TYPE", "stream")
                for name in (key.decode(errors="replace") for key in keys[:_SCAN_STREAMS]):
                    with contextlib.suppress(Refused):
                        if await streams.group_info(client, name, group):
                            return [name]
                if cursor == b"0":
                    break
        return []

    async def send(self, messages: Sequence[tuple[str | None, bytes]]) -> list[tuple[int, str]]:
        refused = []
        commands: list[Command] = []
        for index, (message_id, value) in enumerate(messages):
            if len(value) > MAX_COMMAND_BYTES:
                refused.append((index, f"it takes {len(value)} bytes, and the limit is {MAX_COMMAND_BYTES}"))
            else:
                named = () if message_id is None else ("id", message_id)
                commands.append(("XADD", self._settings.input, "*", *named, "data", value))
        self._client.route_by(self._settings.input)
        for batch in _split_into_calls(commands):
            changes_seen = self._client.primary_changes
            entry_ids = await self._client.call_many(batch, repeatable=False)
            sent = list(zip(entry_ids, batch, strict=True))
            if self._client.primary_changes != changes_seen:
                await self._require_replicated([*self._last_sent, *sent])
            self._last_sent = sent[-1:]
        return refused

    async def _require_replicated(self, sent: list[tuple[bytes, Command]]) -> None:
        """Raises BrokerError if a failover during `send` may have lost messages.

        `sent` holds the entry id and the XADD command of each message in the latest batch, and of the last
        message before that batch. We check that the new primary has these entries. Replication keeps order,
        so a primary that has them also has everything that was sent earlier.
        """
        stream = self._settings.input
        with contextlib.suppress(Refused):
            found = await self._client.call_many([("XRANGE", stream, each, each) for each, _ in sent])
            if all(
                rows and rows[0][1][-1] == command[-1] for rows, (_, command) in zip(found, sent, strict=True)
            ):
                return
        raise BrokerError(
            f"{self._client.display_name} failed over, and the new primary may lack messages that "
            "the old one had accepted.\nSend them all again; with --skip-unchanged, a worker skips the "
            "messages that it has seen."
        )

    async def read(
        self, name: str, *, last: int | None = None, follow: bool = False, after: Iterable[str] = ()
    ) -> AsyncGenerator[list[Record], None]:
        self._client.route_by(name)
        history, changes_seen = ReadHistory(self._client, name), self._client.primary_changes
        end = await streams.last_entry_id(self._client, name)
        first = b"-" if last is None else await self._start_of_last(name, last, end)
        for source in after:
            seen = source.rpartition("/")[2].encode()
            first = b"(" + seen if parse_entry_id(seen) < parse_entry_id(end) else None
        while True:
            if first is not None:
                async for page in streams.pages(self._client, name, first, end):
                    history.extend(Mark.of(page[-1]))
                    yield page
            if not follow:
                if name == self._settings.input:
                    self._input_read_to = end
                return
            if changes_seen != self._client.primary_changes:
                # The new primary may lack the last entries that we read, so go back to an entry that it has.
                changes_seen, intact = self._client.primary_changes, await history.newest_intact()
                newest = await streams.last_entry_id(self._client, name)
                end = intact.entry_id if intact else min(end, newest, key=parse_entry_id)
            wait = ("XREAD", "COUNT", 1, "BLOCK", _FOLLOW_SECONDS * 1000, "STREAMS", name, end)
            first = None
            if (
                reply := await self._client.call(*wait, block_seconds=_FOLLOW_SECONDS)
            ) and changes_seen == self._client.primary_changes:
                first, end = reply[0][1][0][0], await streams.last_entry_id(self._client, name)

    async def _start_of_last(self, name: str, count: int, end: bytes) -> bytes | None:
        start, pages = None, streams.pages(self._client, name, last=end, backwards=True)
        while count > 0 and (page := await anext(pages, None)):
            start, count = entry_id_of(page[:count][-1]), count - len(page)
        return start

    async def max_result_bytes(self) -> int:
        return MAX_COMMAND_BYTES

    async def latest_output(self) -> bytes | None:
        self._route_to_shared_slot()
        return await self._output.latest()

    async def output_was_written(self) -> bool:
        self._route_to_shared_slot()
        return await self._output.was_written()

    async def has_document_state(self) -> bool:
        self._route_to_shared_slot()
        return await self._output.has_document_state()

    async def input_history(self) -> InputHistory:
        self._route_to_shared_slot()
        return await input_history(self._client, self._settings)

    async def stored_manifests(self, *, search: bool) -> list[Manifest]:
        self._route_to_shared_slot()
        return await self._output.stored_manifests()

    async def await_transactions(self, name: str) -> bool:
        return True

    async def retains(self, sources: Sequence[str]) -> list[bool]:
        self._route_to_shared_slot()
        info = await streams.stream_info(self._client, self._settings.input)
        parsed = (source.rpartition("/") for source in sources)
        return [stream == self._settings.input and _retains(info, entry_id) for stream, _, entry_id in parsed]

    async def replayed(self, dead_letters: Sequence[Record]) -> list[bool]:
        if not dead_letters:
            return []
        self._client.route_by(self._replayed_key)
        marks = await self._client.call("SMISMEMBER", self._replayed_key, *map(entry_id_of, dead_letters))
        return [bool(mark) for mark in marks]

    async def replay(self, dead_letters: Sequence[Record]) -> int:
        self._route_to_shared_slot()
        originals: list[Command] = []
        for dead_letter in dead_letters:
            fields = flatten(replay_headers(dead_letter, self._settings.group))
            originals.append((entry_id_of(dead_letter), len(fields), *fields))
        sent = 0
        for batch in _split_into_calls(originals):
            arguments: list[Argument] = [self._settings.group, "", self._input_read_to]
            arguments += (part for item in batch for part in item)
            keys = [self._settings.input, self._replayed_key]
            sent += await self._client.run(scripts.REPLAY, keys, arguments)
        return sent


def _retains(info: dict[bytes, Any], entry_id: str) -> bool:
    """Returns whether the stream still holds every entry that was added after `entry_id`."""
    if not info or not re.fullmatch(r"[0-9]+-[0-9]+", entry_id):
        return False
    at, newest = parse_entry_id(entry_id.encode()), parse_entry_id(info[b"last-generated-id"])
    if at >= newest:
        return at == newest
    # Redis does not record which ids it trimmed. If the entry itself has been trimmed, we cannot tell whether
    # later entries were trimmed with it, so we return False.
    untrimmed = info[b"length"] > 0 and parse_entry_id(info[b"recorded-first-entry-id"]) <= at
    return bool(untrimmed and parse_entry_id(info[b"max-deleted-entry-id"]) <= at)


def _split_into_calls(items: list[Command]) -> list[list[Command]]:
    """Splits the commands into batches that Redis can process well within one timeout."""
    calls: list[list[Command]] = []
    size = 0
    for item in items:
        if not calls or len(calls[-1]) == _MAX_CALL_MESSAGES or size >= _MAX_CALL_BYTES:
            calls.append([])
            size = 0
        calls[-1].append(item)
        size += sum(len(part) for part in item if isinstance(part, bytes))
    return calls


def _ordinal(entry_id: bytes) -> int:
    """Returns one number that orders entry ids."""
    milliseconds, sequence = parse_entry_id(entry_id)
    return (milliseconds << 64) + sequence
