"""Gives each tracked document one home partition, and finds the topic that forwards records to their homes.

A single worker must order a document's versions and keep its state. But the versions can arrive in different
partitions: producers use different partitioners, a message may have no key, and the input may gain
partitions. So we hash the document's id, or a change event's key, as the Java client's partitioner does, and
call the resulting partition the document's "home". The number of home partitions never changes. That number
is the partition count that the state topic had when that topic was first used.

A record that arrives outside its home is written to the topic `<output>.forward`, in the same commit
that advances the input offset past the record. The owner of input partition N reads partition N of that
topic too (see sources.py).
Records from one input partition therefore reach their home in their original order.

The forwarding topic is created when a record must first be forwarded. The worker that forwards the record
then names the topic in its commit metadata, which is how the other workers and `status` learn of the topic.
Until the first record is forwarded, nobody needs a permission for the topic.

A partition that was added to the input later is no document's home. The worker that owns such a partition
would have no work if it only forwarded. So that worker embeds the partition's records, and forwards the
results along with them (see routing.py).
"""

import asyncio
import contextlib
import logging

from embedstream.brokers.kafka import client
from embedstream.brokers.kafka.provenance import Provenance, identity, was_recreated
from embedstream.brokers.kafka.state_info import ForwardPosition
from embedstream.brokers.kafka.topics import FORWARDED_ARE_LOST, GROUP_HEADER, INPUT_HEADER, WorkerTopics
from embedstream.errors import BrokerError
from embedstream.messages.records import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

# Forwarded records outlive a stopped group's offsets, which by default expire after a week. But the records
# expire sooner than the marker that remembers a delete. So reading a forwarded record again cannot bring back
# a deleted document.
RETENTION_MS = 14 * 86_400_000
_STATE_HEADER = b"state"
_ENVELOPE_BYTES = 1 << 16


def forward_topic(output: str) -> str:
    return f"{output}.forward"


def _names_of(group: client.Group) -> dict[bytes, bytes]:
    """Returns the headers that name the group that forwarded a record, and that group's input."""
    return {GROUP_HEADER: group.name.encode(), INPUT_HEADER: group.topic.encode()}


class Forwarding:
    def __init__(self, group: client.Group, topics: WorkerTopics) -> None:
        assert topics.state
        self.name = forward_topic(topics.output.name)
        self.prefetcher = client.Prefetcher(group.cluster, self.name)
        self._cluster, self._topics = group.cluster, topics
        self._lock = asyncio.Lock()
        self._state = identity(group.cluster, topics.state)
        self._names = _names_of(group)
        self.headers = client.encode_headers([*self._names.items(), (_STATE_HEADER, self._state.encode())])

    @property
    def identity(self) -> str:
        """The topic's `identity`, or an empty string while we know of no such topic."""
        return identity(self._cluster, self._topics.forward) if self._topics.forward else ""

    def is_for_us(self, record: client.FetchedRecord) -> bool:
        """Returns False for a record that another group forwarded, or that predates the state topic."""
        headers = dict(record.headers)
        state = (headers.get(_STATE_HEADER) or b"").decode(errors="replace")
        return self._names.items() <= headers.items() and not was_recreated(state, self._state)

    def valid_offset(self, position: ForwardPosition) -> int | None:
        """Returns the stored position's offset, or None if the position is in another topic."""
        if was_recreated(position.topic, self.identity):
            log.error("The topic %s was deleted and created again, so %s", self.name, FORWARDED_ARE_LOST)
        # A topic that was mirrored from another cluster has different offsets, so we read it from its start.
        return position.offset if position.topic == self.identity else None

    async def find(self) -> None:
        """Starts to use the topic if it exists and this user may see it."""
        found = None
        with contextlib.suppress(BrokerError):
            found = await client.Topics(self._cluster).find(self.name)
        if found:
            self._use(found)

    async def ensure(self) -> None:
        async with self._lock:
            if self._topics.forward:
                return
            config = {
                "cleanup.policy": "delete",
                "retention.ms": str(RETENTION_MS),
                "retention.bytes": "-1",
                "max.message.bytes": str(
                    max(MAX_MESSAGE_BYTES, self._topics.input.max_bytes + _ENVELOPE_BYTES)
                ),
            }
            try:
                topic = await client.Topics(self._cluster).ensure(self.name, self._topics.homes, config)
            except BrokerError as error:
                raise BrokerError(
                    f"A message of {self._topics.input.name} is not in its document's home partition, so it "
                    f"must be forwarded through the topic {self.name}. Nothing is lost. {error}\n"
                    f"The worker needs Read, Write and DescribeConfigs on {self.name}, and Create unless you "
                    f"create it with {self._topics.homes} partition(s)."
                ) from None
            self._use(topic)

    def _use(self, topic: client.Topic) -> None:
        if topic.name in (self._topics.input.name, self._topics.dead_letter.name):
            raise BrokerError(
                f"The name {topic.name} is reserved for forwarded messages. Give the input or dead-letter "
                "topic another name."
            )
        if topic.partitions < self._topics.homes or "compact" in topic.policies:
            raise BrokerError(
                f"The topic {topic.name} takes messages to their documents' home partitions. Give it "
                f"cleanup.policy=delete and at least {self._topics.homes} partition(s)."
            )
        self._topics.forward = topic


