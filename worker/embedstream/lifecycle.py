"""What a worker, a sink and a server have in common: stop signals, health, and a periodic check."""

import asyncio
import signal
import time
from collections.abc import Callable

from embedstream.config.settings import ProcessSettings
from embedstream.telemetry.health import Health
from embedstream.telemetry.health_server import HealthServer

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
PROGRESS_SECONDS = 10.0
MAX_SILENT_SECONDS = 60.0  # If the event loop does not run for this long, /healthz fails.


class Lifecycle:
    """The first signal asks the service to finish its work and stop. A second signal stops it at once."""

    def __init__(self, health: Health | None = None) -> None:
        self.health = health or Health()
        self.stopping = asyncio.Event()
        self.stopping_at_once = asyncio.Event()
        self._was_signalled = False

    def start(self, settings: ProcessSettings | None = None) -> None:
        """Handles the stop signals, and opens --metrics-port if it is set. Call this on the event loop."""
        if settings and settings.metrics_port:
            HealthServer(settings.metrics_host, settings.metrics_port, self.health).start()
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)

    def stop(self, at_once: bool = False) -> None:
        self.stopping.set()
        self.health.set_ready("stopping")
        if at_once:
            self.stopping_at_once.set()

    def set_ready(self, not_ready: str | None, *, is_working: bool = False) -> None:
        """Calls `Health.set_ready`, unless the service is stopping."""
        if self.stopping.is_set():
            not_ready, is_working = "stopping", False
        self.health.set_ready(not_ready, is_working=is_working)

    async def monitor(
        self,
        interval: float,
        check: Callable[[], bool | None],
        log_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Calls `check` every `interval` seconds, until it returns True or raises.

        Before each call, this method sends a heartbeat, which keeps /healthz passing for another
        MAX_SILENT_SECONDS. To make /healthz fail sooner, `check` can send its own heartbeat with fewer
        seconds. The latest heartbeat replaces the previous heartbeat.
        """
        logged_at = time.monotonic()
        while True:
            self.health.heartbeat(MAX_SILENT_SECONDS)
            if check():
                return
            if time.monotonic() - logged_at >= PROGRESS_SECONDS:
                log_progress()
                logged_at = time.monotonic()
            await asyncio.sleep(interval)

    def _on_signal(self) -> None:
        self.stop(at_once=self._was_signalled)
        self._was_signalled = True
