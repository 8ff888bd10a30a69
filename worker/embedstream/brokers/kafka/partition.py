"""One owned partition: records go from its cursor to its ledger, and each finished prefix is published."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from embedstream.brokers.base import Listener
from embedstream.brokers.in_flight import InFlight
from embedstream.brokers.kafka import reading
from embedstream.brokers.kafka.attempts import Attempts
from embedstream.brokers.kafka.cluster import Cluster
from embedstream.brokers.kafka.delivery import AtLeastOnce, ExactlyOnce, Overtaken
from embedstream.brokers.kafka.faults import Patience
from embedstream.brokers.kafka.group import Commit, Generation, Group, NotOwner, Standing
from embedstream.brokers.kafka.ledger import Ledger
from embedstream.brokers.kafka.plan import Planner
from embedstream.brokers.kafka.prefetch import Prefetcher
from embedstream.brokers.kafka.producer import TooLarge
from embedstream.brokers.kafka.state import Documents, load_documents
from embedstream.brokers.kafka.topics import Layout, Topics
from embedstream.errors import BadMessage, BrokerError, Reason
from embedstream.messages.records import Outcome, Record
from embedstream.settings import Settings
from embedstream.telemetry import metrics

log = logging.getLogger(__name__)

PLAN_RECORDS = 4096
_PUBLISH_SECONDS = metrics.STAGE_SECONDS.labels("publish")


@dataclass(frozen=True)
class Shared:
    """What all of a worker's partitions use."""

    settings: Settings
    owner: str  # names this process in commit metadata
    cluster: Cluster
    patience: Patience
    group: Group
    layout: Layout
    planner: Planner
    prefetcher: Prefetcher
    in_flight: InFlight
    listener: Listener
    on_change: Callable[[], None]  # there may be records to hand out, or room for them


@dataclass(frozen=True)
class Memory:
    """A released partition's documents. They hold for as long as that commit is the latest."""

    commit: Commit
    documents: Documents


