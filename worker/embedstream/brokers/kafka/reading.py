"""Reading partitions, committed records only."""

from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial

from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest

from embedstream.brokers.kafka.batches import committed_batches, decode_batch
from embedstream.brokers.kafka.cluster import Cluster
from embedstream.brokers.kafka.faults import Code, Patience, Transient, together
from embedstream.messages.records import Record

RESPONSE_BYTES = 8 << 20  # Kafka goes over this, and over a partition's share, to send one whole batch
_READ_UNCOMMITTED, _READ_COMMITTED = 0, 1
_LATEST, _EARLIEST = -1, -2


class Cursor:
    """A place in a partition, and what is fetched beyond it. A batch is decoded when its turn comes."""

    def __init__(self, topic: str, partition: int, offset: int) -> None:
        self.topic = topic
        self.partition = partition
        self.fetch_offset = offset
        self.buffered_bytes = 0
        self.out_of_range = False
        self._first_offset = offset  # a fetch returns whole batches, which may begin earlier
        self._batches: deque[bytes] = deque()
        self._records: deque[Record] = deque()

    @property
    def next_offset(self) -> int:
        """All before this is taken, or is no message: a marker, an aborted record or a gap."""
        record = self.peek()
        return self.fetch_offset if record is None else int(record.receipt[1])

    def feed(self, data: bytes, aborted: Sequence[tuple[int, int]]) -> None:
        batches, after = committed_batches(data, aborted)
        self._batches += batches
        self.buffered_bytes += sum(map(len, batches))
        self.fetch_offset = max(self.fetch_offset, after)

    def peek(self) -> Record | None:
        while self._batches and not self._records:
            batch = self._batches.popleft()
            self._records += decode_batch(batch, self.topic, self.partition, self._first_offset)
            self.buffered_bytes += sum(record.size + 1 for record in self._records) - len(batch)
            if self._records:
                self._first_offset = self._records[-1].receipt[1] + 1
        return self._records[0] if self._records else None

    def take(self, count: float, size: float = float("inf"), before: float = float("inf")) -> list[Record]:
        """Up to `count` records before an offset, ending with the one that reaches `size` bytes."""
        taken: list[Record] = []
        taken_bytes = 0
        while len(taken) < count and taken_bytes < size and (self._records or self.peek()):
            if self._records[0].receipt[1] >= before:
                break
            taken.append(self._records.popleft())
            taken_bytes += taken[-1].size
        self.buffered_bytes -= taken_bytes + len(taken)
        return taken

    def take_batches(self) -> list[bytes]:
        """For a reader that decodes for itself, and never calls `take` or `peek`."""
        batches, self._batches, self.buffered_bytes = list(self._batches), deque(), 0
        return batches


async def by_leader(cluster: Cluster, topic: str, partitions: Iterable[int]) -> dict[int, list[int]]:
    led = defaultdict(list)
    for partition in partitions:
        led[await cluster.leader(topic, partition)].append(partition)
    return led


async def starts(cluster: Cluster, topic: str, partitions: Iterable[int]) -> dict[int, int]:
    return await _list_offsets(cluster, topic, partitions, _EARLIEST, _READ_UNCOMMITTED)


async def ends(cluster: Cluster, topic: str, partitions: Iterable[int]) -> dict[int, int]:
    """The offset after all that is written, open transactions included."""
    return await _list_offsets(cluster, topic, partitions, _LATEST, _READ_UNCOMMITTED)


async def stable_ends(cluster: Cluster, topic: str, partitions: Iterable[int]) -> dict[int, int]:
    """How far a reader can get now: to the first open transaction."""
    return await _list_offsets(cluster, topic, partitions, _LATEST, _READ_COMMITTED)


async def _list_offsets(
    cluster: Cluster, topic: str, partitions: Iterable[int], which: int, isolation: int
) -> dict[int, int]:
    answers = await together(
        cluster.ask(node, OffsetRequest(-1, isolation, [(topic, [(partition, which) for partition in led])]))
        for node, led in (await by_leader(cluster, topic, partitions)).items()
    )
    offsets = {}
    for answer in answers:
        for partition, error, _, offset in answer.topics[0][1]:
            cluster.check(error, f"describe {topic}/{partition}")
            offsets[partition] = offset
    return offsets


