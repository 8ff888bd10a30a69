"""Runs a worker, a sink for each stream, and a server in one process, on one copy of the model.

These three roles are the code of `run`, `sink` and `serve`. They talk to each other only through the broker
and the store, as separate processes would. So every guarantee of those commands holds, and several copies of
the process can run together. Each role has its own `Lifecycle`, and this module starts and stops the roles.

Start-up:

1. The server opens its port, so that a busy port is reported at once, and health checks get an answer.
2. The worker loads the model, and checks that it may publish to each output.
3. The sinks start. They know the model, so they create their collections without waiting for a first vector.
4. The server gets an engine that shares the worker's model, and whose jobs go ahead of the worker's.

A stop signal, a fatal error in any role, or the end of --drain stops the roles in the direction of the data:
the worker finishes its messages, the sinks apply what it has published, and the server finishes its requests.
So an error in a sink or in the server is a clean shutdown for the worker, and is not held against the
messages in flight. If the worker itself crashes, the process exits at once, and the broker counts the crash.
"""

import asyncio
import math
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from embedstream.config.parts import ConnectionSettings, query_model, reader_settings
from embedstream.config.settings import ProcessSettings, ServerSettings, Settings, SinkSettings, StoreSettings
from embedstream.engine.core import Engine
from embedstream.errors import EmbedstreamError
from embedstream.lifecycle import Lifecycle
from embedstream.server.service import serve
from embedstream.sink.service import TICK_SECONDS, Sink
from embedstream.telemetry import metrics
from embedstream.telemetry.health import JointHealth
from embedstream.telemetry.streams import ROLE, in_stream, labelled
from embedstream.waiting import at_most, first_of
from embedstream.worker.service import ForwardPassHung, Service

# The server waits this long for the sinks to create their collections. It then starts anyway, because it can
# embed texts while the store is away.
COLLECTION_SECONDS = 5
TRUNCATION_ADVICE = (
    "A text was longer than the model's limit, so a search cannot find its end. To index all of each "
    "document, give --overlong chunk. Chunks need a new --output, and a new --collection and --group if you "
    "set them."
)


class Up:
    def __init__(self, streams: dict[str, Settings]) -> None:
        self._settings = next(iter(streams.values()))  # for the settings that all streams share
        # The streams, keyed by their label in logs and metrics.
        self._streams = streams if len(streams) > 1 else {"": self._settings}
        metrics.split_by_role(list(self._streams))
        with labelled(ROLE, "worker"):
            self._worker = Service(streams, TRUNCATION_ADVICE)
        with labelled(ROLE, "sink"):
            self._sinks = {name: _make_sink(name, settings) for name, settings in self._streams.items()}
        with labelled(ROLE, "server"):
            self._server = Lifecycle()
        lifecycles = {
            "worker": {"": self._worker.lifecycle},
            "sink": {name: sink.lifecycle for name, sink in self._sinks.items()},
            "server": {"": self._server},
        }
        healths = {role: {n: each.health for n, each in parts.items()} for role, parts in lifecycles.items()}
        self._process = Lifecycle(JointHealth(healths))
        for lifecycle in (each for parts in lifecycles.values() for each in parts.values()):
            lifecycle.stopping_at_once = self._process.stopping_at_once
        self._running_sinks: list[asyncio.Task[None]] = []
        self._worker_started = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self) -> int:
        """Runs until a signal or the end of --drain, and returns the exit status."""
        process, worker = self._process, self._worker
        process.start(self._settings.part(ProcessSettings))
        engine = asyncio.create_task(self._engine_for_queries())
        readers = [reader_settings(each) for each in self._streams.values()]
        serving = serve(self._settings.part(ServerSettings), readers, self._server, engine, process.health)
        server = self._start("server", "", serving, self._server)
        await asyncio.sleep(0)  # The server opens its port in its first step.
        if not server.done():
            working = self._start("worker", "", worker.work(on_start=self._start_sinks), worker.lifecycle)
            await first_of(working, process.stopping.wait())
            if not process.stopping.is_set():  # The worker has drained its inputs.
                for sink in self._sinks.values():
                    sink.drain()
                await first_of(self._sinks_ended(), process.stopping.wait())
            await self._stop_worker_and_sinks(working)
        self._server.stop()
        await server
        engine.cancel()
        if self._failure:
            raise self._failure
        worker.raise_if_only_dead_letters()
        return 0

    def _start(
        self, role: str, stream: str, work: Coroutine[Any, Any, None], lifecycle: Lifecycle
    ) -> asyncio.Task[None]:
        """Runs a role in a task. If the role fails, the task keeps the error and stops the process."""

        async def run() -> None:
            try:
                with in_stream(stream):
                    await work
            except asyncio.CancelledError:
                raise
            except BaseException as error:  # A panic in the tokenizer's Rust code is not an Exception.
                self._failure = self._failure or error
                is_crash = isinstance(error, ForwardPassHung) or not isinstance(error, EmbedstreamError)
                self._process.stop(at_once=is_crash and role == "worker")
            # A role that has ended sends no more heartbeats. The other roles may take much longer to stop,
            # and /healthz must not fail meanwhile.
            lifecycle.stop()
            lifecycle.health.heartbeat(math.inf)

        with labelled(ROLE, role):
            return asyncio.create_task(run())

    def _start_sinks(self) -> None:
        info = self._worker.engine.info
        for name, sink in self._sinks.items():
            work = sink.work(model=(info.fingerprint, info.dimensions))
            self._running_sinks.append(self._start("sink", name, work, sink.lifecycle))
        self._worker_started.set()

    async def _engine_for_queries(self) -> Engine[Any]:
        await self._worker_started.wait()
        async with at_most(COLLECTION_SECONDS):
            while not all(sink.has_collection for sink in self._sinks.values()):  # noqa: ASYNC110
                await asyncio.sleep(TICK_SECONDS)
        return self._worker.engine.sibling(query_model(self._settings), urgent=True)

    async def _stop_worker_and_sinks(self, working: asyncio.Task[None]) -> None:
        """Stops the worker and then the sinks, within --shutdown-timeout in all."""
        deadline = time.monotonic() + max(each.shutdown_timeout for each in self._streams.values())
        self._process.stop()
        self._worker.lifecycle.stop()
        await working
        for sink in self._sinks.values():
            sink.finish()
        async with at_most(deadline - time.monotonic()):
            await first_of(self._sinks_ended(), self._process.stopping_at_once.wait())
        for sink in self._sinks.values():
            sink.lifecycle.stop()
        await self._sinks_ended()

    async def _sinks_ended(self) -> None:
        if self._running_sinks:
            await asyncio.wait(self._running_sinks)


def _make_sink(name: str, settings: Settings) -> Sink:
    # A sink's own --drain would stop at the results that exist at start-up, so `Up` tells it when to stop.
    process = replace(settings.part(ProcessSettings), drain=False)
    connection, store = settings.part(ConnectionSettings), settings.part(StoreSettings)
    with in_stream(name):
        return Sink(connection, settings.output, store, process, settings.part(SinkSettings), settings.group)
