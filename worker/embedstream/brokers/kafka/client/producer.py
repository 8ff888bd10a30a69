"""An idempotent or transactional producer. Each `write` sends a set of records, and buffers nothing.

A write proceeds in rounds. Each round sends one batch for each partition, and retries until all those batches
are acknowledged. Each partition has only one batch in flight at a time. So even if requests overtake each
other, every partition's records stay in order. A request holds at most MAX_REQUEST_BYTES, except that a batch
larger than that is sent in a request of its own.

When a request gets no answer, we do not know whether it took effect. A batch of records is then simply sent
again, since Kafka recognizes a duplicate by its sequence number. Other requests, such as EndTxn, have no
sequence number, so we do not send them again. Instead `Producer.usable` stays false, and the caller must
start the producer again. Starting again gives the producer a new epoch, so Kafka rejects any of the
producer's old requests that are still on the way. Without the new epoch, a late EndTxn would end the next
transaction, and a late offset commit would move the group backwards.

When a transaction first writes to a partition, the node verifies the write with the transaction coordinator.
If two requests await verification at the same time, the node fails one of them. So a transaction's first
round has small batches that all fit in one request. We send a node several requests in parallel only when the
transaction has already written to every partition in those requests.
"""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from aiokafka.protocol import transaction

from embedstream.retry import ExponentialBackoff

from .batches import encode_batch, pack
from .cluster import TRANSACTION, Cluster
from .errors import PRODUCER_LOST, Code, Disconnected, RetriableError, gather, refusal
from .group import Commit, Generation, Group
from .patches import Produce
from .requests import FencedTxnOffsetCommit, metadata_request
from .topics import MAX_REQUEST_BYTES, Topic

log = logging.getLogger(__name__)

TopicPartition = tuple[Topic, int]
WriteSet = Mapping[TopicPartition, Sequence[bytes]]  # record bodies, in order
_Batches = dict[TopicPartition, tuple[bytes, int]]  # each encoded batch, and its number of records

ROUND_BYTES = 8 << 20
MAX_PARALLEL_REQUESTS = 4  # to one node; each request needs its own connection
# If a node closes the connection this many times in a row when we send it the same large batch, we conclude
# that the request exceeds the node's size limit.
MAX_DISCONNECTS = 5
SEQUENCES = 2**31  # sequence numbers wrap to 0 here, as Kafka expects
_ALL_REPLICAS = -1
_NO_PRODUCER_ID = (-1, -1)
# The size that a transaction's first round aims for, so that the round fits in one request. We size that
# round's batches by counting records rather than bytes. Records differ in size, so we leave a margin.
_FIRST_ROUND_BYTES = MAX_REQUEST_BYTES * 0.9
_ENTRY_BYTES = 14  # a request's overhead for each batch, apart from the topic's name
# No more batches are sent once this fraction of the transaction timeout has passed. The remaining time is for
# the last write to finish, and for the commit.
_WRITING_SHARE = 0.8


class BatchTooLarge(Exception):
    """Kafka rejected a batch as too large. `topic` has lowered its limits, so plan the writes again."""

    def __init__(self, topic: Topic) -> None:
        self.topic = topic


class TransactionOverrun(Exception):
    """The writes cannot finish before the transaction times out.

    The caller must start the producer again, which aborts the transaction.
    """

    def __init__(self, written_bytes: int, seconds: float, *, by_quota: bool) -> None:
        self.written_bytes = written_bytes
        self.seconds = seconds  # the time that those bytes took, including the throttling that they caused
        self.by_quota = by_quota


class _WriteThrottled(RetriableError):
    """A write was rejected with POLICY_VIOLATION, which we treat as throttling.

    Azure Event Hubs gives that answer if throttling would delay the write beyond the request's timeout.
    """

    advice = "On Event Hubs, add throughput units. On another service, ask which rule forbids the write."


class _ProducerLost(Exception):
    """Resending the batch cannot help, because the producer must be started again."""


