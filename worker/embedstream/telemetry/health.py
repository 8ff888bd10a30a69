"""A process's liveness and readiness, as /healthz and /readyz report them."""

import time
from collections.abc import Iterable
from functools import partial

from embedstream.telemetry import metrics
from embedstream.telemetry.streams import ROLE, labelled


class Health:
    """A process is live until its last heartbeat expires, and is "stuck" after that.

    A process that is starting, or is waiting for the broker, is live but not ready.
    """

    def __init__(self) -> None:
        self._not_ready: str | None = "starting"
        self._is_working = False
        self._deadline = float("inf"), ""  # when the heartbeat expires, and the reason to report then
        self._gauge = metrics.READY.labels()

    def set_ready(self, not_ready: str | None, *, is_working: bool = False) -> None:
        """`not_ready` is the reason that /readyz gives, or None if the process is ready.

        With `is_working`, that reason does not keep the process from its work, so the gauge `ready` is 1.
        """
        self._not_ready, self._is_working = not_ready, is_working
        self._gauge.set(is_working or not_ready is None)

    def heartbeat(self, seconds: float, otherwise: str = "the pipeline is stuck") -> None:
        """Keeps /healthz passing for `seconds`. Then /healthz fails, with `otherwise` as the reason."""
        self._deadline = time.monotonic() + seconds, otherwise

    @property
    def not_ready(self) -> str | None:
        return self._not_ready

    @property
    def is_working(self) -> bool:
        return self._is_working or not self.not_ready

    @property
    def stuck(self) -> str | None:
        alive_until, otherwise = self._deadline
        return otherwise if time.monotonic() > alive_until else None

    @property
    def details(self) -> list[str]:
        """The lines that /readyz shows below its answer."""
        return []


class JointHealth(Health):
    """The health of a process with several roles. The process is stuck if any role is.

    Readiness tells a load balancer whether to send us queries, so only the server decides it. A broker outage
    affects every copy of the process at once, and must not take them all out of service. /readyz still lists
    each role's state, and the gauge `ready` has a series for each role.
    """

    def __init__(self, roles: dict[str, dict[str, Health]]) -> None:
        """`roles` holds the parts of each role by stream. The key is "" if a role has only one part."""
        with labelled(ROLE, "server"):
            super().__init__()
        self.set_ready(None)
        self._server = roles["server"][""]
        self._parts = {
            f"{role} {stream}".strip(): health for role in roles for stream, health in roles[role].items()
        }
        for role, parts in roles.items():
            with labelled(ROLE, role):
                healths = [self] if role == "server" else list(parts.values())
                metrics.READY.labels().set_function(partial(_are_working, healths))

    @property
    def not_ready(self) -> str | None:
        return self._not_ready or self._server.not_ready

    @property
    def stuck(self) -> str | None:
        return next((f"{name}: {stuck}" for name, each in self._parts.items() if (stuck := each.stuck)), None)

    @property
    def details(self) -> list[str]:
        return [f"{name}: {each.stuck or each.not_ready or 'ok'}" for name, each in self._parts.items()]


def _are_working(healths: Iterable[Health]) -> bool:
    return all(each.is_working for each in healths)
