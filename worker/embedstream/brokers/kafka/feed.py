"""The Kafka implementation of `Feed`. It reads every partition, and does not join a consumer group.

The feed compares each cursor with its partition's span of offsets, every few seconds and whenever Kafka
rejects a fetch. A cursor before the span has missed records that expired or were deleted. (Compaction never
moves a partition's start offset.) A cursor beyond the span has read records that the partition has since
lost, for example in an unclean leader election. We call such a loss a rollback. Expired tombstones do not
show in the span, and tombstones.py deals with them.

A truncated partition may have grown past the cursor again before we look. So a partition's position is
[offset, author], where the "author" is a hash of the leader epoch and the producer of the last batch that we
read (see client/summaries.py). When we start, and whenever the partition's leader may have changed, we fetch
that batch again and compare the authors.
"""

import asyncio
import bisect
import logging
import math
import re
import time

from embedstream.brokers.feed import (
    SINK_GROUP_PREFIX,
    FeedPage,
    Position,
    incomplete_clause,
    output_replaced_error,
    report_rollback,
    results_were,
)
from embedstream.brokers.kafka import client, provenance
from embedstream.brokers.kafka.manifest_finder import ManifestFinder
from embedstream.brokers.kafka.options import make_cluster
from embedstream.brokers.kafka.tombstones import DatedCursor, TombstoneRetention, now_ms
from embedstream.brokers.kafka.topics import to_records
from embedstream.config.parts import ConnectionSettings
from embedstream.errors import BrokerError, SettingsError
from embedstream.messages.manifest import Manifest

log = logging.getLogger(__name__)

WAIT_SECONDS = 0.2  # a fetch from several nodes takes this long if any node has no records
REFRESH_SECONDS = 2
_MAX_GROUPS = 100
_HEARTBEAT = re.compile(r"alive at ([0-9]{1,12})")  # a running sink's commit metadata, in Unix seconds


