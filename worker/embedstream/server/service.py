"""Runs the server as a service: listens, gets a model for each collection, watches both, and stops."""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
from collections.abc import Awaitable, Sequence
from typing import Any

from embedstream.config.parts import ReaderSettings
from embedstream.config.settings import ServerSettings
from embedstream.engine.core import Engine
from embedstream.engine.jobs import EngineInfo
from embedstream.errors import SettingsError
from embedstream.http_server import HttpServer, listen
from embedstream.lifecycle import Lifecycle
from embedstream.server.access import Access
from embedstream.server.admission import Admission
from embedstream.server.app import App
from embedstream.server.follower import CHECK_SECONDS, ModelFollower
from embedstream.server.queries import Queries
from embedstream.server.routes import Routes
from embedstream.telemetry.health import Health
from embedstream.waiting import all_of, first_of

log = logging.getLogger(__name__)

HUNG_SECONDS = 300  # /healthz fails once a single forward pass has taken this long.
# A quarter of the file descriptors is left for the store, the model's files and connections being accepted.
MAX_CONNECTIONS = min(1024, os.sysconf("SC_OPEN_MAX") * 3 // 4)
# When MAX_CONNECTIONS are open and another client connects, the server closes a connection to make room. But
# it never closes a connection whose reply is being computed. If every connection were in that state, a health
# check could not get in. So the limit on requests is lower than the limit on connections.
MAX_REQUESTS = MAX_CONNECTIONS * 7 // 8


async def serve_alone(settings: ServerSettings, reader: ReaderSettings) -> None:
    """Runs the server as the only role of this process, until a signal stops it."""
    lifecycle = Lifecycle()
    lifecycle.start()
    await serve(settings, [reader], lifecycle)
    log.info("Stopped.", extra={"fields": {"event": "stopped"}})


async def serve(
    settings: ServerSettings,
    streams: Sequence[ReaderSettings],
    lifecycle: Lifecycle,
    engine: Awaitable[Engine[Any]] | None = None,
    health: Health | None = None,
) -> None:
    """Serves the collection of each stream, until `lifecycle` is stopped.

    The server starts listening before the model has loaded, so that it can answer health checks meanwhile.

    The caller starts `lifecycle`, to which the server reports its readiness and its heartbeats. /healthz and
    /readyz answer from `health`, which is by default the lifecycle's. A process with several roles can thus
    give each role its own lifecycle, and answer for all of them.

    If `engine` is given, the server loads no model, and never changes or closes this one. The engine must not
    have been started, and must not chunk: `engine.sibling(query_model(settings))` gives such an engine.
    """
    followers = _followers(settings, streams, lifecycle)
    routes = Routes(followers, truncates=streams[0].truncates, max_requests=MAX_REQUESTS)
    listener = listen(settings.host, settings.port, "--port or --host")
    app = App(routes, health or lifecycle.health, _access_for(listener, settings), Admission(MAX_REQUESTS))
    server = HttpServer(app, MAX_CONNECTIONS)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await first_of(serving, _run(followers, lifecycle, engine), lifecycle.stopping.wait())
    finally:
        server.should_exit = True
        await first_of(serving, lifecycle.stopping_at_once.wait())


def _followers(
    settings: ServerSettings, streams: Sequence[ReaderSettings], lifecycle: Lifecycle
) -> list[ModelFollower]:
    """Returns a follower for each collection. If no stream has a store, one follower holds only the model."""
    by_name: dict[str, ReaderSettings] = {}
    for stream in [each for each in streams if each.store.store] or streams[:1]:
        if by_name.setdefault(name := stream.store.collection, stream).store != stream.store:
            raise SettingsError(
                f"Two streams have a collection named {name}, in different stores, so /search "
                "could not tell them apart.\nGive each [[stream]] its own collection."
            )

    def update_readiness() -> None:
        lifecycle.set_ready(next(filter(None, (each.not_ready for each in followers)), None))

    def on_first_model(info: EngineInfo) -> None:
        if all(each.pair for each in followers):
            gc.freeze()
            _log_started(settings, info)

    followers = [ModelFollower(stream, update_readiness, on_first_model) for stream in by_name.values()]
    update_readiness()
    return followers


def _access_for(listener: socket.socket, settings: ServerSettings) -> Access:
    is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if not (settings.api_key or is_loopback):
        log.warning("Anyone who can reach port %d can embed and search. Give --api-key.", settings.port)
    return Access(settings, is_loopback=is_loopback)


async def _run(
    followers: list[ModelFollower], lifecycle: Lifecycle, engine: Awaitable[Engine[Any]] | None
) -> None:
    shared = Queries(await engine) if engine else None
    await all_of(follower.start(shared) for follower in followers)
    await first_of(_watch_models(followers, lifecycle), *(follower.run() for follower in followers))


def _log_started(settings: ServerSettings, info: EngineInfo) -> None:
    fields = {"host": settings.host, "port": settings.port, **vars(info)}
    log.info(
        "Listening on %(host)s:%(port)d. Model %(model)s: %(dimensions)d dimensions, up to %(max_tokens)d "
        "tokens, fingerprint %(fingerprint)s. Backend %(backend)s on %(device)s in %(dtype)s.",
        fields,
        extra={"fields": {"event": "started", **fields}},
    )


async def _watch_models(followers: list[ModelFollower], lifecycle: Lifecycle) -> None:
    """If an engine stops, raises the engine's error. While a forward pass hangs, makes /healthz fail."""

    def check() -> None:
        models = [pair.queries for each in followers for pair in (each.pair, each.previous) if pair]
        for queries in models:
            if queries.failed.done():
                queries.failed.result()
        lifecycle.health.heartbeat(HUNG_SECONDS - max((each.busy_seconds() for each in models), default=0))

    await lifecycle.monitor(CHECK_SECONDS, check)
