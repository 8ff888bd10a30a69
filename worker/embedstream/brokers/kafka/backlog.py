"""The Kafka implementation of `Backlog`."""

import contextlib
import time
from collections.abc import Callable, Sequence

from embedstream.brokers.admin import SINK_SILENT_SECONDS, Waiting
from embedstream.brokers.kafka import client, feed
from embedstream.brokers.kafka.envelope import decode_envelope
from embedstream.brokers.kafka.forwarding import (
    ForwardedBacklog,
    forward_topic,
    forwarded_offsets,
    forwarding_homes,
)
from embedstream.brokers.kafka.provenance import group_offsets
from embedstream.brokers.kafka.topics import to_records
from embedstream.errors import BrokerError
from embedstream.messages.dead_letters import input_timestamp
from embedstream.messages.origin import origin_timestamp
from embedstream.messages.records import Record

_SKIP_BYTES = 1 << 20  # the size of a fetch that gets past markers and aborted records


class KafkaBacklog:
    def __init__(self, cluster: client.Cluster, output: str) -> None:
        self._cluster, self._output = cluster, output
        # The topics that we may not read. Kafka logs each denied request, so we do not try them again.
        self._unreadable: set[str] = set()
        self._forwarded: dict[str, ForwardedBacklog] = {}  # by group

    async def close(self) -> None:
        self._cluster.close()

    async def in_input(self, name: str, group: str) -> list[Waiting]:
        if (source := await self._find(name)) is None:
            return []
        workers = client.Group(self._cluster, group, name)
        offsets = await self._cluster.retry(group_offsets, workers, source)
        waiting = await self._first_waiting(source, offsets, input_timestamp)
        with contextlib.suppress(BrokerError):  # A sink needs no access to the forwarding topic.
            waiting += await self._forwarded_waiting(workers, source)
        return waiting

    async def in_output(self, group: str) -> list[Waiting]:
        if (output := await self._find(self._output)) is None:
            return []
        sink = client.Group(self._cluster, group, output.name)
        offsets = await self._cluster.retry(sink.offsets, output.partitions)
        return await self._first_waiting(output, offsets, origin_timestamp)

    async def sinks(self) -> dict[str, bool]:
        if (output := await self._find(self._output)) is None:
            return {}
        running = {}
        for sink in await feed.sink_groups(self._cluster, output.name):
            if commits := await self._cluster.retry(sink.committed, range(output.partitions), stable=False):
                heartbeat = max(map(feed.heartbeat_time, commits.values()))
                running[sink.name] = abs(time.time() - heartbeat) < SINK_SILENT_SECONDS
        return running

    async def _find(self, name: str) -> client.Topic | None:
        """Unlike `Topics.find`, this needs no permission to read the topic's settings."""

        async def attempt() -> client.Topic | None:
            found = (await self._cluster.metadata([name]))[name]
            if found.error == client.Code.UNKNOWN_TOPIC_OR_PARTITION:
                return None
            self._cluster.check(found.error, f"describe the topic {name}")
            return client.Topic(name, len(found.leaders), id=found.id)

        return await self._cluster.retry(attempt)

    async def _first_waiting(
        self, topic: client.Topic, offsets: Sequence[client.Offsets], timestamp_of: Callable[[Record], int]
    ) -> list[Waiting]:
        async def first_timestamp(partition: int, at: client.Offsets) -> int | None:
            """Returns None if the lag holds only markers, and aborted or unfinished transactions."""
            cursor = client.Cursor(topic.name, partition, at.position, topic.id)
            size = 1  # Kafka sends one whole batch, whatever the limit.
            while (before := cursor.fetch_offset) < at.end:
                if not await self._fetch(cursor, size):
                    return 0
                if records := to_records(topic.name, cursor.take(1)):
                    return timestamp_of(records[0])
                if cursor.fetch_offset == before:
                    break
                size = _SKIP_BYTES
            return None

        waiting = []
        for partition, at in enumerate(offsets):
            if at.lag and (found := await self._cluster.retry(first_timestamp, partition, at)) is not None:
                waiting.append(Waiting(f"{topic.name}/{partition}/{at.position}", found))
        return waiting

    async def _fetch(self, cursor: client.Cursor, size: int) -> bool:
        """Returns False if a missing permission, a quota or retention keeps us from reading."""
        cursor.end_offset = -1  # Only an answer for this partition sets the end again.
        if cursor.topic not in self._unreadable:
            node = await self._cluster.leader(cursor.topic, cursor.partition)
            try:
                await client.Reader(self._cluster, cursor.topic).fetch(node, [cursor], 0, size)
            except BrokerError:
                self._unreadable.add(cursor.topic)
        return cursor.end_offset >= 0

    async def _forwarded_waiting(self, workers: client.Group, source: client.Topic) -> list[Waiting]:
        name, homes = (
            forward_topic(self._output),
            await self._cluster.retry(forwarding_homes, workers, source),
        )
        if not (homes and await self._find(name)):
            return []
        offsets = await self._cluster.retry(forwarded_offsets, workers, source, name, homes)
        forwarded = self._forwarded.setdefault(workers.name, ForwardedBacklog(workers, name))
        records = [decode_envelope(each, name) for each in await forwarded.first_records(offsets)]
        return [Waiting(each.source, input_timestamp(each)) for each in records]
