"""Kafka as the pipeline's Broker: follows the group, and hands out the records of the partitions it owns."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Sequence
from functools import partial

from embedstream.brokers.base import Listener
from embedstream.brokers.in_flight import InFlight
from embedstream.brokers.kafka import reading
from embedstream.brokers.kafka.cluster import Cluster
from embedstream.brokers.kafka.faults import Code, Patience, Transient, first_cause, together
from embedstream.brokers.kafka.group import Generation, Group
from embedstream.brokers.kafka.membership import Membership
from embedstream.brokers.kafka.options import read_options
from embedstream.brokers.kafka.partition import Memory, Partition, Shared
from embedstream.brokers.kafka.plan import Planner
from embedstream.brokers.kafka.prefetch import Prefetcher
from embedstream.brokers.kafka.shares import free_count, share
from embedstream.brokers.kafka.state import check_state_writer
from embedstream.brokers.kafka.topics import Topics, check_state_topic
from embedstream.errors import BrokerError
from embedstream.messages.records import Outcome, Record
from embedstream.settings import Settings
from embedstream.telemetry import metrics

log = logging.getLogger(__name__)

START_SECONDS = 20
FETCH_SECONDS = 0.5
MEASURE_SECONDS = 1
RECONFIGURE_SECONDS = 30
CLOSE_RELEASE_SECONDS, CLOSE_LEAVE_SECONDS = 1.4, 0.4
# Parts of the session timeout, which is also how long the group waits for a member in a rebalance.
REVOKE_FINISH, REVOKE_RELEASE = 0.4, 0.2


class KafkaBroker:
    _shared: Shared  # from `connect`
    _tasks: asyncio.TaskGroup  # from `run`

    def __init__(self, settings: Settings, in_flight: InFlight, listener: Listener) -> None:
        self._settings = settings
        self._in_flight = in_flight
        self._listener = listener
        self._cluster = Cluster(read_options(settings))
        self._patience = Patience()
        self._group = Group(self._cluster, settings.group, settings.input)
        self._membership = Membership(
            settings, self._cluster.options, self._patience, self._assigned, self._revoked
        )
        self._partitions: dict[int, Partition] = {}  # next to be served first
        self._running: dict[int, asyncio.Task[None]] = {}
        self._memories: dict[int, Memory | None] = {}
        self._changed = asyncio.Event()
        self._drain_ends: dict[int, int] = {}
        self._missing_since: float | None = None
        self._lag: int | None = None
        self._connected = self._finishing = self._revoking = False
        self._keys_matter = False

    @property
    def ready(self) -> bool:
        return self._connected and self._patience.all_well and not self._shared.prefetcher.failing

    @property
    def lag(self) -> int | None:
        return self._lag

    @property
    def largest_result(self) -> int:
        return self._shared.planner.largest_result

    async def connect(self) -> None:
        settings, cluster, brief = self._settings, self._cluster, Patience(START_SECONDS)
        await cluster.connect()
        layout = await Topics(cluster, brief).prepare(settings)
        if layout.state:
            await check_state_writer(cluster, brief, layout.state, settings)
        partitions = range(layout.input.partitions)
        self._drain_ends = await brief.persist(
            partial(reading.stable_ends, cluster, settings.input, partitions)
        )
        self._shared = Shared(
            settings=settings,
            owner=secrets.token_hex(6),
            cluster=cluster,
            patience=self._patience,
            group=self._group,
            layout=layout,
            planner=Planner(settings, layout),
            prefetcher=Prefetcher(cluster, self._patience),
            in_flight=self._in_flight,
            listener=self._listener,
            on_change=self._changed.set,
        )
        await brief.persist(self._measure)
        self._keys_matter = settings.track_documents and len(partitions) > 1
        self._connected = True

    async def latest_output(self) -> bytes | None:
        output = self._shared.layout.output
        found, _ = await reading.newest(
            self._cluster,
            Patience(START_SECONDS),
            output.name,
            output.partitions,
            1,
            lambda record: record.value is not None,
        )
        return found[0].value if found else None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._tasks.create_task(self._shared.prefetcher.run())
                self._tasks.create_task(self._membership.run())
                self._tasks.create_task(self._watch())
        except BaseExceptionGroup as failures:
            cause = first_cause(failures)
            raise cause from cause.__cause__
        finally:
            self._finishing = True

    async def fetch(self) -> list[Record]:
        self._changed.clear()
        if records := self._hand_out():
            return records
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FETCH_SECONDS):
                while not records:
                    await self._changed.wait()
                    self._changed.clear()
                    records = self._hand_out()
        return records

    async def digests(self, records: Sequence[Record]) -> list[bytes | None]:
        found: list[bytes | None] = []
        for record in records:
            partition = self._partitions.get(record.receipt[0])
            documents = partition.documents if partition else None
            state = documents.get(record.id) if documents and record.id is not None else None
            found.append(state.digest or None if state else None)
        return found

    def settle(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if partition := self._partitions.get(outcome.record.receipt[0]):
                partition.ledger.settle(outcome)
                partition.stir()
                if self._keys_matter and outcome.record.key is None:
                    self._warn_of_no_key(outcome)

    async def drained(self) -> bool:
        for index, partition in self._partitions.items():
            if partition.ledger.offset_after(0, 2**63) < self._drain_ends.get(index, 0):
                return False
        try:
            async with asyncio.timeout(self._cluster.options.request_seconds):
                standings = await self._group.standings(len(self._drain_ends))
        except (Transient, TimeoutError):
            return False
        # An offset outside its partition is still to be reported, by whoever opens that one.
        return all(
            standing.committed in (None, standing.position) and standing.position >= self._drain_ends[index]
            for index, standing in enumerate(standings)
        )

    async def finish(self, timeout: float) -> None:
        self._finishing = True
        await self._rest(timeout)

    async def close(self) -> None:
        self._finishing, self._connected = True, False
        try:
            await self._give_back(CLOSE_RELEASE_SECONDS)
            member_id, self._membership.member_id = self._membership.member_id, ""
            # A static member stays, so that it can restart without a rebalance.
            if member_id and not self._settings.group_instance_id:
                with contextlib.suppress(TimeoutError, BrokerError):
                    async with asyncio.timeout(CLOSE_LEAVE_SECONDS):
                        await self._patience.persist(partial(self._group.leave, member_id))
        finally:
            self._memories.clear()
            self._cluster.close()

    def _hand_out(self) -> list[Record]:
        if self._finishing or self._revoking:
            return []
        partitions, in_flight = list(self._partitions.values()), self._in_flight
        if suspects := [partition for partition in partitions if partition.wants_solitude]:
            if in_flight.count:
                return []
            # One at a time, or an attempt would be on record for a suspect that is only waiting.
            chosen = max(suspects, key=lambda partition: (partition.attempt_begun, -partition.index))
            return chosen.take_suspect()

        waiting = [partition for partition in partitions if partition.has_records]
        free = free_count(in_flight.max_count, [len(partition.ledger) for partition in partitions])
        free = min(free, max(in_flight.max_count, self._settings.max_in_flight) - in_flight.count)
        records: list[Record] = []
        for turn, partition in enumerate(waiting):
            fair = -(-free // (len(waiting) - turn))
            count = min(fair, share(free, len(partition.ledger), len(partitions)))
            size = share(in_flight.max_bytes - in_flight.bytes, partition.ledger.bytes, len(partitions))
            if taken := partition.take(count, size):
                records += taken
                free -= len(taken)
                self._partitions[partition.index] = self._partitions.pop(partition.index)
        return records

    def _warn_of_no_key(self, outcome: Outcome) -> None:
        if outcome.change and outcome.change.id != outcome.record.source:
            self._keys_matter = False
            log.warning(
                "%s has no key, so its document's versions may lie in several partitions, where they are "
                "neither ordered nor remembered together. Key each message by its id",
                outcome.record.source,
            )

    def _assigned(self, generation: Generation, indexes: list[int]) -> None:
        memories, self._memories = self._memories, {}
        metrics.REBALANCES.inc()
        if indexes:
            log.info("Assigned %s/%s", self._settings.input, ",".join(map(str, indexes)))
        else:
            log.warning(
                "Standing by: the group has more workers than %s has partitions", self._settings.input
            )
        state = self._shared.layout.state
        for index in indexes:
            # Beyond the state topic's partitions there is nothing to do but stop, as `_measure` will.
            if not self._finishing and (state is None or index < state.partitions):
                self._partitions[index] = partition = Partition(
                    self._shared, index, generation, memories.get(index)
                )
                self._running[index] = self._tasks.create_task(self._own(partition, generation))

    async def _own(self, partition: Partition, generation: Generation) -> None:
        await partition.run()
        self._membership.disown(generation)

    async def _revoked(self, still_ours: bool) -> None:
        async def let_go() -> None:
            session = self._settings.session_timeout if still_ours else 0
            self._revoking = True
            try:
                await self._rest(REVOKE_FINISH * session)
                await self._give_back(REVOKE_RELEASE * session)
            finally:
                self._revoking = False

        # In a task of ours, since aiokafka would swallow its failure.
        if self._partitions:
            await self._tasks.create_task(let_go())

    async def _rest(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                for partition in list(self._partitions.values()):
                    await partition.rest()

    async def _give_back(self, timeout: float) -> None:
        running, self._running = list(self._running.values()), {}
        for task in running:
            task.cancel()
        for partition in self._partitions.values():
            partition.drop()
        await asyncio.gather(*running, return_exceptions=True)

        async def release(partition: Partition) -> None:
            self._memories[partition.index] = await partition.release()

        if timeout:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await together(map(release, self._partitions.values()))
        self._partitions = {}

    async def _watch(self) -> None:
        topics, configured_at = Topics(self._cluster, self._patience), time.monotonic()
        while True:
            await asyncio.sleep(MEASURE_SECONDS)
            await self._patience.persist(self._measure)
            if time.monotonic() - configured_at > RECONFIGURE_SECONDS:
                for topic in self._shared.layout.written:
                    await topics.reconfigure(topic)
                configured_at = time.monotonic()

    async def _measure(self) -> None:
        """Follow the topics' partitions and the group's lag. This is also the pulse behind `ready`."""
        layout = self._shared.layout
        topics, before = [layout.input, *layout.written], layout.input.partitions
        found = await self._cluster.metadata([topic.name for topic in topics])
        for topic in topics:
            if found[topic.name].error == Code.UNKNOWN_TOPIC_OR_PARTITION:
                self._missing_since = self._missing_since or time.monotonic()
                if time.monotonic() - self._missing_since > self._settings.session_timeout:
                    raise BrokerError(f"The topic {topic.name} has been deleted. Start again to create it.")
            self._cluster.check(found[topic.name].error, f"describe the topic {topic.name}")
        self._missing_since = None
        for topic in topics:
            topic.partitions = len(found[topic.name].leaders)
        if layout.state:
            check_state_topic(layout.state, layout.input)
        if layout.input.partitions > before:
            self._membership.rejoin()
        self._lag = sum(standing.lag for standing in await self._group.standings(layout.input.partitions))
