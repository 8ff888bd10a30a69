"""Labels metrics and log lines with their stream and role, in a process that runs several of either."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from embedstream.errors import EmbedstreamError, EngineError

# The name of the current stream. The stream's asyncio tasks inherit this value. The name is empty in a worker
# that has only one stream, and is always empty in the engine's threads.
STREAM: ContextVar[str] = ContextVar("stream", default="")
# Under `up`, the role that the current task belongs to: worker, sink or server. Otherwise it is empty.
ROLE: ContextVar[str] = ContextVar("role", default="")


@contextlib.contextmanager
def labelled(variable: ContextVar[str], value: str) -> Iterator[None]:
    """Sets STREAM or ROLE for the `with` block. A task that is created in the block keeps the value."""
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)


@contextlib.contextmanager
def in_stream(name: str) -> Iterator[None]:
    """Adds the stream's name, unless it is empty, to the logs, metrics and errors of the `with` block."""
    try:
        with labelled(STREAM, name):
            yield
    except EmbedstreamError as error:
        if name and not isinstance(error, EngineError):  # All streams share the model.
            error.args = (f"Stream {name}: {error}",)
        raise


class PerRole:
    """A metric that gains the label `role` if the process runs several roles."""

    variables: tuple[ContextVar[str], ...] = (ROLE,)  # the labels that the metric can gain

    def __init__(self, make: Callable[..., Any], name: str, meaning: str, *labels: str) -> None:
        self._make = partial(make, name, meaning, *labels)
        self.has_labels = bool(labels)
        self._added: list[ContextVar[str]] = []
        self.metric = self._make()

    def split(self, unregister: Callable[[Any], None], variables: Sequence[ContextVar[str]]) -> None:
        """Replaces the metric with one that has a label for each of the `variables` that applies to it."""
        if added := [each for each in self.variables if each in variables]:
            unregister(self.metric)
            self.metric, self._added = self._make(*(each.name for each in added)), added

    def labels(self, *values: str) -> Any:
        if self._added:
            return self.metric.labels(*values, *[each.get() for each in self._added])
        return self.metric.labels(*values) if values else self.metric

    def inc(self, amount: float = 1) -> None:
        self.labels().inc(amount)

    def set(self, value: float) -> None:
        self.labels().set(value)

    def observe(self, value: float) -> None:
        self.labels().observe(value)


class PerStream(PerRole):
    """A metric that also gains the label `stream` if the process runs several streams."""

    variables = (STREAM, ROLE)
