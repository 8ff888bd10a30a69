"""Kafka as the command-line tools' Admin."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial

from embedstream.brokers.admin import Finding, GroupStatus, Progress
from embedstream.brokers.kafka import reading
from embedstream.brokers.kafka.batches import encode_body, place, size_alone
from embedstream.brokers.kafka.checks import Checks
from embedstream.brokers.kafka.cluster import Cluster
from embedstream.brokers.kafka.faults import Patience
from embedstream.brokers.kafka.group import Group
from embedstream.brokers.kafka.options import read_options
from embedstream.brokers.kafka.producer import Place, Producer, TooLarge
from embedstream.brokers.kafka.replays import Replays, split_source
from embedstream.brokers.kafka.topics import Topic, Topics
from embedstream.errors import BrokerError
from embedstream.messages.records import Record
from embedstream.settings import Settings

PATIENCE_SECONDS = 15
FOLLOW_SECONDS = 0.2


class KafkaAdmin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = Cluster(read_options(settings))
        self._patience = Patience(PATIENCE_SECONDS)
        self._topics = Topics(self._cluster, self._patience)
        self._group = Group(self._cluster, settings.group, settings.input)
        self._producer = Producer(self._cluster, self._patience)
        self._replays = Replays(settings, self._cluster, self._patience)
        self._input: Topic | None = None
        self._turns = itertools.count()
        self._letters: dict[int, tuple[int, int, int]] = {}  # by partition: from, to, and how many lie there

    async def connect(self) -> None:
        await self._cluster.connect()

    async def close(self) -> None:
        self._cluster.close()

    async def check(self) -> list[Finding]:
        return await Checks(self._settings, self._cluster, self._patience).run()

    async def status(self) -> GroupStatus:
        source = await self._topics.find(self._settings.input)
        members = await self._patience.persist(self._group.members)
        owners = {partition: member for member, partitions in members.items() for partition in partitions}
        standings = (
            await self._patience.persist(partial(self._group.standings, source.partitions)) if source else []
        )
        progress = [
            Progress(f"{self._settings.input}/{index}", each.lag, each.position, each.end, owners.get(index))
            for index, each in enumerate(standings)
        ]
        return GroupStatus(progress, sorted(members), await self._count_letters())

    async def send(self, messages: Sequence[tuple[str | None, bytes]]) -> list[tuple[int, str]]:
        self._input = source = self._input or await self._topics.ensure(self._settings.input)
        parcel: defaultdict[Place, list[bytes]] = defaultdict(list)
        refused = []
        for index, (message_id, value) in enumerate(messages):
            key = None if message_id is None else message_id.encode()
            body = encode_body(key, value)
            if size_alone(body) > source.max_bytes:
                limit = f"{source.name} accepts {source.max_bytes} (max.message.bytes)"
                refused.append((index, f"the message takes {size_alone(body)} bytes, and {limit}"))
            elif key is None:
                parcel[source, next(self._turns) % source.partitions].append(body)
            else:
                parcel[source, place(key, source.partitions)].append(body)
        try:
            await self._patience.persist(partial(self._producer.write, parcel))
        except TooLarge:
            raise BrokerError(
                f"The topic {source.name} refused a batch for its size: its max.message.bytes was just "
                "lowered, or this user cannot read it. Grant DescribeConfigs on it, and send again."
            ) from None
        return refused

    async def read(
        self, name: str, *, last: int | None = None, follow: bool = False
    ) -> AsyncGenerator[list[Record], None]:
        cluster, patience = self._cluster, self._patience
        positions: dict[int, int] = {}
        topic = await self._topics.find(name)
        if topic and last is not None:
            records, positions = await reading.newest(cluster, patience, name, topic.partitions, last)
            if records:
                yield records
        elif topic:
            starts, positions = await self._bounds(topic)
            for partition, end in sorted(positions.items()):
                async for records in reading.scan(cluster, patience, name, partition, starts[partition], end):
                    yield records
        if follow:
            async for records in self._follow(name, positions):
                yield records

    async def retains(self, source: str) -> bool:
        self._input = topic = self._input or await self._topics.find(self._settings.input)
        name, partition, offset = split_source(source) or ("", 0, 0)
        if topic is None or name != topic.name or partition >= topic.partitions:
            return False
        start = (await self._patience.persist(partial(reading.starts, self._cluster, name, [partition])))[
            partition
        ]
        end = (await self._patience.persist(partial(reading.ends, self._cluster, name, [partition])))[
            partition
        ]
        if not start - 1 <= offset < end:
            return False
        if "compact" not in topic.policies:
            return True
        # Compaction drops a later delete only after the record itself, so that one must still be there.
        found = reading.scan(self._cluster, self._patience, name, partition, offset, offset + 1)
        return any([bool(records) async for records in found])

    async def replayed(self, letters: Sequence[Record]) -> list[bool]:
        return await self._replays.replayed(letters)

    async def replay(self, letters: Sequence[Record]) -> int:
        return await self._replays.replay(letters)

    async def _bounds(self, topic: Topic) -> tuple[dict[int, int], dict[int, int]]:
        where = (self._cluster, topic.name, range(topic.partitions))
        starts = await self._patience.persist(partial(reading.starts, *where))
        return starts, await self._patience.persist(partial(reading.stable_ends, *where))

    async def _follow(self, name: str, positions: dict[int, int]) -> AsyncIterator[list[Record]]:
        cursors: list[reading.Cursor] = []
        for turn in itertools.count():
            if not cursors or turn % 50 == 0:  # the topic may appear, or gain partitions
                topic = await self._topics.find(name)
                new = range(len(cursors), topic.partitions if topic else 0)
                cursors += [reading.Cursor(name, partition, positions.get(partition, 0)) for partition in new]
            if not cursors:
                await asyncio.sleep(FOLLOW_SECONDS)
                continue
            cursors.append(cursors.pop(0))  # only the first may be sent an outsize batch
            await self._patience.persist(partial(reading.advance, self._cluster, cursors, FOLLOW_SECONDS))
            for cursor in cursors:
                while records := cursor.take(4096, reading.RESPONSE_BYTES):
                    yield records

    async def _count_letters(self) -> int:
        """By reading, since transactions leave offsets with no letter. A later call reads only the new."""
        topic = await self._topics.find(self._settings.dead_letter)
        if topic is None:
            return 0
        starts, ends = await self._bounds(topic)
        for partition, end in ends.items():
            start, counted_to, count = self._letters.get(partition, (-1, 0, 0))
            if start != starts[partition] or counted_to > end:
                start, counted_to, count = starts[partition], starts[partition], 0
            async for records in reading.scan(
                self._cluster, self._patience, topic.name, partition, counted_to, end
            ):
                count += len(records)
            self._letters[partition] = (start, end, count)
        return sum(self._letters[partition][2] for partition in ends)