class Producer:
    def __init__(self, cluster: Cluster, transactional_id: str | None = None) -> None:
        self.usable = False
        self.throttled_seconds = 0.0  # the wait that a quota has imposed for the latest `write`
        self._cluster = cluster
        self._txn_id = transactional_id
        self._identity = _NO_PRODUCER_ID  # producer id and epoch
        self._opened_at = math.inf  # when the current transaction began
        self._written_bytes = 0
        self._unverified: set[TopicPartition] = set()  # added to the transaction, and not yet written to
        # Counts how many times in a row the node has closed the connection when we sent a batch. Only the
        # current round's batches that exceed MAX_REQUEST_BYTES are counted.
        self._disconnects: Counter[TopicPartition] = Counter()
        self._sequences: defaultdict[tuple[str, int], int] = defaultdict(int)

    async def start(self) -> None:
        """Gets a producer id and a new epoch from Kafka.

        With a transactional id, this also fences the earlier producers that used the id, and ends any
        transaction that they left open.
        """
        self.usable = False
        timeout_ms = int(self._cluster.options.transaction_seconds * 1000)
        request = transaction.InitProducerIdRequest(self._txn_id, timeout_ms)
        if self._txn_id is None and not self._cluster.supports(request):
            # This broker issues no producer ids. We can still write, but not idempotently: a batch that is
            # sent again may be written twice.
            self.usable = True
            return
        if self._txn_id is None:
            response = await self._cluster.send_to_any(request)
            self._cluster.check(response.error_code, "start an idempotent producer")
        else:
            response = await self._coordinate(request, f"use the transactional id {self._txn_id}")
        self._identity = (response.producer_id, response.producer_epoch)
        self._sequences.clear()
        self.usable = True

    async def write(self, writes: WriteSet) -> None:
        """Returns when every in-sync replica has all the records.

        With a transactional id, this opens a transaction, which the caller must then commit.
        """
        if not (self.usable or self._txn_id):
            await self.start()
        self.throttled_seconds = self._written_bytes = 0
        if self._txn_id and (wait := self._cluster.write_wait_seconds(self._cluster.nodes)):
            self._cluster.retry.expect_wait(wait)
            await asyncio.sleep(wait)  # wait before the transaction's timeout starts to run
        self.usable = False
        if self._txn_id:
            self._opened_at = time.monotonic()
            await self._add_partitions(writes)
        try:
            await self._write(writes)
        except _ProducerLost as lost:
            self._check_deadline()
            raise RetriableError(*lost.args) from None
        self._check_deadline()
        self.usable = not self._txn_id

    async def add_offsets(self, group: Group, generation: Generation, commits: Mapping[int, Commit]) -> None:
        """Adds the group's offsets to the open transaction.

        Call this only after `write` has returned, because a node can verify only one of a transaction's
        requests at a time.
        """
        self.usable = False
        add_group = transaction.AddOffsetsToTxnRequest(self._txn_id, *self._identity, group.name)
        await self._coordinate(add_group, f"commit {group.topic} for the group {group.name}")
        offsets = [(partition, offset, -1, metadata) for partition, (offset, metadata) in commits.items()]
        member = (*generation, self._cluster.options.instance_id)
        request = FencedTxnOffsetCommit(
            self._txn_id, group.name, *self._identity, *member, [(group.topic, offsets)]
        )
        group.check_commit(await group.send(request))

    async def commit_transaction(self) -> None:
        """Commits the records and the offsets atomically. After an error, the outcome is unknown."""
        self.usable = False
        request = transaction.EndTxnRequest(self._txn_id, *self._identity, True)
        await self._coordinate(request, "commit a transaction")
        self.usable = True

    async def abort_transaction(self) -> None:
        """Asks Kafka to abort the open transaction, and ignores the result.

        Unlike `start`, this cannot fence a newer producer that has taken over the transactional id.
        """
        self.usable = False
        request = transaction.EndTxnRequest(self._txn_id, *self._identity, False)
        await self._cluster.send_to_coordinator(TRANSACTION, self._txn_id or "", request)

    async def check_permission(self) -> None:
        """Raises BrokerError if this user may not use the transactional id.

        Starting the producer would test the permission too, but would fence any running worker that uses the
        id. So we ask Kafka to abort a transaction on behalf of a producer that does not exist. Kafka checks
        the permission before it looks for the producer, so we get our answer without fencing anyone.
        """
        name = self._txn_id or ""
        request = transaction.EndTxnRequest(name, -1, 0, False)
        response = await self._cluster.send_to_coordinator(TRANSACTION, name, request)
        if response.error_code == Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            raise refusal(response.error_code, f"use the transactional id {name}")

    async def _add_partitions(self, writes: WriteSet) -> None:
        wanted = defaultdict(list)
        for topic, partition in writes:
            wanted[topic.name].append(partition)

        def first_error(response: Any) -> int:
            for name, partitions in response.errors:
                for _, error in partitions:
                    if error == Code.TOPIC_AUTHORIZATION_FAILED:
                        raise refusal(error, f"write to the topic {name}")
            errors = [error for _, partitions in response.errors for _, error in partitions if error]
            return int(min(errors, key=lambda error: error == Code.OPERATION_NOT_ATTEMPTED, default=0))

        request = transaction.AddPartitionsToTxnRequest(self._txn_id, *self._identity, list(wanted.items()))
        await self._coordinate(request, f"open the transaction {self._txn_id}", first_error)

    def _check_deadline(self, share: float = 1, wait: float = 0) -> None:
        """Raises if the transaction will have used more than `share` of its timeout after `wait` seconds."""
        seconds, limit = time.monotonic() + wait - self._opened_at, self._cluster.options.transaction_seconds
        if seconds > share * limit:
            raise TransactionOverrun(
                self._written_bytes, seconds, by_quota=self.throttled_seconds > limit / 2
            )

    async def _coordinate(
        self, request: Any, action: str, error_of: Callable[[Any], int] = lambda response: response.error_code
    ) -> Any:
        """Sends a request to the transaction coordinator, and raises for the error code in the response."""
        assert self._txn_id is not None
        deadline = time.monotonic() + self._cluster.options.request_seconds
        backoff = ExponentialBackoff(0.001, 0.05)
        while True:
            response = await self._cluster.send_to_coordinator(TRANSACTION, self._txn_id, request)
            error = error_of(response)
            # CONCURRENT_TRANSACTIONS means that the previous transaction's markers are still being written.
            # The request was not carried out, so it is safe to send again.
            if error != Code.CONCURRENT_TRANSACTIONS or time.monotonic() > deadline:
                self._cluster.check(error, action)
                return response
            await asyncio.sleep(backoff.next_delay())

    async def _write(self, writes: WriteSet) -> None:
        """Writes in rounds of one batch for each partition, which keeps each partition's order."""
        self._unverified = set(writes) if self._txn_id else set()
        total = sum(sum(map(len, bodies)) for bodies in writes.values()) if len(self._unverified) > 1 else 0
        first_share = _FIRST_ROUND_BYTES / total if total > MAX_REQUEST_BYTES else 1
        pending = {target: self._pack(target[0], bodies, first_share) for target, bodies in writes.items()}
        while pending:
            unsent: _Batches = {}
            size = 0
            for target in list(pending):
                if (bodies := next(pending[target], None)) is None:
                    del pending[target]
                    continue
                unsent[target] = (self._encode(target, bodies), len(bodies))
                size += len(unsent[target][0])
                if size >= ROUND_BYTES:
                    break
            if unsent:
                self._disconnects.clear()
                await self._cluster.retry(self._send_round, unsent)

    def _pack(self, topic: Topic, bodies: Sequence[bytes], first_share: float) -> Iterator[Sequence[bytes]]:
        """Splits one partition's record bodies into batches, and yields the bodies of each batch.

        `first_share` is a fraction. The first batch holds at most that fraction of the bodies, but always at
        least one body.
        """
        limit = min(self._cluster.options.batch_bytes, topic.batch_bytes)
        first = next(pack(bodies[: max(1, int(len(bodies) * first_share))], limit), ())
        if first:
            yield first
        yield from pack(bodies[len(first) :], limit)

    def _encode(self, target: TopicPartition, bodies: Sequence[bytes]) -> bytes:
        key = (target[0].name, target[1])
        sequence = self._sequences[key]
        self._sequences[key] = (sequence + len(bodies)) % SEQUENCES
        return encode_batch(
            bodies,
            timestamp_ms=int(time.time() * 1000),
            producer=self._identity,
            sequence=-1 if self._identity == _NO_PRODUCER_ID else sequence,
            transactional=self._txn_id is not None,
            codec=self._cluster.options.codec,
        )

    async def _send_round(self, unsent: _Batches) -> None:
        """Sends the batches in `unsent`.

        Each acknowledged batch is removed from `unsent`, so that a retry does not send that batch again.
        """
        while unsent:
            by_node = defaultdict(list)
            for topic, partition in unsent:
                if partition >= topic.partitions:  # The topic has been recreated with fewer partitions.
                    raise _ProducerLost(f"The topic {topic.name} no longer has the partition {partition}")
                by_node[await self._cluster.leader(topic.name, partition)].append((topic, partition))
            self._check_deadline(_WRITING_SHARE, self._cluster.write_wait_seconds(by_node))
            await gather(self._send_to_node(node, targets, unsent) for node, targets in by_node.items())
            self.throttled_seconds += self._cluster.write_wait_seconds(by_node)

    async def _send_to_node(self, node: int, targets: Sequence[TopicPartition], unsent: _Batches) -> None:
        """Sends one request to the node, or up to MAX_PARALLEL_REQUESTS if no target awaits verification.

        The batches that do not fit in those requests stay in `unsent`, and `_send_round` sends them next.
        """
        at_once = MAX_PARALLEL_REQUESTS if self._unverified.isdisjoint(targets) else 1
        requests = _split_into_requests(targets, unsent)[:at_once]
        if len(requests) == 1:
            return await self._send(node, requests[0], unsent)
        # If one request fails, still wait for the others instead of cancelling them. The node could carry out
        # a cancelled request anyway, and could even do so after one of our later requests.
        sends = (self._send(node, each, unsent) for each in requests)
        for failure in await asyncio.gather(*sends, return_exceptions=True):
            if failure:
                raise failure
        return None

    async def _send(self, node: int, targets: Sequence[TopicPartition], unsent: _Batches) -> None:
        topics = {topic.name: topic for topic, _ in targets}
        batches = defaultdict(list)
        for topic, partition in targets:
            batches[topic.name].append((partition, unsent[topic, partition][0]))
        timeout_ms = int(self._cluster.options.request_seconds * 1000)
        request = Produce(self._txn_id, _ALL_REPLICAS, timeout_ms, list(batches.items()))
        try:
            response = await self._cluster.send(node, request)
        except RetriableError as failure:
            await self._check_request_size(node, targets[0], unsent, failure)
            raise
        failures = []
        for name, partitions in response.topics:
            for partition, error, *_ in partitions:
                if error in (0, Code.DUPLICATE_SEQUENCE_NUMBER):
                    self._written_bytes += len(unsent.pop((topics[name], partition))[0])
                    self._unverified.discard((topics[name], partition))
                else:
                    failures.append((topics[name], partition, error))
        for topic, partition, error in failures:
            if error in (Code.MESSAGE_TOO_LARGE, Code.RECORD_LIST_TOO_LARGE):
                batch, records = unsent[topic, partition]
                topic.lower_message_limit(len(batch), records)
                raise BatchTooLarge(topic)
            if error in PRODUCER_LOST:
                raise _ProducerLost(str(refusal(error, f"write to the topic {topic.name}")))
        for topic, _, error in failures:
            if error == Code.POLICY_VIOLATION:
                # Record the rejection as throttling that lasted one request timeout. After throttling, the
                # next commit is made smaller.
                self.throttled_seconds = max(self.throttled_seconds, self._cluster.options.request_seconds)
                raise _WriteThrottled(f"Kafka refused to write to the topic {topic.name} (POLICY_VIOLATION)")
            self._cluster.check(error, f"write to the topic {topic.name}")

    async def _check_request_size(
        self, node: int, target: TopicPartition, unsent: _Batches, error: RetriableError
    ) -> None:
        """Raises BatchTooLarge if the node keeps disconnecting on an oversized batch, but is otherwise up."""
        topic, (batch, records) = target[0], unsent[target]
        count = self._disconnects.pop(target, 0) + 1  # any other outcome starts the count again
        if len(batch) <= MAX_REQUEST_BYTES or not isinstance(error, Disconnected):
            return
        await self._cluster.send(node, metadata_request([]))
        self._disconnects[target] = count
        if count >= MAX_DISCONNECTS:
            topic.lower_request_limit(len(batch), records)
            log.warning(
                "%s each time that it was sent a batch of %d bytes, so its limit on a request "
                "(socket.request.max.bytes) must be lower. Assuming that %s accepts %d bytes a message",
                *(error, len(batch), topic.name, topic.max_bytes),
            )
            raise BatchTooLarge(topic)


def _split_into_requests(targets: Sequence[TopicPartition], batches: _Batches) -> list[list[TopicPartition]]:
    """Puts each batch into the first request where it fits. An oversized batch gets its own request."""
    requests: list[list[TopicPartition]] = []
    free_bytes: list[int] = []
    for target in targets:
        size = len(batches[target][0]) + len(target[0].name) + _ENTRY_BYTES
        index = next((index for index, free in enumerate(free_bytes) if size <= free), len(free_bytes))
        if index == len(free_bytes):
            requests.append([])
            free_bytes.append(MAX_REQUEST_BYTES)
        requests[index].append(target)
        free_bytes[index] -= size
    return requests
