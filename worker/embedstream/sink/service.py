"""Runs a sink as a service: starts the follower, reports its lag and health, and stops it."""

import asyncio
import hashlib
import logging
import time

from embedstream.brokers import freshness, make_backlog, make_feed
from embedstream.brokers.admin import Waiting
from embedstream.brokers.feed import SINK_GROUP_PREFIX, Position
from embedstream.config.parts import ConnectionSettings
from embedstream.config.settings import ProcessSettings, SinkSettings, StoreSettings
from embedstream.lifecycle import Lifecycle
from embedstream.sink.follower import Follower
from embedstream.sink.progress import SinkProgress
from embedstream.stores import make_store
from embedstream.stores.base import IndexState
from embedstream.telemetry import metrics
from embedstream.waiting import at_most, first_of

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
LAG_REPORT_SECONDS = 1.0
CLOSE_SECONDS = 2.0
MANIFEST_TIMEOUT_SECONDS = 5


def consumer_group_of(store: StoreSettings) -> str:
    """Returns the name of the consumer group in which the sink reports its position.

    The group lets tools such as `embedstream status` show the sink's lag, and keeps other sinks from trimming
    what this sink has not applied. The sink itself resumes from the checkpoint in the store.
    """
    address = hashlib.blake2b(store.store_address.encode(errors="replace"), digest_size=3).hexdigest()
    return f"{SINK_GROUP_PREFIX}{store.store_kind}-{address}.{store.collection}"


class Sink:
    def __init__(
        self,
        connection: ConnectionSettings,
        output: str,
        store: StoreSettings,
        settings: ProcessSettings,
        options: SinkSettings,
        worker_group: str,
    ) -> None:
        self._store = make_store(store)
        self._connection, self._output, self._group = connection, output, consumer_group_of(store)
        self._feed = make_feed(connection, output, self._group, worker_group)
        self._settings, self.lifecycle = settings, Lifecycle()
        self._progress = SinkProgress(connection.broker_kind, output, self._group)
        self._trim_output = options.trim_output
        self._follower = Follower(
            self._feed,
            self._store,
            output,
            settings.session_timeout,
            self._progress,
            options.allow_incomplete,
        )
        self._log_fields = {
            "broker": connection.broker_address,
            "output": output,
            "group": self._group,
            "store": store.store_address,
            "collection": store.collection,
        }
        self._lag: int | None = None
        self._stop_at: Position | None = None  # The sink stops once the store has every result before this.
        self._must_catch_up, self._is_finishing = asyncio.Event(), False

    @property
    def has_collection(self) -> bool:
        return self._follower.durable_position is not None

    async def run(self) -> int:
        """Runs until a signal or the end of --drain, and returns the exit status."""
        self.lifecycle.start(self._settings)
        await self.work()
        return 0

    async def work(self, model: tuple[str, int] | None = None) -> None:
        """Runs until the sink is stopped or has drained the output.

        `model` is the fingerprint and the dimensions of the workers' model, if the caller knows them.
        """
        await first_of(self._work(model), self.lifecycle.stopping.wait())
        self.lifecycle.stop()
        async with at_most(CLOSE_SECONDS):
            await self._report_and_trim()
            await self._feed.close()
        self._progress.report_end()

    def drain(self) -> None:
        """Makes `work` return once the store has every result that has been published so far."""
        self._must_catch_up.set()

    def finish(self) -> None:
        """Like `drain`, but does not wait for the index, another sink, or an unreachable broker or store."""
        self._must_catch_up.set()
        self._is_finishing = True

    async def _follow_end(self) -> None:
        """Once `drain` or `finish` has been called, keeps `_stop_at` at the end that the output had then."""
        await self._must_catch_up.wait()
        await self._follower.read_manifest()  # A worker stores it with its first results, which may be new.
        while True:
            end = await self._feed.end()
            # The end can move back, because a failover can remove the newest results.
            self._stop_at = end.min_with(self._stop_at or end)
            await asyncio.sleep(LAG_REPORT_SECONDS)

    async def _work(self, model: tuple[str, int] | None) -> None:
        self.lifecycle.set_ready("connecting to the broker")
        await self._feed.connect()
        if self._trim_output:
            await self._feed.check_can_trim()
        end = await self._feed.end()
        self._stop_at = end if self._settings.drain else None
        log.info(
            "Applying %(output)s at %(broker)s to %(collection)s at %(store)s.",
            self._log_fields,
            extra={"fields": {"event": "started", **self._log_fields}},
        )
        if Position().reaches(end) and not model:
            log.warning("%s is empty, or does not exist yet.", self._log_fields["output"])
        exports = [self._export_freshness()] if freshness.is_exported(self._settings.metrics_port) else []
        await first_of(
            self._follower.run(model), self._report_lag(), self._follow_end(), self._monitor(), *exports
        )

    async def _export_freshness(self) -> None:
        backlog = make_backlog(self._connection, self._output)

        async def in_input() -> list[Waiting]:
            async with asyncio.timeout(MANIFEST_TIMEOUT_SECONDS):
                manifest = await self._feed.manifest()
            if not (manifest and manifest.input and manifest.group):
                return []
            return await backlog.in_input(manifest.input, manifest.group)

        async def in_output() -> list[Waiting]:
            return await backlog.in_output(self._group) if self._feed.may_report else []

        await freshness.export_freshness(backlog, in_input, in_output)

    async def _report_lag(self) -> None:
        while True:
            await self._report_and_trim()
            if self._lag is None:
                await asyncio.sleep(TICK_SECONDS)
            else:
                metrics.LAG.set(self._lag)
                await asyncio.sleep(LAG_REPORT_SECONDS)

    async def _report_and_trim(self) -> None:
        follower = self._follower
        # Reporting a position creates the sink's consumer group. A sink that is about to refuse an incomplete
        # output must not create the group, because the group would never advance and would block all
        # trimming.
        if follower.position is None or not (follower.position.positions or follower.has_accepted_output):
            return
        self._lag = await self._feed.report_position(
            follower.position, stopping=self.lifecycle.stopping.is_set()
        )
        if self._trim_output and (durable := follower.durable_position):
            await self._feed.trim(durable)

    async def _monitor(self) -> None:
        """Keeps /readyz current. Returns once the store has every result up to `_stop_at`, if that is set."""
        follower = self._follower

        def check() -> bool:
            now = time.monotonic()
            is_hung = now - (follower.waiting_since or now) > self._settings.session_timeout
            needs_store = is_hung or follower.store_is_unavailable or not follower.position
            if not self._feed.ready:
                self.lifecycle.set_ready("waiting for the broker")
            # A build may be why a write hangs.
            elif follower.store_is_unavailable or (needs_store and not follower.indexer.is_building):
                self.lifecycle.set_ready("waiting for the store")
            else:
                self.lifecycle.set_ready(follower.indexer.not_ready, is_working=True)
            metrics.INDEX_MISSING.set(follower.indexer.state is not IndexState.READY)
            if self._is_finishing and (needs_store or not self._feed.ready or follower.standing_by):
                return True
            has_drained = self._stop_at is not None and follower.has_reached(self._stop_at)
            if not (has_drained and follower.has_copied_manifest):
                return False
            return self._is_finishing or follower.indexer.build_now()

        await self.lifecycle.monitor(TICK_SECONDS, check, lambda: self._progress.report(self._lag))