class Partition:
    def __init__(self, shared: Shared, index: int, generation: Generation, memory: Memory | None) -> None:
        self.index = index
        self.ledger = Ledger()
        self.documents: Documents | None = None
        self.attempts = Attempts()
        self._shared = shared
        self._name = f"{shared.settings.input}/{index}"
        self._memory = memory
        kind = ExactlyOnce if shared.settings.exactly_once else AtLeastOnce
        self._delivery = kind(shared.cluster, shared.patience, shared.group, index, generation)
        self._cursor: reading.Cursor | None = None  # only while the partition is open
        self._offset = 0  # committed
        self._attempt_wanted = False
        self._publishing = False
        self._stirred = asyncio.Event()
        self._at_rest = asyncio.Event()
        self._at_rest.set()

    @property
    def has_records(self) -> bool:
        return self._cursor is not None and self._cursor.peek() is not None

    @property
    def wants_solitude(self) -> bool:
        """Whether a suspect is waiting to run alone, or is running."""
        return self.attempts.alone and (bool(self.ledger) or self.has_records)

    @property
    def attempt_begun(self) -> bool:
        return self._attempt_wanted or self.attempts.running

    def take(self, count: int, size: float) -> list[Record]:
        if self._cursor is None or self.attempts.alone:
            return []
        window = self.attempts.window
        return self._admit(self._cursor.take(count, size, self._offset + window if window else float("inf")))

    def take_suspect(self) -> list[Record]:
        """Call with nothing in flight. The suspect comes once its attempt is on record."""
        assert self._cursor is not None
        if self._cursor.next_offset == self._offset:
            if self.attempts.guilty:
                self._blame(self._admit(self._cursor.take(1))[0])
            elif self.attempts.running:
                return self._admit(self._cursor.take(1))
            else:
                self._attempt_wanted = True
        self.stir()
        return []

    def stir(self) -> None:
        self._stirred.set()

    async def run(self) -> None:
        """Until cancelled, or until the group has moved on."""
        with contextlib.suppress(NotOwner):
            while True:
                with contextlib.suppress(Overtaken):
                    await self._open()
                    await self._serve()
                self.drop()
        self.drop()

    async def rest(self) -> None:
        """Return once nothing is in flight."""
        await self._at_rest.wait()

    def drop(self) -> None:
        if self._cursor:
            self._shared.prefetcher.discard(self._cursor)
        self._cursor, self._attempt_wanted = None, False
        if records := self.ledger.remove(len(self.ledger)):
            for record in records:
                record.dropped = True
            self._shared.in_flight.release(records)
            self._shared.listener.dropped(records)
        self._at_rest.set()
        self._shared.on_change()

    async def release(self) -> Memory | None:
        """Clear our note, so that no record is suspected. Call once `run` has ended."""

        def amend(metadata: str) -> str:
            found = Attempts.decode(metadata)
            return found.released().encode() if found.owner == self._shared.owner else metadata

        if self._delivery.last is None and not self.attempts.held:
            return None
        # What stopped the worker may well stop this too, and has been reported.
        with contextlib.suppress(NotOwner, Overtaken, BrokerError):
            await self._delivery.release(amend)
            if self._delivery.last and self.documents and not self._publishing:
                return Memory(self._delivery.last, self.documents)
        return None

    def _admit(self, records: list[Record]) -> list[Record]:
        if records:
            self.ledger.add(records)
            self._shared.in_flight.take(records)
            self._shared.prefetcher.wake()
            self._at_rest.clear()
        return records

    def _blame(self, record: Record) -> None:
        detail = f"{self.attempts.deaths} workers died while each ran this message alone"
        log.warning("%s becomes a dead letter: %s", record.source, detail)
        self.ledger.settle(Outcome.dead_letter(record, BadMessage(Reason.CRASHED_WORKER, detail)))

    async def _open(self) -> None:
        shared = self._shared
        self.documents = None
        found = await self._delivery.open()
        memory, self._memory = self._memory, None
        if memory and memory.commit == found:
            self.documents = memory.documents
        elif state := shared.layout.state:
            del memory
            self.documents = await load_documents(shared.cluster, shared.patience, state.name, self.index)

        standing = await shared.patience.persist(partial(self._standing, found.offset if found else None))
        before = Attempts.decode(found.metadata if found else "")
        offset = standing.position
        if found and found.offset != offset:
            before = Attempts()
            self._report_loss(found.offset, standing)
        self.attempts = before.taken_over(shared.owner, offset, standing.end, shared.settings.max_in_flight)
        if self.attempts.alone:
            log.warning(
                "Workers have died on %s: running offsets %d to %d one at a time",
                self._name,
                offset,
                self.attempts.until - 1,
            )
        await self._delivery.publish((), Commit(offset, self.attempts.encode()))
        self._offset, self._publishing = offset, False
        self._cursor = reading.Cursor(shared.settings.input, self.index, offset)
        shared.prefetcher.add(self._cursor, self._fetched)

    def _fetched(self) -> None:
        self._shared.on_change()
        if self._cursor and (self._cursor.out_of_range or not self.has_records):
            self.stir()

    async def _serve(self) -> None:
        assert self._cursor is not None
        cursor = self._cursor
        while True:
            self._stirred.clear()
            if cursor.out_of_range:
                await self._find_range(cursor)
            finished = self.ledger.finished(PLAN_RECORDS)
            # With nothing in flight, the commit still has to pass markers and gaps.
            if finished or (not self.ledger and cursor.next_offset != self._offset):
                await self._publish(finished, cursor)
            elif self._attempt_wanted:
                started = self.attempts.started()
                await self._delivery.publish((), Commit(self._offset, started.encode()))
                self.attempts, self._attempt_wanted = started, False
                self._shared.on_change()
            else:
                await self._stirred.wait()

    async def _publish(self, finished: list[Outcome], cursor: reading.Cursor) -> None:
        shared, began = self._shared, time.perf_counter()
        plan = shared.planner.plan(self.index, finished, self.documents)
        if plan.refused:
            self.ledger.reopen(plan.refused)
            shared.listener.skip_refused([plan.refused])
            if not plan.outcomes:
                return
        offset = self.ledger.offset_after(len(plan.outcomes), cursor.next_offset)
        attempts = self.attempts.moved_to(offset)
        self._publishing = True
        try:
            await self._delivery.publish(plan.stages, Commit(offset, attempts.encode()))
        except TooLarge as refusal:
            await Topics(shared.cluster, shared.patience).reconfigure(refusal.topic)
            if plan.states and not shared.settings.exactly_once:
                raise Overtaken from None  # part of the state may be written, so read it again
            return
        if self.documents:
            self.documents.update(plan.states)
        self._offset, self.attempts, self._publishing = offset, attempts, False
        if plan.outcomes:
            _PUBLISH_SECONDS.observe(time.perf_counter() - began)
            shared.in_flight.release(self.ledger.remove(len(plan.outcomes)))
            shared.listener.committed(plan.outcomes)
        if not self.ledger:
            self._at_rest.set()
        shared.on_change()

    async def _standing(self, committed: int | None) -> Standing:
        cluster, topic = self._shared.cluster, self._shared.settings.input
        start = (await reading.starts(cluster, topic, [self.index]))[self.index]
        return Standing(start, (await reading.ends(cluster, topic, [self.index]))[self.index], committed)

    async def _find_range(self, cursor: reading.Cursor) -> None:
        standing = await self._shared.patience.persist(partial(self._standing, cursor.fetch_offset))
        if cursor.fetch_offset > standing.end:
            raise Overtaken
        if cursor.fetch_offset < standing.start:
            self._report_loss(cursor.fetch_offset, standing)
        cursor.fetch_offset, cursor.out_of_range = standing.position, False
        self._shared.prefetcher.wake()

    def _report_loss(self, offset: int, standing: Standing) -> None:
        if offset < standing.start:
            metrics.LOST_INPUT.inc(standing.start - offset)
            log.error(
                "%d offsets of %s (%d to %d) were removed before they were embedded. Lengthen its retention",
                standing.start - offset,
                self._name,
                offset,
                standing.start - 1,
            )
        else:
            log.error(
                "%s ends at %d, before the committed offset %d: it was recreated or truncated. "
                "Starting again from its beginning",
                self._name,
                standing.end,
                offset,
            )
