"""Runs one stream of a worker: connects, checks the output, runs the pipeline, and shuts down cleanly."""

import asyncio
import contextlib
import logging
import time
from functools import partial

from embedstream.brokers import freshness, make_backlog, make_broker
from embedstream.brokers.in_flight import CLOSE_SECONDS, InFlight, ProcessStreams
from embedstream.config.parts import ConnectionSettings, PipelineSettings, broker_parts
from embedstream.config.settings import Settings
from embedstream.engine.core import Engine
from embedstream.engine.jobs import EngineInfo
from embedstream.errors import ONLY_DEAD_LETTERS, EmbedstreamError
from embedstream.lifecycle import Lifecycle
from embedstream.messages.records import Kind
from embedstream.telemetry import metrics
from embedstream.telemetry.streams import in_stream
from embedstream.telemetry.tally import Tally
from embedstream.telemetry.tracing import tracer
from embedstream.waiting import first_of
from embedstream.worker.pipeline import Pipeline
from embedstream.worker.startup import check_output, read_output
from embedstream.worker.work_item import WorkItem

log = logging.getLogger(__name__)

DRAIN_POLL_SECONDS = 0.2
# When a stream closes, it uses the rest of --shutdown-timeout, up to this limit, to wait for a slow broker.
# The wait gives the broker time to record that we shut down cleanly. Without that record, the worker that
# takes over our messages assumes that we crashed.
MAX_CLOSE_SECONDS = 10.0
_STARTED = (
    "Embedding %(input)s into %(output)s at %(broker)s, as group %(group)s, %(delivery)s. Model "
    "%(model)s: %(dimensions)d dimensions, up to %(max_tokens)d tokens, fingerprint %(fingerprint)s. "
    "Backend %(backend)s on %(device)s in %(dtype)s, "
    "%(lanes)d x %(max_batch_tokens)d tokens per forward pass."
)