async def fetch(
    cluster: Cluster, node: int, cursors: Sequence[Cursor], wait_seconds: float, partition_bytes: int
) -> None:
    """Feed cursors of one topic from their leader, or mark those that are out of range."""
    topic = cursors[0].topic
    wanted = [(cursor.partition, cursor.fetch_offset, partition_bytes) for cursor in cursors]
    request = FetchRequest(int(wait_seconds * 1000), 1, RESPONSE_BYTES, _READ_COMMITTED, [(topic, wanted)])
    answer = await cluster.ask(node, request, long_poll_seconds=wait_seconds)
    cluster.check(answer.error_code, f"read the topic {topic}")
    by_partition = {cursor.partition: cursor for cursor in cursors}
    failure = 0
    for _, partitions in answer.topics:
        for partition, error, *_, aborted, _, data in partitions:
            if error == Code.OFFSET_OUT_OF_RANGE:
                by_partition[partition].out_of_range = True
            elif error:
                failure = error
            elif data:
                by_partition[partition].feed(data, aborted or ())
    cluster.check(failure, f"read the topic {topic}")


async def advance(cluster: Cluster, cursors: Sequence[Cursor], wait_seconds: float) -> None:
    """Fetch once for cursors of one topic. One that retention has overtaken goes on from the start."""
    topic = cursors[0].topic
    by_partition = {cursor.partition: cursor for cursor in cursors}
    share = cluster.options.partition_fetch_bytes
    await together(
        fetch(cluster, node, [by_partition[partition] for partition in led], wait_seconds, share)
        for node, led in (await by_leader(cluster, topic, by_partition)).items()
    )
    for cursor in cursors:
        if cursor.out_of_range:
            cursor.out_of_range = False
            start = (await starts(cluster, topic, [cursor.partition]))[cursor.partition]
            if start <= cursor.fetch_offset:
                raise Transient(f"{topic}/{cursor.partition} has become shorter while it was read")
            cursor.fetch_offset = start


async def scan(
    cluster: Cluster, patience: Patience, topic: str, partition: int, start: int, end: int
) -> AsyncIterator[list[Record]]:
    cursor = Cursor(topic, partition, start)
    while cursor.fetch_offset < end:
        await patience.persist(partial(advance, cluster, [cursor], cluster.options.fetch_wait_seconds))
        while records := cursor.take(4096, RESPONSE_BYTES, before=end):
            yield records


async def newest(
    cluster: Cluster,
    patience: Patience,
    topic: str,
    partitions: int,
    count: int,
    wanted: Callable[[Record], bool] = lambda _: True,
) -> tuple[list[Record], dict[int, int]]:
    """A topic's last wanted records, oldest first; and the ends that they were looked for from."""
    first = await patience.persist(partial(starts, cluster, topic, range(partitions)))
    last = await patience.persist(partial(stable_ends, cluster, topic, range(partitions)))
    found: list[tuple[int, int, int, Record]] = []
    for partition in range(partitions):
        tail: list[Record] = []
        end, span = last[partition], count + 8
        while len(tail) < count and end > first[partition]:
            start = max(first[partition], end - span)
            earlier: deque[Record] = deque(maxlen=count - len(tail))
            async for records in scan(cluster, patience, topic, partition, start, end):
                earlier += filter(wanted, records)
            tail = [*earlier, *tail]
            end, span = start, 4 * span
        # Producers set timestamps, so one may fall; a partition's own order comes first.
        moment = 0
        for record in tail:
            moment = max(moment, record.timestamp_ms)
            found.append((moment, partition, record.receipt[1], record))
        found = sorted(found, key=lambda entry: entry[:3])[max(0, len(found) - count) :]
    return [entry[3] for entry in found], last
