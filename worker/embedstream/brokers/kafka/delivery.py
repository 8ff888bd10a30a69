"""The order of writes and commits for one partition. Methods ride out transient faults.

They raise NotOwner once the group has moved on, and TooLarge when a plan must be made again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from embedstream.brokers.kafka.cluster import Cluster
from embedstream.brokers.kafka.faults import Patience
from embedstream.brokers.kafka.group import Commit, Generation, Group
from embedstream.brokers.kafka.producer import Parcel, Producer


class Overtaken(Exception):
    """What is in flight no longer follows from the committed offset. Start again from there."""


def transactional_id(group: Group, partition: int) -> str:
    """One for each partition, so that a new owner fences the last, whoever that was."""
    return f"{group.name}/{group.topic}/{partition}"


class Delivery(ABC):
    _producer: Producer

    def __init__(self, patience: Patience, group: Group, partition: int, generation: Generation) -> None:
        self.last: Commit | None = None  # the latest commit that is known to be right
        self._patience = patience
        self._group = group
        self._partition = partition
        self._generation = generation

    async def open(self) -> Commit | None:
        self.last = await self._patience.persist(self._take_over)
        return self.last

    @abstractmethod
    async def publish(self, stages: Sequence[Parcel], commit: Commit) -> None:
        """Return once the stages and the commit are durable."""

    @abstractmethod
    async def release(self, amend: Callable[[str], str]) -> None:
        """Rewrite the last commit's metadata, and leave its offset. May follow a cancelled `publish`."""

    async def _take_over(self) -> Commit | None:
        # A former owner that started a producer unasked would fence the present one, and so on in turn.
        await self._group.confirm(self._generation)
        await self._producer.start()
        self._producer.usable = False
        found = await self._group.committed([self._partition], stable=True)
        self._producer.usable = True
        return found.get(self._partition)


class AtLeastOnce(Delivery):
    def __init__(
        self, cluster: Cluster, patience: Patience, group: Group, partition: int, generation: Generation
    ) -> None:
        super().__init__(patience, group, partition, generation)
        self._producer = Producer(cluster, patience)

    async def publish(self, stages: Sequence[Parcel], commit: Commit) -> None:
        for stage in stages:
            await self._patience.persist(partial(self._producer.write, stage))
        self.last = commit
        await self._patience.persist(partial(self._group.commit, self._generation, self._partition, commit))

    async def release(self, amend: Callable[[str], str]) -> None:
        if self.last:
            await self.publish((), Commit(self.last.offset, amend(self.last.metadata)))


class ExactlyOnce(Delivery):
    """Even a commit with no output is a transaction: a plain one, delayed, could move the offset back."""

    def __init__(
        self, cluster: Cluster, patience: Patience, group: Group, partition: int, generation: Generation
    ) -> None:
        super().__init__(patience, group, partition, generation)
        self._producer = Producer(cluster, patience, transactional_id(group, partition))
        self._in_doubt: Commit | None = None

    async def publish(self, stages: Sequence[Parcel], commit: Commit) -> None:
        async def attempt() -> None:
            await self._resolve_doubt()
            if self.last != commit:
                await self._transact(stages[0] if stages else {}, commit)

        await self._patience.persist(attempt)

    async def release(self, amend: Callable[[str], str]) -> None:
        async def attempt() -> None:
            await self._resolve_doubt()
            if self.last and (metadata := amend(self.last.metadata)) != self.last.metadata:
                await self._transact({}, Commit(self.last.offset, metadata))

        await self._patience.persist(attempt)

    async def _transact(self, parcel: Parcel, commit: Commit) -> None:
        self._in_doubt = commit
        await self._producer.transact(parcel, (self._group, self._partition, commit))
        self.last, self._in_doubt = commit, None

    async def _resolve_doubt(self) -> None:
        """Only the offset, read back behind a new epoch, tells whether a transaction took."""
        if not self._producer.usable:
            found = await self._take_over()
            if found != self.last and (found is None or found != self._in_doubt):
                self._producer.usable = False
                raise Overtaken
            self.last, self._in_doubt = found, None
