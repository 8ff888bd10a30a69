"""Moves one stream's records from the broker, through the engine, and back to the broker.

    fetch -> decode -> embed -> encode -> complete

In this module, "the broker" is the `Broker` adapter: our code for Kafka or Redis, which runs its own task on
the event loop. The pipeline adds two more tasks. The first fetches records, decodes each into a `WorkItem`,
and submits the items that need the model to the engine. The second receives the engine's results, encodes
them, and completes the records. To "complete" a record is to hand its outcome to the broker. The broker
publishes and commits, and reports back through the methods of `Listener`.

- Each fetched record ends in exactly one outcome, unless the broker drops the record first (in a rebalance,
  for example). A record can be dropped during any `await`, so each stage checks `record.dropped`.
- A record that needs no model, such as a delete or a malformed message, is completed at once. So records are
  completed out of order, and it is the broker that restores their order.
- Records move in groups. No record has a task or a future of its own.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from embedstream.brokers.base import Broker, Router
from embedstream.brokers.in_flight import InFlight
from embedstream.config.parts import PipelineSettings
from embedstream.documents.skipping import PendingDigests
from embedstream.engine.client import AsyncClient
from embedstream.engine.core import Engine
from embedstream.engine.jobs import Embeddings
from embedstream.errors import EmbedstreamError
from embedstream.messages.dead_letters import REPLAY_GROUP
from embedstream.messages.records import Arrival, Change, Kind, Outcome, Record
from embedstream.messages.types import Invalid
from embedstream.registry.catalog import open_catalog
from embedstream.registry.loader import SchemaLoader
from embedstream.telemetry import metrics
from embedstream.telemetry.tally import Tally
from embedstream.waiting import at_most
from embedstream.worker.backpressure import Backpressure
from embedstream.worker.work_item import Codec, WorkItem

if TYPE_CHECKING:
    from embedstream.telemetry.spans import WorkerSpans

# Each publish has a fixed cost for both the worker and the broker, so under a backlog we gather results into
# larger groups before we complete them. With 600 records in the engine, for example, we wait for 100 results,
# or for MAX_GATHER_SECONDS if that comes first. A record already has to wait for the engine to work through
# about 600 others, so waiting for 100 more adds at most a sixth to its latency.
GATHER_SHARE = 1 / 6
MAX_GATHER_SECONDS = 0.25
# A Kafka commit takes several requests in a row, and each needs the event loop. So we yield to the loop after
# encoding this many items, or the commit would stall until the pipeline had run out of work. If a commit is a
# single request, as on Redis, yielding only costs time, and we encode all the items at once.
ENCODE_SLICE = 128
# With chunking, a document's results can be much larger than the document. The results count towards
# --max-in-flight-bytes only after the document has been fetched, so a single fetch can take us over that
# limit. Keeping fetches small limits how far over we go.
MAX_CHUNKED_FETCH_BYTES = 256 << 10
# We do not decode a poison message with a larger key, because the key itself may be what crashes the worker.
MAX_POISON_KEY_BYTES = 4096
_DECODING_HEADERS = (REPLAY_GROUP, b"__key_schema_id", b"__value_schema_id")


class Pipeline:
    """Runs the stages. As the broker's `Listener`, it also learns when records are committed or dropped."""

    def __init__(
        self,
        settings: PipelineSettings,
        broker: Broker,
        in_flight: InFlight,
        engine: Engine[WorkItem],
        tally: Tally,
        spans: "WorkerSpans | None" = None,
    ) -> None:
        # Maps each record in the engine to its cost, which estimates the work in its text (backpressure.py).
        self.costs_in_engine: dict[Record, int] = {}
        self._settings, self._broker, self._tally, self._spans = settings, broker, tally, spans
        self._in_flight, in_flight.listener = in_flight, self
        self._router = broker if settings.track_documents and isinstance(broker, Router) else None
        in_flight.poison_withdrawal = self._poison_withdrawal
        self._chunked = settings.overlong == "chunk"
        catalog = open_catalog(settings, settings)
        self._loader = SchemaLoader(catalog) if catalog else None
        schemas = catalog.readers if catalog else None
        self._codec = Codec(settings, engine.info, engine.prompt_for, schemas)
        self._pending_digests = PendingDigests()
        self._backpressure = Backpressure(engine.info, self._chunked)
        self._has_cache = engine.has_cache
        self._client = AsyncClient(engine)
        self._update_fetch_limit()

    @property
    def waiting_for(self) -> str | None:
        """The name of a service, other than the broker, that the pipeline is blocked on."""
        return "Schema Registry" if self._loader and self._loader.waiting else None

    async def run(self) -> None:
        """Runs until cancelled, or until a stage fails."""
        async with asyncio.TaskGroup() as stages:
            for stage in (self._broker.run(), self._fetch_and_decode(), self._encode_and_complete()):
                stages.create_task(stage)

    async def _fetch_and_decode(self) -> None:
        ordering_key = self._codec.ordering_key
        while True:
            start_ns = time.time_ns()
            if records := await self._broker.fetch():
                if self._spans:
                    self._spans.received(records, start_ns)
                batch = (
                    await self._decode_by_schemas(records, self._loader)
                    if self._loader
                    else self._decode(records)
                )
                self._broker.identify((work.record, ordering_key(work.message.id)) for work in batch)
                if self._router:
                    self._route(batch, self._router)
                if self._settings.skip_unchanged:
                    await self._skip_unchanged(batch)
                self._embed(batch)
                del batch, records  # otherwise they would keep the texts alive during the next fetch
            await asyncio.sleep(0)  # a fetch that is served from a buffer may not yield to other tasks

    def _decode(self, records: list[Record]) -> list[WorkItem]:
        with metrics.STAGE_SECONDS.labels("decode").time():
            return [self._codec.decode(record) for record in records if not record.dropped]

    async def _decode_by_schemas(self, records: list[Record], loader: SchemaLoader) -> list[WorkItem]:
        """Loads the records' schemas, and then decodes the records.

        The call waits for as long as Schema Registry is unavailable. Meanwhile, the records that were fetched
        earlier continue through the pipeline.
        """
        await loader.load(records)
        batch = self._decode(records)
        invalid = ((work.record, work.message) for work in batch if isinstance(work.message, Invalid))
        if unknown_schema := [record for record, message in invalid if message.schema_unknown]:
            await loader.confirm_registry(unknown_schema)
        return [work for work in batch if not work.record.dropped]

    async def _encode_and_complete(self) -> None:
        while True:
            embedded = await self._gather()
            cached = self._cached_cost(embedded)
            outcomes = self._encode_slice(embedded)
            while embedded:
                await asyncio.sleep(0)
                outcomes += self._encode_slice(embedded)
            if self._spans:
                self._spans.embedded([outcome.record for outcome in outcomes])
            self._leave_engine([outcome.record for outcome in outcomes], finished=True, cached=cached)
            self._broker.complete(outcomes)

    def _encode_slice(self, embedded: deque[tuple[WorkItem, Embeddings]]) -> list[Outcome]:
        encode, outcomes = self._codec.encode, []
        count = len(embedded) if self._broker.commits_in_one_request else min(len(embedded), ENCODE_SLICE)
        with metrics.STAGE_SECONDS.labels("encode").time():
            # Pop the items instead of looping over them, so that each is freed while it is still in the
            # CPU's cache. Encoding the next item then reuses that memory.
            for _ in range(count):
                work, embeddings = embedded.popleft()
                if not work.record.dropped:
                    outcomes.append(encode(work, embeddings))
        if self._chunked:
            self._in_flight.reserve((outcome.record, outcome.published_bytes) for outcome in outcomes)
        return outcomes

    def _route(self, batch: list[WorkItem], router: Router) -> None:
        arrivals = [arrival for work in batch if (arrival := self._arrival(work))]
        if outcomes := router.route(arrivals):
            for work in batch:
                work.outcome = outcomes.get(work.record, work.outcome)
            self._in_flight.reserve((record, each.published_bytes) for record, each in outcomes.items())

    def _arrival(self, work: WorkItem) -> Arrival | None:
        if not (change := work.outcome.change if work.outcome else work.change):
            return None
        key = self._codec.partitioning_key(work)
        if key is None and work.outcome and work.outcome.kind is Kind.DELETED:
            # This delete names an id such as texts/0/7. Such an id is usually the position of a message that
            # had no id of its own. Those messages are not tracked. But a producer may have chosen the same id
            # for a tracked document, so the delete still goes to the id's home partition.
            key = change.id.encode()
        return None if key is None else Arrival(work.record, change, key)

    def _poison_withdrawal(self, record: Record) -> tuple[Change, bytes] | None:
        """Returns the change that withdraws a poison message's document, and the document's partitioning key.

        Parsing the message could crash us again. So we tell the decoder that the message is too large to
        parse. The decoder then only scans the value for the id, with a fixed limit on the work.
        """
        if not self._settings.track_documents or len(record.key or b"") > MAX_POISON_KEY_BYTES:
            return None
        headers = [header for header in record.headers if header[0] in _DECODING_HEADERS]
        try:
            work = self._codec.decode(replace(record, headers=headers, cut=True))
        except EmbedstreamError:
            return None
        arrival = self._arrival(work)
        return (arrival.change, arrival.key) if arrival else None

    async def _skip_unchanged(self, batch: list[WorkItem]) -> None:
        changing = [work for work in batch if not work.outcome or work.outcome.kind is Kind.DELETED]
        if not (changes := [(work, work.change) for work in changing if work.change]):
            return
        stored = await self._broker.digests({work.record: change.id for work, change in changes})
        for (work, change), digest in zip(changes, stored, strict=True):
            if self._pending_digests.is_unchanged(work.record, change, digest):
                work.outcome = self._codec.outcome(work, Kind.SKIPPED)

    def _embed(self, batch: list[WorkItem]) -> None:
        """Submits the items that need the model, and completes the others at once."""
        if self._spans:
            self._spans.enter(work.record for work in batch)
        jobs = [work for work in batch if not work.outcome and not work.record.dropped]
        costs = self._backpressure.costs([len(work.text) for work in jobs])
        if jobs:
            self._client.submit(jobs)
        records = [work.record for work in jobs]
        self.costs_in_engine.update(zip(records, costs, strict=True))
        self._in_flight.reserve(zip(records, [work.result_bytes for work in jobs], strict=True))
        self._backpressure.add(sum(costs), time.monotonic())
        self._backpressure.fetched(sum([work.record.size for work in batch]), sum(costs))
        self._update_fetch_limit()
        self._broker.complete([work.outcome for work in batch if work.outcome])

    def _leave_engine(self, records: Iterable[Record], *, finished: bool, cached: float = 0) -> None:
        cost = sum([self.costs_in_engine.pop(record, 0) for record in records])
        self._backpressure.remove(cost, time.monotonic(), finished=finished, cached=cached)
        self._update_fetch_limit()

    def _cached_cost(self, embedded: Iterable[tuple[WorkItem, Embeddings]]) -> float:
        """Returns the part of the items' cost that the vector cache saved."""
        if not self._has_cache:
            return 0
        return sum(
            self.costs_in_engine.get(work.record, 0) * sum(each.is_cached for each in found) / len(found)
            for work, found in embedded
            if isinstance(found, list)
        )

    def _update_fetch_limit(self) -> None:
        wanted = self._backpressure.fetch_bytes
        fetch_bytes = min(wanted, MAX_CHUNKED_FETCH_BYTES) if self._chunked else wanted
        self._in_flight.set_fetch_limit(fetch_bytes, self._codec.vector_bytes)

    async def _gather(self) -> deque[tuple[WorkItem, Embeddings]]:
        """Waits for results, and then briefly for more of them if the engine has a backlog."""
        gathered = deque(await self._client.receive())
        wanted = len(self.costs_in_engine) * GATHER_SHARE
        if len(gathered) < wanted or self._client.can_receive:
            async with at_most(MAX_GATHER_SECONDS):
                while len(gathered) < wanted or self._client.can_receive:
                    gathered += await self._client.receive()
        return gathered

    def committed(self, outcomes: Sequence[Outcome]) -> None:
        self._tally.count(outcomes)
        if self._spans:
            self._spans.committed(outcomes)
        if self._settings.skip_unchanged:
            self._pending_digests.forget(outcome.record for outcome in outcomes)

    def dropped(self, records: Sequence[Record]) -> None:
        if self._spans:
            self._spans.forget(records)
        self._pending_digests.forget(records)
        self._leave_engine(records, finished=False)
        self._client.discard(lambda work: work.record.dropped)

    def on_skip_refused(self, records: Sequence[Record]) -> None:
        self._embed([self._codec.decode(record, may_skip=False) for record in records])
