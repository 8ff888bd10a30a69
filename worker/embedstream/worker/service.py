"""Runs a worker process: loads one model, runs every stream on it, monitors them, and shuts down."""

import asyncio
import gc
import time
from collections.abc import Callable

from embedstream.backends import load_engine
from embedstream.brokers.in_flight import ProcessStreams
from embedstream.config.parts import CacheSettings
from embedstream.config.settings import ModelSettings, ProcessSettings, Settings
from embedstream.engine.cache.vectors import VectorCache, open_cache
from embedstream.engine.core import Engine
from embedstream.errors import EmbedstreamError, EngineError
from embedstream.lifecycle import MAX_SILENT_SECONDS, Lifecycle
from embedstream.telemetry import metrics
from embedstream.telemetry.streams import ROLE
from embedstream.waiting import all_of, first_of, in_thread
from embedstream.worker.stream import Stream
from embedstream.worker.work_item import WorkItem

TICK_SECONDS, MAX_TICK_SECONDS = 0.2, 1.0
# Python's garbage collector runs once the number of objects has grown by this much. With default settings,
# the messages in flight hold fewer objects than this, so ordinary traffic does not trigger a collection.
COLLECT_AFTER_OBJECTS = 200_000


class ForwardPassHung(EngineError):
    """A forward pass has run for longer than --forward-timeout.

    The worker then exits without a clean shutdown, so the exit counts as a crash. A text that hangs every
    worker is therefore dead-lettered in the end, like any other poison message.
    """


class Service:
    """Runs all the streams of one worker.

    A fatal error in one stream stops them all. If the other streams kept running, the worker would look
    healthy, and the failure could go unnoticed.
    """

    def __init__(self, streams: dict[str, Settings], truncation_advice: str = "") -> None:
        """Each stream logs `truncation_advice`, if it is given, when the stream first truncates a text."""
        self._settings = next(iter(streams.values()))  # for the settings that all streams share
        self.lifecycle = Lifecycle()
        self.has_started = False
        self._cache: VectorCache | None = None
        self.engine: Engine[WorkItem]  # set once the worker has started
        several = len(streams) > 1
        if several and not ROLE.get():  # `up` has already split the metrics.
            metrics.split_by_stream(list(streams))
        process_streams = ProcessStreams()
        self._streams = [
            Stream(name if several else "", each, process_streams, truncation_advice)
            for name, each in streams.items()
        ]

    @property
    def committed(self) -> int:
        return sum(stream.committed for stream in self._streams)

    async def run(self) -> int:
        """Runs the worker, and returns its exit status."""
        self.lifecycle.start(self._settings.part(ProcessSettings))
        await self.work()
        self.raise_if_only_dead_letters()
        return 0

    def raise_if_only_dead_letters(self) -> None:
        for stream in self._streams:
            stream.raise_if_only_dead_letters()

    async def work(self, on_start: Callable[[], None] = lambda: None) -> None:
        """Runs until every stream has drained or a stop is requested.

        `on_start` is called after start-up, before the first message is fetched.
        """
        starting = asyncio.create_task(self._start())
        try:
            await first_of(starting, self.lifecycle.stopping.wait())
            if starting.done():
                self.engine = engine = starting.result()
                self._update_status()
                self.has_started = True
                on_start()
                running = all_of(stream.run(self.lifecycle) for stream in self._streams)
                await first_of(running, self._monitor(engine))
        except ForwardPassHung:
            # Skip the clean shutdown, so that the worker that takes over our messages sees this as a crash.
            raise
        except EmbedstreamError:
            await self._close(starting)
            raise
        await self._close(starting)
        for stream in self._streams:
            stream.report_end()

    async def _start(self) -> Engine[WorkItem]:
        """Connects to the brokers, loads the model, and opens each stream.

        The streams join their consumer groups only later, when they run. Otherwise a partition could be
        assigned to this worker, and sit unread while the model loads.
        """
        self.lifecycle.set_ready("connecting to the broker")
        await all_of(stream.connect() for stream in self._streams)
        self.lifecycle.set_ready("loading the model")
        engines = await in_thread(self._load)
        await all_of(stream.open(engine) for stream, engine in zip(self._streams, engines, strict=True))
        # Everything loaded so far lives until exit, so the garbage collector need not scan it.
        gc.freeze()
        gc.set_threshold(COLLECT_AFTER_OBJECTS)

        info = engines[0].info
        metrics.MODEL.labels(info.model, info.fingerprint, info.backend, info.device, info.dtype).set(1)
        for stream in self._streams:
            stream.log_started(info)
        return engines[0]

    def _load(self) -> list[Engine[WorkItem]]:
        first, *others = (stream.settings.part(ModelSettings) for stream in self._streams)
        engine: Engine[WorkItem] = load_engine(first)
        engines = [engine, *map(engine.sibling, others)]
        for stream, each in zip(self._streams, engines, strict=True):
            if stream.settings.vector_cache_kind != "none":
                self._cache = self._cache or open_cache(stream.settings.part(CacheSettings))
                each.use_cache(self._cache)
        return engines

    async def _monitor(self, engine: Engine[WorkItem]) -> None:
        """Raises ForwardPassHung if a forward pass takes too long. Fails /healthz if the pipeline stalls."""
        limit, streams = self._settings.forward_timeout, self._streams
        checked_at = moved_at = time.monotonic()
        committed, pass_seconds = 0, 0.0

        def check() -> None:
            nonlocal checked_at, moved_at, committed, pass_seconds
            now, busy = time.monotonic(), engine.busy_seconds()
            # A long gap between two checks means that the whole process was suspended, the forward pass
            # included. So each gap adds at most MAX_TICK_SECONDS to the time that the pass has really run.
            pass_seconds = min(busy, pass_seconds + min(now - checked_at, MAX_TICK_SECONDS))
            if pass_seconds > limit:
                raise ForwardPassHung(
                    f"A forward pass has run for {busy:.0f} s, so the worker stops. Nothing is lost.\n"
                    "Check the device. If the model is simply that slow, raise --forward-timeout."
                )
            if busy or self.committed > committed or not any(stream.is_embedding for stream in streams):
                moved_at = now
            self.lifecycle.health.heartbeat(min(MAX_SILENT_SECONDS, moved_at + max(limit, 1) - now))
            checked_at, committed = now, self.committed
            self._update_status()

        def log_progress() -> None:
            for stream in streams:
                stream.report_progress()

        await self.lifecycle.monitor(TICK_SECONDS, check, log_progress)

    def _update_status(self) -> None:
        for stream in self._streams:
            stream.update_gauges()
        reason = next(filter(None, (stream.not_ready for stream in self._streams)), None)
        self.lifecycle.set_ready(reason)

    async def _close(self, starting: asyncio.Task[Engine[WorkItem]]) -> None:
        if starting.cancel():
            await asyncio.wait([starting], timeout=TICK_SECONDS)
        await all_of(stream.close() for stream in self._streams)
        if self._cache:
            await in_thread(self._cache.close)
