"""Reads a Redis output stream for a sink, and notices when the stream has lost entries.

The sink keeps its position in its store, not in a consumer group, so reading is a plain XREAD after the last
entry id. XREAD succeeds whatever has happened to the stream, so after each read continuity.py checks that the
entries really follow those that we had read. The feed may deliver an entry twice, but never silently skips an
entry.

The sink also has a consumer group, but never reads through it. The group only exposes the sink's position to
`embedstream status` and to sinks that trim the output. A consumer in that group is the sink's heartbeat: we
keep creating the consumer anew, so its idle time says how long the sink has been silent.

Redis replicates the group together with the stream, so after a failover the group points to an entry that the
new primary has. To keep that true, the feed checks that an entry is still in the stream before it moves the
group to that entry.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from embedstream.brokers.feed import SINK_GROUP_PREFIX, FeedPage, Position, incomplete_clause, results_were
from embedstream.brokers.redis import streams, trimming
from embedstream.brokers.redis.backoff import Backoff
from embedstream.brokers.redis.client import Client, Refused, Unavailable
from embedstream.brokers.redis.continuity import UNMARKED, Continuity, mark_of, removed_count
from embedstream.brokers.redis.entries import parse_entry_id, to_record
from embedstream.brokers.redis.keys import manifest_key
from embedstream.brokers.redis.output import read_manifest
from embedstream.config.parts import ConnectionSettings
from embedstream.messages.manifest import Manifest
from embedstream.messages.records import Record

log = logging.getLogger(__name__)

T = TypeVar("T")
_WAIT_SECONDS = 1


class RedisFeed:
    def __init__(self, connection: ConnectionSettings, output: str, group: str) -> None:
        self._client, self._backoff = Client(connection, output), Backoff()
        self._output, self._group = output, group
        self._may_report, self._manifest_access_checked = True, False
        # We renew the two consumers in turn, so that the group is never without one.
        self._consumers = ["heartbeat-1", "heartbeat-2"]
        self._continuity = Continuity(self._client, output, group)
        self._trimmer = trimming.OutputTrimmer(self._client, output, group)
        # This is set when the primary changes, and cleared once we have checked our position on the new one.
        self._primary_changed = False
        # This is the entry id at which --drain stops, as returned by the first call of `end()`. The caller
        # holds the same list object, so we can lower the id in place if the stream loses its newest entries,
        # as it can in a failover.
        self._drain_end: list[int] | None = None
        self.seek(Position())

    @property
    def ready(self) -> bool:
        return self._backoff.ok

    async def connect(self) -> None:
        await self._client.connect()
        self._client.on_primary_change = self._on_primary_change

    async def close(self) -> None:
        await self._client.close()

    def seek(self, position: Position) -> None:
        self._position, self._page_limit = position, 1
        self._should_wait = False  # The first read must verify the position, so it does not block.
        self._continuity.restart(position)

    async def read(self, count: int, size: int) -> FeedPage:
        count = min(count, self._page_limit)
        page = await self._retry("read", lambda: self._read_page(count))
        # XREAD can limit the number of entries in a reply, but not their size. So the first read asks for
        # one entry. Each later read asks for no more entries than would fit in `size` bytes, judging by the
        # average size of the entries that we read last.
        if records := page.records:
            count_that_fits = size * len(records) // (1 + sum(record.size for record in records))
            self._page_limit = max(1, min(8 * count, count_that_fits))
        self._position, self._should_wait = page.position, True
        return page

    async def end(self) -> Position:
        last = (await self._info("end")).get(b"last-generated-id", streams.START)
        end = [*parse_entry_id(last)]
        self._drain_end = self._drain_end or end
        return Position(UNMARKED, {"0": end})

    def is_before(self, source: str, position: Position) -> bool:
        return parse_entry_id(source.rpartition("/")[2].encode()) <= mark_of(position)[:2]

    async def manifest(self) -> Manifest | None:
        return await self._retry("manifest", self._read_manifest)

    async def missing_start(self) -> str | None:
        if removed := removed_count(await self._info("missing_start")):
            return f"{results_were(removed)} trimmed or deleted from {self._output}"
        return incomplete_clause(self._output, await self.manifest())

    async def holes_end(self) -> Position:
        newest_deleted = (await self._info("holes_end")).get(b"max-deleted-entry-id", streams.START)
        return Position(UNMARKED, {"0": [*parse_entry_id(newest_deleted)]})

    @property
    def may_report(self) -> bool:
        return self._may_report

    async def report_position(self, position: Position, *, stopping: bool = False) -> int:
        mark, info = mark_of(position), await self._info("report_position")
        arguments = (self._output, self._group, mark.entry_id, "ENTRIESREAD", mark.added)
        try:
            if self._may_report and info and await self._continuity.holds(position):
                try:
                    await self._client.call("XGROUP", "SETID", *arguments)
                except Unavailable as error:
                    # We create the group only after a NOGROUP error. After any other error, the primary may
                    # have changed since we checked the position.
                    if error.code != "NOGROUP":
                        raise
                    await self._client.call("XGROUP", "CREATE", *arguments)
        except (Unavailable, Refused) as error:
            if error.code == "NOPERM":
                self._may_report = False
                log.warning(
                    "`embedstream status` will not show this sink, nor will --trim-output wait for it. %s",
                    error,
                )
        if self._may_report and info:
            await self._heartbeat(stopping)
        return int(max(0, min(info.get(b"entries-added", 0) - mark.added, info.get(b"length", 0))))

    async def check_can_trim(self) -> None:
        await self._retry("trim", self._trimmer.check_permission)

    async def trim(self, position: Position) -> None:
        async def attempt() -> None:
            if await self._continuity.holds(position):
                await self._trimmer.trim(mark_of(position).entry_id)

        await self._retry("trim", attempt)

    async def _heartbeat(self, stopping: bool) -> None:
        self._consumers.reverse()
        first, second = self._consumers
        steps = [("DELCONSUMER", first), ("DELCONSUMER", second) if stopping else ("CREATECONSUMER", first)]
        with contextlib.suppress(Unavailable, Refused):
            await self._client.call_many(
                [("XGROUP", step, self._output, self._group, name) for step, name in steps]
            )

    def _on_primary_change(self) -> None:
        self._primary_changed = True

    async def _read_page(self, count: int) -> FeedPage:
        """Makes one attempt to read a page.

        The client raises an error if the primary changes, so all replies in an attempt come from one primary.
        """
        wait = ("BLOCK", _WAIT_SECONDS * 1000) if self._should_wait else ()
        after = ("STREAMS", self._output, mark_of(self._position).entry_id)
        reply = await self._client.call("XREAD", "COUNT", count, *wait, *after, block_seconds=_WAIT_SECONDS)
        records: list[Record] = [to_record(self._output, *row) for row in (reply[0][1] if reply else ())]
        page, newest = await self._continuity.check(self._position, records, self._primary_changed)
        if (page.rolled_back or self._primary_changed) and self._drain_end:
            # A stream that has lost entries may never again reach the id at which --drain stops. So we lower
            # that id to the stream's last id.
            self._drain_end[:] = min(self._drain_end, [*newest])
        self._primary_changed = False
        return page

    async def _read_manifest(self) -> Manifest | None:
        while stored := await read_manifest(self._client, self._output):
            if not stored.outdated:
                return stored.manifest
            if await self._awaits_rebuild(stored.manifest):
                return None
            # Workers may have replaced the outdated manifest, and begun to read the input, while we looked.
            if stored == await read_manifest(self._client, self._output):
                return stored.manifest
        if not self._manifest_access_checked:
            key = manifest_key(self._output)
            try:
                await self._client.call("XREVRANGE", key, "+", "-", "COUNT", 1)
            except Refused:
                log.warning(
                    "This user may not read the manifest in %s, so the output's query prompt is unknown. It "
                    "is also unknown whether the output is incomplete. Grant +xrevrange on that key.",
                    key,
                )
            self._manifest_access_checked = True
        return None

    async def _awaits_rebuild(self, outdated: Manifest) -> bool:
        """Returns whether both the output and its group were deleted, and the workers have not started again.

        The workers will then read the whole input, so the deleted output's manifest does not apply.
        """
        try:
            if not (outdated.input and outdated.group) or await streams.was_written(
                self._client, self._output
            ):
                return False
            return not await streams.has_begun(self._client, outdated.input, outdated.group)
        except Refused:  # A sink needs no access to the input.
            return False

    async def _info(self, activity: str) -> dict[bytes, Any]:
        return await self._retry(activity, lambda: streams.stream_info(self._client, self._output))

    async def _retry(self, activity: str, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                result = await attempt()
            except Unavailable as error:
                await self._backoff.back_off(activity, error)
            else:
                self._backoff.succeeded(activity)
                return result


async def sink_groups(client: Client, output: str) -> list[str]:
    names = (each[b"name"].decode(errors="replace") for each in await streams.groups(client, output))
    return [name for name in names if name.startswith(SINK_GROUP_PREFIX)]


async def sink_lags(client: Client, output: str) -> dict[str, int]:
    """Returns the lag of each sink of this output, by the name of the sink's group."""
    return {name: await streams.group_lag(client, output, name) for name in await sink_groups(client, output)}