class KafkaFeed:
    def __init__(
        self, connection: ConnectionSettings, output: str, group: str, worker_group: str | None = None
    ) -> None:
        self._cluster = cluster = make_cluster(connection, math.inf)
        self._output, self._reader = output, client.Reader(cluster, output)
        self._group: client.Group | None = client.Group(cluster, group, output)
        self._manifests = ManifestFinder(cluster, output, worker_group)
        self._retention = TombstoneRetention(output)
        self.seek(Position())

    @property
    def ready(self) -> bool:
        return self._cluster.retry.healthy

    async def connect(self) -> None:
        await self._cluster.connect()

    async def close(self) -> None:
        self._cluster.close()

    def seek(self, position: Position) -> None:
        self._position = position
        self._cursors: list[DatedCursor] = []
        self._refreshed_at = -math.inf
        # Maps each partition to (leader, number of failed requests) at the time of our last author check. We
        # check again if either value changes. The failures matter because a failed request may mean that the
        # leader has restarted with a shorter log.
        self._verified_on: dict[int, tuple[int, int]] = {}
        # The next `FeedPage` reports these two values.
        self._removed_count, self._rolled_back = 0, False

    async def read(self, count: int, size: int) -> FeedPage:
        lost = ""
        if not any(cursor.has_more for cursor in self._cursors):
            await self._cluster.retry(self._fetch)
            lost = self._retention.check(self._cursors)
        removed, rolled_back = self._removed_count, self._rolled_back
        self._removed_count, self._rolled_back = 0, False
        if removed:
            lost = f"up to {results_were(removed)} expired or removed from {self._output} unread"
        records = [] if rolled_back else to_records(self._output, self._take(count, size))
        self._position = self._reached(has_lost=bool(lost))
        return FeedPage(records, self._position, lost, rolled_back, removed)

    async def end(self) -> Position:
        spans = await self._cluster.retry(self._spans)
        return Position("", {str(partition): [span.stop] for partition, span in spans.items()})

    def is_before(self, source: str, position: Position) -> bool:
        _, partition, offset = source.rsplit("/", 2)
        return int(offset) < position.positions.get(partition, [0])[0]

    async def manifest(self) -> Manifest | None:
        return await self._manifests.find()

    async def missing_start(self) -> str | None:
        if removed := sum(span.start for span in (await self._cluster.retry(self._spans)).values()):
            return f"up to {results_were(removed)} expired or removed from the start of {self._output}"
        return incomplete_clause(self._output, await self.manifest())

    async def holes_end(self) -> Position:
        return Position()  # Kafka deletes only from the start of a partition.

    async def check_can_trim(self) -> None:
        raise SettingsError(
            "--trim-output is only for Redis. On Kafka, the topic's retention and compaction limit its size."
        )

    async def trim(self, position: Position) -> None:
        await self.check_can_trim()

    @property
    def may_report(self) -> bool:
        return self._group is not None

    async def report_position(self, position: Position, *, stopping: bool = False) -> int:
        spans = await self._cluster.retry(self._spans)
        offsets = {n: max(span.start, position.positions.get(str(n), [0])[0]) for n, span in spans.items()}
        try:
            if self._group and offsets:
                note = "" if stopping else f"alive at {time.time():.0f}"
                commits = {partition: client.Commit(offset, note) for partition, offset in offsets.items()}
                await self._group.commit(client.NO_MEMBER, commits)
        except (client.RetriableError, client.NotOwner):  # the sink reports its position again shortly
            pass
        except BrokerError as error:
            self._group = None
            log.warning("`embedstream status` will not show this sink. %s", error)
        return sum(max(0, span.stop - offsets[partition]) for partition, span in spans.items())

    async def _spans(self) -> dict[int, range]:
        found = (await self._cluster.metadata([self._output]))[self._output]
        if found.error == client.Code.UNKNOWN_TOPIC_OR_PARTITION:
            return {}
        self._cluster.check(found.error, f"describe the topic {self._output}")
        return await self._reader.offsets(range(len(found.leaders)))

    def _take(self, count: int, size: int) -> list[client.FetchedRecord]:
        fetched: list[client.FetchedRecord] = []
        # Take everything from one cursor before moving to the next, so that only one batch at a time is
        # unpacked in memory.
        for cursor in self._cursors:
            taken = cursor.take(count - len(fetched), size) if size > 0 else []
            fetched += taken
            size -= sum(record.size for record in taken)
            if cursor.has_more:
                break
        return fetched

    def _reached(self, *, has_lost: bool) -> Position:
        before = self._position
        offsets = before.positions | {
            str(cursor.partition): self._place_of(cursor) for cursor in self._cursors
        }
        as_of_ms = min((cursor.as_of_ms for cursor in self._cursors), default=before.as_of_ms)
        # Each new position costs a write to the store, so an idle feed advances `as_of_ms` only in long
        # steps.
        is_idle = offsets == before.positions and not has_lost
        if is_idle and as_of_ms - before.as_of_ms < self._retention.idle_step_ms:
            as_of_ms = before.as_of_ms
        began_ms = before.began_ms or max(0, min((cursor.began_ms for cursor in self._cursors), default=0))
        return Position(before.origin, offsets, as_of_ms, began_ms)

    def _place_of(self, cursor: DatedCursor) -> list[int]:
        """Returns the cursor's offset, and the author of the batch before that offset if we know it."""
        offset = cursor.next_offset
        if (known := self._position.positions.get(str(cursor.partition), []))[:1] == [offset]:
            return known
        at = bisect.bisect_left(cursor.summaries, offset, key=lambda batch: batch.offsets.stop)
        return [
            offset,
            *(batch.author for batch in cursor.summaries[at : at + 1] if offset - 1 in batch.offsets),
        ]

    async def _fetch(self) -> None:
        if time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            await self._refresh_topic()
        if not self._cursors:
            await asyncio.sleep(WAIT_SECONDS)
            return
        # If a batch is larger than the fetch limit, Kafka returns it only when its partition is the first in
        # the request to have data. So we rotate the partitions, and each gets its turn at the front.
        self._cursors.append(self._cursors.pop(0))
        cursors = {cursor.partition: cursor for cursor in self._cursors if not cursor.has_more}
        by_leader = await self._cluster.by_leader(self._output, cursors)
        for node, partitions in by_leader.items():
            for partition in partitions:
                if self._verified_on.get(partition) != (state := (node, self._cluster.retry.failures)):
                    cursors[partition].out_of_range |= await self._has_diverged(cursors[partition], node)
                    self._verified_on[partition] = state
        if any(cursor.out_of_range for cursor in self._cursors):
            await self._refresh_topic()
        if self._rolled_back or self._removed_count:  # The cursors have moved, and the page must say so.
            return
        partition_bytes = self._cluster.options.partition_fetch_bytes
        await client.gather(
            self._reader.fetch(node, [cursors[n] for n in by_leader[node]], WAIT_SECONDS, partition_bytes)
            for node in by_leader
        )
        if any(cursor.out_of_range for cursor in self._cursors):
            await self._refresh_topic()

    async def _has_diverged(self, cursor: DatedCursor, node: int) -> bool:
        """Returns whether another batch has taken the place of the last batch that we read."""
        offset, *author = self._place_of(cursor)
        if not author:
            return False
        probe = DatedCursor(self._output, cursor.partition, offset - 1, cursor.topic_id, 0)
        await self._reader.fetch(node, [probe], 0, 1)  # Kafka sends one whole batch, whatever the limit.
        return any(offset - 1 in batch.offsets and [batch.author] != author for batch in probe.summaries)

    async def _refresh_topic(self) -> None:
        """Looks the topic up again, since it may have appeared, grown, lost records, or been recreated."""
        if (topic := await client.Topics(self._cluster).find(self._output)) is None:
            self._cursors = []
            return
        origin, position = provenance.identity(self._cluster, topic), self._position
        if position.origin not in ("", origin):
            raise output_replaced_error(self._output)
        self._retention.configure(topic)
        asked_ms = now_ms()
        spans = await self._reader.offsets(range(topic.partitions))
        self._cursors += [
            await self._open(topic, partition, spans[partition])
            for partition in range(len(self._cursors), topic.partitions)
        ]
        self._cursors = [self._kept_within(cursor, spans[cursor.partition]) for cursor in self._cursors]
        for cursor in self._cursors:
            if cursor.fetch_offset >= spans[cursor.partition].stop:
                cursor.caught_up(asked_ms)
            if not spans[cursor.partition].stop:
                cursor.began_ms = asked_ms
        self._position = Position(origin, position.positions, position.as_of_ms, position.began_ms)
        self._refreshed_at = time.monotonic()

    async def _open(self, topic: client.Topic, partition: int, span: range) -> DatedCursor:
        position = self._position
        offset = position.positions.get(str(partition), [0])[0]
        cursor = DatedCursor(self._output, partition, offset, topic.id, position.as_of_ms)
        if not position.origin and not position.positions:
            cursor.begin_first_fill()
        elif offset and not position.as_of_ms and offset in span:
            # The checkpoint has no `as_of_ms`. We use the timestamp of the last record that was read instead,
            # because all unread records are newer than that.
            read = await self._reader.newest({partition: range(span.start, offset)}, 1)
            cursor.caught_up(min(read[0].timestamp_ms, now_ms()) if read else 0)
        return cursor

    def _kept_within(self, cursor: DatedCursor, span: range) -> DatedCursor:
        """Returns the cursor, or a new cursor at the span's start if the cursor is outside the span."""
        was_rejected, cursor.out_of_range = cursor.out_of_range, False
        if cursor.has_more or (span.start <= cursor.fetch_offset and not was_rejected):
            return cursor
        if cursor.fetch_offset < span.start:
            self._removed_count += span.start - cursor.fetch_offset
        else:
            # The partition may have grown again since it was truncated, so any of its records may be new to
            # us. We therefore read it again from its start.
            self._rolled_back = True
            report_rollback(f"{self._output}/{cursor.partition}")
        fresh = DatedCursor(self._output, cursor.partition, span.start, cursor.topic_id, cursor.as_of_ms)
        fresh.begin_first_fill()
        return fresh


def heartbeat_time(commit: client.Commit) -> int:
    """Returns when a sink made the commit, in Unix seconds, or 0 if the sink was stopping."""
    return int(found[1]) if (found := _HEARTBEAT.fullmatch(commit.metadata)) else 0


async def sink_groups(cluster: client.Cluster, output: str) -> list[client.Group]:
    """Returns every sink's group that this user may describe, even if the sink reads another output."""
    groups = await cluster.retry(client.Group(cluster, "", output).others)
    return [each for each in groups if each.name.startswith(SINK_GROUP_PREFIX)][:_MAX_GROUPS]


async def sink_lags(cluster: client.Cluster, output: client.Topic) -> dict[str, int]:
    """Returns the lag of each sink that reads the output."""
    lags = {}
    for group in await sink_groups(cluster, output.name):
        offsets = await cluster.retry(group.offsets, output.partitions)
        if any(each.committed is not None for each in offsets):
            lags[group.name] = sum(each.lag for each in offsets)
    return lags
