"""Writes the results and commits the offsets of one assignment, at least once or exactly once.

The invariant is that a committed offset never passes a record whose results Kafka may not have. `_publish`
keeps this invariant by writing, waiting for acknowledgement, and only then committing. With exactly-once
delivery, the writes and the offsets are one transaction.

Batching. When a partition has something to commit, it registers a `Draft` and waits for a lock. A draft is a
function that builds the partition's part of a commit. The task that holds the lock commits for all the
waiting partitions, so the number of requests does not grow with the number of partitions. A draft is called
only when its commit starts, so the commit includes the outcomes that arrived during the wait.

Fencing. Two mechanisms keep a former owner out. Kafka rejects offsets that name an old generation of the
group. With exactly-once delivery, a new owner also initializes the transactional id of each of its
partitions, which aborts any transaction that was left open under that id.

Unknown results. Retriable errors are retried, but a request that got no answer may still have taken effect:

- If the request was part of a transaction, we do not know whether the transaction committed: it is "in
  doubt". Starting a new producer epoch forces the transaction to commit or abort, and the group's stored
  offsets then show which happened. We write again only if the transaction aborted. See `_resolve_doubt`.
- If the request was a plain offset commit (one outside a transaction), Kafka may apply it late, after a newer
  commit, and so overwrite the newer commit. See `repair`.

Methods raise NotOwner once the group has moved to a new generation.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from embedstream.brokers.kafka import client
from embedstream.brokers.kafka.client import (
    BatchTooLarge,
    Commit,
    Generation,
    Group,
    NotOwner,
    Producer,
    TransactionOverrun,
)
from embedstream.brokers.kafka.monitor import Monitor
from embedstream.brokers.kafka.plan import Plan
from embedstream.brokers.kafka.sizing import CommitSize
from embedstream.brokers.kafka.topics import WorkerTopics
from embedstream.errors import BrokerError

# Kafka stores a commit's offsets as one record batch, whose size is limited to about a megabyte.
MAX_OFFSETS_BYTES = 800_000
_OFFSET_BYTES = 600  # the most that one partition's offset takes, without its metadata
FENCES_AT_ONCE = 8
# A transaction may time out even though it holds the results of just one input message. We give up after this
# many such timeouts in a row. If a quota caused the timeout, we give up the first time.
MAX_OVERRUNS = 3


class ReopenPartition(Exception):
    """The partition must drop its in-flight records, and start again from the commit that Kafka has stored.

    This is raised when those records may no longer be the ones that come next after the committed offset, for
    example because a commit failed but may still have taken effect.
    """


@dataclass(frozen=True)
class PartitionCommit:
    """One partition's part of a commit: the records to write, and the offset to commit after them."""

    plan: Plan
    commit: Commit

    @property
    def offset_bytes(self) -> int:
        return _OFFSET_BYTES + len(self.commit.metadata)


# A function that builds one partition's part of a commit. Its argument is the number of bytes that still fit
# in the commit.
Draft = Callable[[int], PartitionCommit]


def transactional_id(group: Group, partition: int) -> str:
    """Returns a partition's transactional id.

    A worker uses one producer for all its partitions, with the id of the first partition assigned to it.
    """
    return f"{group.name}/{group.topic}/{partition}"