class Stream:
    """One route from an input to an output. Its name is empty if the worker has no other stream.

    The async methods set the context variable `STREAM` to this stream's name. Run each method in a task of
    its own, so that streams do not overwrite each other's name.
    """

    def __init__(
        self, name: str, settings: Settings, process_streams: ProcessStreams, truncation_advice: str = ""
    ) -> None:
        self.name, self.settings = name, settings
        self._tally = Tally(
            orders_by_clock=settings.broker_kind == "kafka", truncation_advice=truncation_advice
        )
        self._in_flight = InFlight(settings.max_in_flight, settings.max_in_flight_bytes, process_streams)
        with in_stream(self.name):
            self._broker = make_broker(*broker_parts(settings), self._in_flight)
        self._pipeline: Pipeline | None = None
        self._running: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._spare_seconds = settings.shutdown_timeout
        self._uncommitted = 0

    @property
    def committed(self) -> int:
        return self._tally.outcomes.total() + self._tally.forwarded

    @property
    def is_embedding(self) -> bool:
        return bool(self._pipeline and self._pipeline.costs_in_engine and not self._closing)

    @property
    def not_ready(self) -> str | None:
        waiting_for = (self._pipeline and self._pipeline.waiting_for) if self._broker.ready else "the broker"
        if not waiting_for or self._closing:
            return None
        return f"{self.name}: waiting for {waiting_for}" if self.name else f"waiting for {waiting_for}"

    async def connect(self) -> None:
        with in_stream(self.name):
            await self._broker.connect()

    async def open(self, engine: Engine[WorkItem]) -> None:
        """Checks the output, records our manifest for it, and builds the pipeline."""
        with in_stream(self.name):
            plan = check_output(self.settings, engine.info, await read_output(self._broker, self.settings))
            for warning in plan.warnings:
                log.warning("%s", warning)
            # A worker's streams share one engine. So a stream may change the engine's query prompt only if
            # the worker has no other stream.
            if not self.name and plan.manifest.query_prompt != self.settings.query_prompt:
                engine.use_query_prompt(plan.manifest.query_prompt)
            await self._broker.set_manifest(plan.manifest, established=plan.has_our_results)
            settings, ours = plan.settings.part(PipelineSettings), self.settings
            route = ours.broker_kind, ours.input, ours.group, ours.output, ours.dead_letter
            spans = started.for_worker(*route) if (started := tracer()) else None
            self._pipeline = Pipeline(settings, self._broker, self._in_flight, engine, self._tally, spans)

    def log_started(self, info: EngineInfo) -> None:
        settings = self.settings
        delivery = "exactly-once" if settings.exactly_once else "at-least-once"
        route = {name: getattr(settings, name) for name in ("input", "output", "dead_letter", "group")}
        fields = {"broker": settings.broker_address, **route, "delivery": delivery, **vars(info)}
        with in_stream(self.name):
            line = _STARTED + (" %(missing)s" if info.missing else "")
            log.info(line, fields, extra={"fields": {"event": "started", **fields}})
        self._tally.start()

    async def run(self, lifecycle: Lifecycle) -> None:
        """Runs until the input is drained or a stop is requested, then finishes the messages in flight."""
        assert self._pipeline
        stop, stop_at_once = lifecycle.stopping, lifecycle.stopping_at_once
        with in_stream(self.name):
            self._running = asyncio.create_task(self._pipeline.run())
            exports = [self._export_freshness()] if freshness.is_exported(self.settings.metrics_port) else []
            await first_of(self._running, self._wait_and_finish(stop, stop_at_once), *exports)
        await first_of(self.close(), stop_at_once.wait())

    async def close(self) -> None:
        """Releases unfinished messages and disconnects, within a deadline.

        If the deadline passes, the broker reassigns the messages after the session timeout.
        """
        spare, self._spare_seconds = self._spare_seconds if self._broker.ready else 0, 0
        seconds = max(CLOSE_SECONDS, min(spare, MAX_CLOSE_SECONDS))

        async def release() -> None:
            if self._running and self._running.cancel():
                await asyncio.gather(self._running, return_exceptions=True)
            with contextlib.suppress(EmbedstreamError), in_stream(self.name):
                await self._broker.close(seconds)
            self._in_flight.claim_process(False)

        self._closing = self._closing or asyncio.create_task(release())
        await asyncio.wait([self._closing], timeout=seconds)

    def update_gauges(self) -> None:
        with in_stream(self.name):
            metrics.IN_FLIGHT_MESSAGES.set(self._in_flight.count)
            metrics.IN_FLIGHT_BYTES.set(self._in_flight.bytes)
            if self._broker.lag is not None:
                metrics.LAG.set(self._broker.lag)

    def report_progress(self) -> None:
        with in_stream(self.name):
            self._tally.report_progress(None if self._closing else self._broker.lag)

    def report_end(self) -> None:
        with in_stream(self.name):
            self._tally.report_end(self._uncommitted)

    def raise_if_only_dead_letters(self) -> None:
        """Fails a `--drain` run in which every message became a dead letter."""
        with in_stream(self.name):
            outcomes = self._tally.outcomes
            if self.settings.drain and 0 < outcomes[Kind.DEAD_LETTER] == outcomes.total():
                raise EmbedstreamError(ONLY_DEAD_LETTERS)

    async def _export_freshness(self) -> None:
        settings = self.settings
        backlog = make_backlog(settings.part(ConnectionSettings), settings.output)
        in_input = partial(backlog.in_input, settings.input, settings.group)
        await freshness.export_freshness(backlog, in_input, partial(freshness.waiting_for_sinks, backlog))

    async def _wait_and_finish(self, stop: asyncio.Event, stop_at_once: asyncio.Event) -> None:
        if self.settings.drain:
            await first_of(stop.wait(), self._drained())
        else:
            await stop.wait()
        if stop.is_set() and self._in_flight.count:
            log.info(
                "Finishing %d messages. A second signal stops the worker at once.", self._in_flight.count
            )
        timeout, began = self.settings.shutdown_timeout, time.monotonic()
        await first_of(self._in_flight.finish(max(timeout - CLOSE_SECONDS, timeout / 2)), stop_at_once.wait())
        self._spare_seconds = 0 if stop_at_once.is_set() else timeout - (time.monotonic() - began)
        self._uncommitted = self._in_flight.count

    async def _drained(self) -> None:
        while not await self._broker.drained():  # noqa: ASYNC110 (no event reports a peer's commit)
            await asyncio.sleep(DRAIN_POLL_SECONDS)
