"""The Kafka implementation of `Admin`, which the command-line tools use."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence

from embedstream.brokers.admin import CheckResult, GroupStatus, Progress, run_check
from embedstream.brokers.input_history import InputHistory
from embedstream.brokers.kafka import client, feed, preflight, provenance
from embedstream.brokers.kafka.backlog import KafkaBacklog
from embedstream.brokers.kafka.forwarding import (
    ForwardedBacklog,
    forward_topic,
    forwarded_offsets,
    forwarding_homes,
)
from embedstream.brokers.kafka.groups import input_history
from embedstream.brokers.kafka.options import make_cluster
from embedstream.brokers.kafka.output import latest_result, max_result_bytes
from embedstream.brokers.kafka.replays import Replays
from embedstream.brokers.kafka.topics import ensure_input, to_records
from embedstream.config.parts import ConnectionSettings, StreamSettings
from embedstream.errors import BrokerError
from embedstream.messages.manifest import Manifest
from embedstream.messages.records import Record
from embedstream.messages.versions import split_source

RETRY_SECONDS = 15
FOLLOW_SECONDS = 0.2
TRANSACTION_SECONDS = 5


class KafkaAdmin:
    def __init__(self, connection: ConnectionSettings, settings: StreamSettings) -> None:
        self._connection, self._settings = connection, settings
        self._cluster = cluster = make_cluster(connection, RETRY_SECONDS)
        self._topics = client.Topics(cluster)
        self._group = client.Group(cluster, settings.group, settings.input)
        self._producer = client.Producer(cluster)
        self.backlog = KafkaBacklog(cluster, settings.output)
        replays = Replays(cluster, settings)
        self.replayed, self.replay = replays.replayed, replays.replay
        self._forwarded = ForwardedBacklog(self._group, forward_topic(settings.output))
        self._input: client.Topic | None = None
        self._round_robin = itertools.count()
        # For each partition of the dead-letter topic: the range of offsets that we have already read, and the
        # number of dead letters in that range.
        self._dead_letter_counts: dict[int, tuple[range, int]] = {}

    async def connect(self) -> None:
        await self._cluster.connect()

    async def close(self) -> None:
        self._cluster.close()

    async def check(self) -> list[CheckResult]:
        async def check_connection() -> str:
            await self._cluster.connect()
            preflight.check_features(self._cluster, self._settings)
            at, nodes = self._connection, len(self._cluster.nodes)
            return f"{at.broker_address}, {nodes} node(s), {at.security_protocol}"

        if not (broker := await run_check("broker", check_connection())).ok:
            return [broker]
        checks = {"topics": preflight.check_topics, "permissions": preflight.check_permissions}
        return [broker] + [
            await run_check(name, checks[name](self._group, self._settings)) for name in checks
        ]

    async def status(self) -> GroupStatus:
        source = await self._topics.find(self._settings.input)
        members = await self._cluster.retry(self._group.members)
        owners = {partition: member for member, partitions in members.items() for partition in partitions}
        offsets = await self._cluster.retry(provenance.group_offsets, self._group, source) if source else []
        commits_by_topic = await self._cluster.retry(self._group.all_commits)
        progress = [
            Progress(f"{self._settings.input}/{index}", each.lag, each.position, each.end, owners.get(index))
            for index, each in enumerate(offsets)
        ]
        if offsets := await self._forwarded_offsets(source):
            name = forward_topic(self._settings.output)
            # A forwarded message already counts as produced and as committed in its input partition. While
            # the message waits in the forwarding topic, it must lower the rate of commits, and must not raise
            # the rate of arrivals. So we report the lag as a negative `committed`, and report nothing as
            # produced.
            progress += [
                Progress(f"{name}/{index}", lag, -lag, 0, owners.get(index))
                for index, lag in enumerate(await self._forwarded.counts(offsets))
            ]
        others = [] if self._settings.input in commits_by_topic else sorted(commits_by_topic)
        return GroupStatus(progress, sorted(members), await self._count_dead_letters(), others)

    async def backlog_start(self) -> list[str]:
        source = await self._topics.find(name := self._settings.input)
        offsets = await self._cluster.retry(provenance.group_offsets, self._group, source) if source else []
        return [f"{name}/{index}/{each.position - 1}" for index, each in enumerate(offsets) if each.position]

    async def backlog_spans(self) -> dict[str, range]:
        source = await self._topics.find(name := self._settings.input)
        offsets = await self._cluster.retry(provenance.group_offsets, self._group, source) if source else []
        spans = {
            f"{name}/{index}": range(min(each.position, each.committed or each.position), each.end)
            for index, each in enumerate(offsets)
        }
        if offsets := await self._forwarded_offsets(source):
            name, counts = forward_topic(self._settings.output), await self._forwarded.counts(offsets)
            spans |= {f"{name}/{n}": range(at.position, at.end) for n, at in enumerate(offsets) if counts[n]}
        return {name: span for name, span in spans.items() if span}

    async def _forwarded_offsets(self, source: client.Topic | None) -> list[client.Offsets]:
        name = forward_topic(self._settings.output)
        homes = await self._cluster.retry(forwarding_homes, self._group, source) if source else 0
        if not (source and homes and await self._topics.find(name)):
            return []
        return await self._cluster.retry(forwarded_offsets, self._group, source, name, homes)

    async def uncommitted(self, records: Sequence[Record]) -> list[Record]:
        source = await self._topics.find(self._settings.input)
        offsets = await self._cluster.retry(provenance.group_offsets, self._group, source) if source else []
        positions = {index: each.position for index, each in enumerate(offsets)}
        return [each for each in records if each.offset >= positions.get(each.partition, 0)]

    async def sinks(self) -> dict[str, int]:
        output = await self._topics.find(self._settings.output)
        return await feed.sink_lags(self._cluster, output) if output else {}

    async def send(self, messages: Sequence[tuple[str | None, bytes]]) -> list[tuple[int, str]]:
        name, tracked = self._settings.input, self._settings.track_documents
        self._input = source = self._input or await ensure_input(self._topics, name, tracked=tracked)
        writes: defaultdict[client.TopicPartition, list[bytes]] = defaultdict(list)
        refused = []
        for index, (message_id, value) in enumerate(messages):
            key = None if message_id is None else message_id.encode()
            body = client.encode_body(key, value)
            partition = (
                next(self._round_robin) if key is None else client.partition_of(key, source.partitions)
            )
            destination, size = (source, partition % source.partitions), client.size_alone(body)
            if client.MAX_REQUEST_BYTES < size <= source.max_bytes:
                # The node may reject a request this large. Send the message alone, so that we know which
                # message was rejected.
                await self._write(writes)
                writes.clear()
                with contextlib.suppress(client.BatchTooLarge):
                    await self._cluster.retry(self._producer.write, {destination: [body]})
                    continue
            elif size <= source.max_bytes:
                writes[destination].append(body)
                continue
            limit = f"{source.name} accepts {source.max_bytes} (max.message.bytes)"
            refused.append((index, f"the message takes {size} bytes, and {limit}"))
        await self._write(writes)
        return refused

    async def _write(self, writes: client.WriteSet) -> None:
        try:
            await self._cluster.retry(self._producer.write, writes)
        except client.BatchTooLarge as refusal:
            raise BrokerError(
                f"The topic {refusal.topic.name} rejected a batch as too large: its max.message.bytes was "
                "just lowered, or this user cannot read that setting. "
                "Grant DescribeConfigs on the topic, and send again."
            ) from None

    async def read(
        self, name: str, *, last: int | None = None, follow: bool = False, after: Iterable[str] = ()
    ) -> AsyncGenerator[list[Record], None]:
        reader, spans = await self._open(name)
        if last is None:
            starts = {parts[1]: parts[2] + 1 for parts in map(split_source, after) if parts}
            for partition, span in spans.items():
                async for fetched in reader.scan(
                    partition, max(span.start, starts.get(partition, 0)), span.stop
                ):
                    yield to_records(name, fetched)
        elif fetched := await reader.newest(spans, last):
            yield to_records(name, fetched)

        cursors: list[client.Cursor] = []
        for iteration in itertools.count() if follow else ():
            if not cursors or iteration % 50 == 0:  # the topic may appear, or gain partitions
                topic = await self._topics.find(name)
                for partition in range(len(cursors), topic.partitions if topic else 0):
                    cursors.append(client.Cursor(name, partition, spans.get(partition, range(0)).stop))
            # If a batch is larger than the fetch limit, Kafka returns it only when its partition is the first
            # in the request to have data. So we rotate the partitions, and each gets its turn at the front.
            cursors = cursors[1:] + cursors[:1]
            await (reader.advance(cursors, FOLLOW_SECONDS) if cursors else asyncio.sleep(FOLLOW_SECONDS))
            for cursor in cursors:
                while fetched := cursor.take():
                    yield to_records(name, fetched)

    async def max_result_bytes(self) -> int:
        """Returns the size limit for a result. If the output does not exist yet, assumes Kafka's default."""
        output = await self._topics.find(self._settings.output) or client.Topic(self._settings.output, 0)
        return max_result_bytes(output, self._settings)

    async def latest_output(self) -> bytes | None:
        output = await self._topics.find(self._settings.output)
        return await latest_result(self._cluster, output) if output else None

    async def output_was_written(self) -> bool:
        output = await self._topics.find(self._settings.output)
        return output is not None and await provenance.was_written(self._cluster, output)

    async def has_document_state(self) -> bool:
        return await provenance.has_state(self._cluster, self._settings.output)

    async def input_history(self) -> InputHistory:
        return await input_history(self._group, self._settings.output)

    async def stored_manifests(self, *, search: bool) -> list[Manifest]:
        output = await self._topics.find(self._settings.output)
        return await provenance.stored_manifests(self._group, output, search=search) if output else []

    async def await_transactions(self, name: str) -> bool:
        topic, reader = await self._topics.find(name), client.Reader(self._cluster, name)
        return topic is None or await reader.await_transactions(topic.partitions, TRANSACTION_SECONDS)

    async def retains(self, sources: Sequence[str]) -> list[bool]:
        if (topic := await self._topics.find(self._settings.input)) is None:
            return [False] * len(sources)
        reader = client.Reader(self._cluster, topic.name)
        spans = await self._cluster.retry(reader.offsets, range(topic.partitions))
        locations = [split_source(source) or ("", 0, 0) for source in sources]
        kept: defaultdict[int, set[int]] = defaultdict(set)
        for name, partition, offset in locations:
            if (
                name == topic.name
                and partition in spans
                and spans[partition].start - 1 <= offset < spans[partition].stop
            ):
                kept[partition].add(offset)
        # On a compacted topic, the offset range is not enough. The record's key may have been deleted later
        # by a tombstone, and compaction may since have removed that tombstone. Compaction removes the record
        # before it removes the tombstone, so we check that the record itself still exists.
        for partition, offsets in kept.items() if "compact" in topic.policies else ():
            gone = set(offsets)
            async for records in reader.scan(
                partition, max(min(gone), spans[partition].start), max(gone) + 1
            ):
                gone.difference_update(record.offset for record in records)
            offsets -= gone
        return [name == topic.name and offset in kept[partition] for name, partition, offset in locations]

    async def _open(self, name: str) -> tuple[client.Reader, dict[int, range]]:
        reader, topic = client.Reader(self._cluster, name), await self._topics.find(name)
        return reader, await reader.readable(topic.partitions) if topic else {}

    async def _count_dead_letters(self) -> int:
        """Counts the dead letters by reading them.

        Subtracting offsets would count too many, because transaction markers take up offsets too. A later
        call reads only the records that were added since the previous call.
        """
        reader, spans = await self._open(self._settings.dead_letter)
        for partition, span in spans.items():
            counted, count = self._dead_letter_counts.get(partition, (range(-1, 0), 0))
            if counted.start != span.start or counted.stop > span.stop:
                counted, count = range(span.start, span.start), 0
            async for records in reader.scan(partition, counted.stop, span.stop):
                count += len(records)
            self._dead_letter_counts[partition] = (span, count)
        return sum(self._dead_letter_counts[partition][1] for partition in spans)