class Committer:
    def __init__(
        self,
        group: Group,
        generation: Generation,
        partitions: Sequence[int],
        topics: WorkerTopics,
        size: CommitSize,
        monitor: Monitor,
        *,
        transactional: bool,
    ) -> None:
        self._topics, self._monitor = topics, monitor
        self._group, self._generation, self._size = group, generation, size
        self._cluster, self._retry = group.cluster, group.cluster.retry
        self._transactional = transactional
        self._producer = Producer(
            self._cluster, transactional_id(group, partitions[0]) if self._transactional else None
        )
        self._unfenced = list(partitions[1:]) if self._transactional else []
        self._stored = client.SharedLookup(self._read_commits, self._retry)
        # The latest commit that we made or found in each open partition. If Kafka turns out to hold a commit
        # that we did not expect, the partition is removed from this dict, and must reopen.
        self._last: dict[int, Commit | None] = {}
        # The offsets of a transaction that may or may not have committed.
        self._in_doubt: dict[int, Commit] = {}
        self._unanswered: set[tuple[int, Commit]] = set()  # plain commits that Kafka may still apply
        self._waiting: dict[int, Draft] = {}
        self._done: dict[int, PartitionCommit] = {}
        self._lock = asyncio.Lock()  # the holder commits for all the waiting partitions
        self._ownership_lost = False
        self._overruns = 0

    async def open(self, partition: int) -> Commit | None:
        """Fences the previous owner, and only then reads and returns the partition's latest commit."""
        async with self._lock:
            await self._retry(self._fence_previous_owners)
        found = self._last[partition] = await self._stored(partition)
        return found

    async def commit(self, partition: int, draft: Draft) -> PartitionCommit:
        """Publishes and commits the `PartitionCommit` that `draft` builds, and returns it.

        `draft` is called when the partition's commit starts. If what it builds does not fit in that commit,
        `draft` is called again for a later commit.
        """
        self._waiting[partition] = draft
        try:
            await asyncio.sleep(0)  # let other partitions that woke at the same time register too
            async with self._lock:
                while partition in self._waiting:
                    await self._commit_waiting()
        finally:
            self._waiting.pop(partition, None)
        if partition not in self._done:
            raise ReopenPartition
        return self._done.pop(partition)

    async def release(self, amend: Callable[[str], str | None]) -> dict[int, Commit]:
        """Commits each partition's last offset again, with the metadata that `amend` returns.

        A partition is skipped if `amend` returns None. This may be called after `commit` was cancelled.
        """
        async with self._lock:
            if self._in_doubt:
                await self._retry(self._resolve_doubt)
            releases = [
                (partition, PartitionCommit(Plan(), Commit(last.offset, metadata)))
                for partition, last in self._last.items()
                if last and (metadata := amend(last.metadata))
            ]
            at_once = MAX_OFFSETS_BYTES // max((part.offset_bytes for _, part in releases), default=1)
            for start in range(0, len(releases), at_once):
                await self._publish(dict(releases[start : start + at_once]))
        return {partition: release.commit for partition, release in releases if partition in self._last}

    async def repair(self, *, has_left: bool = False) -> None:
        """Repeats our latest commit if Kafka applied an older, unanswered commit on top of it.

        This method makes one attempt. `has_left` says that we have left the group, so Kafka will apply no
        more of our late commits. In that case the repair is sent without a member id, so Kafka accepts it
        only if the group has no members.
        """
        if not self._unanswered:
            return
        async with self._lock:
            found = await self._group.committed(
                {partition for partition, _ in self._unanswered}, stable=False
            )
            late = [
                partition for partition, commit in found.items() if (partition, commit) in self._unanswered
            ]
            if overwritten := {n: last for n in late if (last := self._last.get(n)) and last != found[n]}:
                with contextlib.suppress(NotOwner):
                    await self._commit_offsets(
                        client.NO_MEMBER if has_left else self._generation, overwritten
                    )

    async def _commit_waiting(self) -> None:
        parts, errors_before = self._draft(), self._retry.failures
        size = sum(part.plan.size for part in parts.values())
        # `served` holds the partitions to remove from `_waiting` at the end, so that they are not drafted
        # again. By default that is every partition in this commit, even if the commit fails. A failed commit
        # may still have taken effect, so those partitions must reopen and read what Kafka has stored.
        served: Iterable[int] = parts
        try:
            if await self._output_was_recreated(parts):
                return
            await self._publish(parts)
        except BatchTooLarge as refusal:
            # After Kafka's refusal, we use a lower size limit for the topic. The partitions keep waiting, and
            # are drafted again within the new limit. But if a partition writes document state without a
            # transaction, some of that state may already be written. Such a partition stops waiting, reopens,
            # and reloads its state.
            served = [n for n, part in parts.items() if part.plan.states and not self._transactional]
            await client.Topics(self._cluster).reload_config(refusal.topic)
        except TransactionOverrun as overrun:
            # Blame the size of the results only if no request failed meanwhile. If a request did fail, an
            # outage may have used up the transaction's time.
            if self._retry.failures == errors_before:
                self._fail_if_one_input_overruns([part.plan for part in parts.values()], overrun)
            self._size.overran(size, overrun.written_bytes)
            served = ()
        else:
            self._done |= {n: part for n, part in parts.items() if n in self._last}
            if size:
                self._overruns = 0
                self._size.committed(size, self._producer.throttled_seconds)
        finally:
            for partition in served:
                self._waiting.pop(partition, None)

    async def _output_was_recreated(self, parts: Mapping[int, PartitionCommit]) -> bool:
        """Returns whether the output has been deleted and created again since any of the plans was made.

        A plan lists the records that one partition will write. If it was made before the output was
        recreated, it may skip an unchanged document that the new topic lacks. That partition must reopen.
        """
        plans = [part.plan for part in parts.values() if part.plan.size or part.plan.skips]
        if plans:
            await self._monitor.check_output(always=any(plan.skips for plan in plans))
        return any(plan.output_id != self._topics.output.id for plan in plans)

    def _draft(self) -> dict[int, PartitionCommit]:
        """Builds the waiting partitions' parts, longest wait first, until the commit is full."""
        parts: dict[int, PartitionCommit] = {}
        capacity, offsets_capacity = self._size.bytes, MAX_OFFSETS_BYTES
        for partition, draft in list(self._waiting.items()):
            part = draft(capacity)
            offsets_capacity -= part.offset_bytes
            if (part.plan.size > capacity or offsets_capacity < 0) and parts:
                break
            parts[partition] = part
            if (capacity := capacity - part.plan.size) <= 0:
                break
        return parts

    async def _publish(self, parts: Mapping[int, PartitionCommit]) -> None:
        """Writes the records, waits for Kafka to acknowledge them, and then commits the offsets."""
        commits = {partition: part.commit for partition, part in parts.items()}
        unconfirmed = _merge_stages(part.plan for part in parts.values())

        async def attempt() -> None:
            nonlocal commits, unconfirmed
            if self._transactional:
                # 1. Find out how any earlier attempt ended. Skip the partitions that it committed. For the
                # other partitions Kafka has aborted the writes, so all their records must be written again.
                await self._resolve_doubt()
                commits = {n: commit for n, commit in commits.items() if self._last.get(n, commit) != commit}
                if not commits:
                    return
                unconfirmed = _merge_stages(parts[n].plan for n in commits)
            # A topic that has been recreated may lack a partition that we write to, so that no attempt could
            # succeed. The input partitions then reopen, and make new plans.
            if any(number >= topic.partitions for stage in unconfirmed for topic, number in stage):
                self._last = {n: commit for n, commit in self._last.items() if n not in commits}
                return
            if self._transactional:
                self._in_doubt = commits
            # 2. Write the records, one stage at a time (see `_merge_stages`). `write` returns once every
            # in-sync replica has the records.
            while unconfirmed:
                await self._producer.write(unconfirmed[0])
                del unconfirmed[0]
                if not unconfirmed:
                    self._monitor.note_written()
            # 3. Commit. With exactly-once delivery, even offsets without records go in a transaction, because
            # a delayed plain commit could overwrite the offsets of a later transaction.
            if self._transactional:
                await self._producer.add_offsets(self._group, self._generation, commits)
                await self._producer.commit_transaction()
                self._last, self._in_doubt = self._last | commits, {}
            else:
                self._last |= commits
                await self._commit_offsets(self._generation, commits)

        if self._ownership_lost:
            raise NotOwner
        try:
            await self._retry(attempt)
        except NotOwner:
            self._ownership_lost = True
            if self._in_doubt:  # abort, so that consumers need not wait for the transaction's timeout
                with contextlib.suppress(client.RetriableError):
                    await self._producer.abort_transaction()
            raise

    async def _commit_offsets(self, generation: Generation, commits: Mapping[int, Commit]) -> None:
        try:
            await self._group.commit(generation, commits)
        except (client.RetriableError, asyncio.CancelledError):
            self._unanswered.update(commits.items())
            raise

    async def _read_commits(self, partitions: Sequence[int]) -> dict[int, Commit | None]:
        found = await self._group.committed(partitions, stable=True)
        return {partition: found.get(partition) for partition in partitions}

    async def _fence_previous_owners(self) -> None:
        await self._resolve_doubt()
        while batch := self._unfenced[:FENCES_AT_ONCE]:
            # Starting a producer under a partition's transactional id fences whoever uses that id now. This
            # loop can be long, and the partitions may be reassigned meanwhile. So we confirm that they are
            # still ours before each batch, or we could fence their new owner.
            await self._confirm_ownership()
            await client.gather(
                Producer(self._cluster, transactional_id(self._group, n)).start() for n in batch
            )
            del self._unfenced[:FENCES_AT_ONCE]

    async def _resolve_doubt(self) -> None:
        """Starts the producer if needed, and finds out whether an in-doubt transaction committed.

        The new producer epoch ends the old transaction, and the stored offsets then show how it ended. If
        Kafka holds our previous commit, the transaction aborted. If Kafka holds the commit that was in doubt,
        the transaction committed. If Kafka holds anything else, the partition is removed from `_last`, which
        makes it reopen.
        """
        if not self._producer.usable:
            # Confirm ownership first: a former owner that started a producer would fence the current owner.
            await self._confirm_ownership()
            await self._producer.start()
        if self._in_doubt:
            for partition, found in (await self._read_commits(list(self._in_doubt))).items():
                if found in (self._last.pop(partition, None), self._in_doubt[partition]):
                    self._last[partition] = found
            self._in_doubt = {}

    async def _confirm_ownership(self) -> None:
        if self._ownership_lost:
            raise NotOwner
        try:
            await self._group.confirm(self._generation)
        except NotOwner:
            self._ownership_lost = True
            raise

    def _fail_if_one_input_overruns(self, plans: Sequence[Plan], overrun: TransactionOverrun) -> None:
        """Raises BrokerError if a single input's results cannot be written within the transaction timeout.

        The input is not dead-lettered, because it would succeed with a longer timeout or a higher quota.
        """
        sources = [source for plan in plans for source in plan.sources]
        self._overruns = self._overruns + 1 if len(sources) == 1 else 0
        if self._overruns >= (1 if overrun.by_quota else MAX_OVERRUNS):
            size, limit = sum(plan.size for plan in plans), self._cluster.options.transaction_seconds
            # Estimate the time for all the bytes from the time that the written bytes took. Kafka averages a
            # quota over a time window, so a producer that was idle can send a whole window's worth of bytes
            # without delay. The written bytes may have had that head start, but the remaining bytes will not
            # have it. So we add the window's length to the measured time.
            needed = (overrun.seconds + client.WINDOW_SECONDS) * size / (overrun.written_bytes or size)
            quota = f"Kafka's {client.QUOTA_NAMES[client.PRODUCE]} quota"
            or_quota = ", raise the quota," if overrun.by_quota else ""
            raise BrokerError(
                f"The results of {sources[0]} take {size:,} bytes, which "
                f"{quota if overrun.by_quota else 'the link to Kafka'} does not let through within one "
                f"transaction of {limit:g} s. Nothing is lost.\n"
                f"Give --kafka-option transaction.timeout.ms={1000 * math.ceil(2 * needed)} (the broker's "
                f"transaction.max.timeout.ms must allow it){or_quota} "
                "or use --delivery at-least-once."
            )


def _merge_stages(plans: Iterable[Plan]) -> list[client.WriteSet]:
    """Combines the first stage of every plan into one write, the second stages into the next, and so on.

    A stage is a set of records that Kafka must acknowledge before the plan's next set is sent (see plan.py).
    """
    stages: defaultdict[int, dict[client.TopicPartition, list[bytes]]] = defaultdict(dict)
    for plan in plans:
        for number, stage in enumerate(plan.stages):
            for destination, bodies in stage.items():
                stages[number].setdefault(destination, []).extend(bodies)
    return list(stages.values())
