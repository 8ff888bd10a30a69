"""/metrics, /healthz and /readyz, for `serve` and for the metrics port of a worker or a sink."""

from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from embedstream.telemetry.health import Health


def health_routes(health: Health, registry: CollectorRegistry) -> dict[str, Callable[[], Response]]:
    return {
        "/healthz": lambda: _report(health.stuck),
        "/readyz": lambda: _report(health.stuck or health.not_ready, *health.details),
        "/metrics": lambda: Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4),
    }


def make_health_app(health: Health, registry: CollectorRegistry) -> ASGIApp:
    routes = health_routes(health, registry)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        route = routes.get(scope["path"])
        response = route() if route else PlainTextResponse("Try /metrics, /healthz or /readyz.\n", 404)
        await response(scope, receive, send)

    return app


def _report(problem: str | None, *details: str) -> Response:
    return PlainTextResponse("\n".join([problem or "ok", *details, ""]), 503 if problem else 200)