async def forwarding_homes(group: client.Group, source: client.Topic) -> int:
    """Returns the number of home partitions if the group uses the forwarding topic, and otherwise 0."""
    commits = await group.committed(range(source.partitions), stable=False)
    return max((each.homes for each in map(Provenance.of, commits.values()) if each.forward), default=0)


async def forwarded_offsets(
    group: client.Group, source: client.Topic, name: str, homes: int
) -> list[client.Offsets]:
    """Returns the group's offsets in the forwarding topic `name`, without retrying."""
    cluster, commits = (
        group.cluster,
        await group.committed(range(min(homes, source.partitions)), stable=False),
    )
    found = (await cluster.metadata([name]))[name]
    cluster.check(found.error, f"describe the topic {name}")
    current = identity(cluster, client.Topic(name, homes, id=found.id))
    recorded = {partition: Provenance.of(commit) for partition, commit in commits.items()}
    positions = {partition: each.forwarded for partition, each in recorded.items() if each.forward == current}
    spans = await client.Reader(cluster, name).offsets(range(homes))
    return [client.Offsets(span.start, span.stop, positions.get(n)) for n, span in spans.items()]


class ForwardedBacklog:
    """Counts the records in the forwarding topic that a group has yet to process.

    The topic can also hold other groups' records, before or after this group's records. A running group
    commits its position past those records, but a stopped group does not, so its plain lag would include
    them. Only one group publishes at a time, so we count from this group's first waiting record to its last.
    """

    def __init__(self, group: client.Group, name: str) -> None:
        self._reader, self._names = client.Reader(group.cluster, name), _names_of(group)
        # For each partition, a range of offsets that is known to hold no record of this group.
        self._of_others: dict[int, range] = {}

    async def counts(self, offsets: list[client.Offsets]) -> list[int]:
        spans = await self._reader.readable(len(offsets)) if offsets else {}
        return [await self._count(n, range(at.position, spans[n].stop)) for n, at in enumerate(offsets)]

    async def first_records(self, offsets: list[client.Offsets]) -> list[client.FetchedRecord]:
        """Returns the group's first waiting record in each partition that has one."""
        spans = await self._reader.readable(len(offsets))
        found = [await self._first(n, range(at.position, spans[n].stop)) for n, at in enumerate(offsets)]
        return [each for each in found if each]

    async def _first(self, partition: int, span: range) -> client.FetchedRecord | None:
        known = self._of_others.get(partition, range(0))
        start = known.stop if span.start in known and known.stop <= span.stop else span.start
        first = await self._reader.first(partition, range(start, span.stop), self._is_ours)
        self._of_others[partition] = range(span.start, first.offset if first else span.stop)
        return first

    async def _count(self, partition: int, span: range) -> int:
        if (first := await self._first(partition, span)) is None:
            return 0
        last = await self._reader.newest({partition: range(first.offset, span.stop)}, 1, self._is_ours)
        return (last or [first])[0].offset + 1 - first.offset

    def _is_ours(self, record: client.FetchedRecord) -> bool:
        return self._names.items() <= dict(record.headers).items()
