"""What the pipeline asks of a broker. Everything here is called on the event loop.

A fetched record stays in flight until the broker reports it committed or dropped, exactly one of the
two. A fault that waiting can cure is ridden out; any other raises BrokerError.
"""

from collections.abc import Sequence
from typing import Protocol

from embedstream.messages.records import Outcome, Record


class Listener(Protocol):
    def committed(self, outcomes: Sequence[Outcome]) -> None:
        """These are durable. They may differ from those settled: too large, superseded, or blamed."""

    def dropped(self, records: Sequence[Record]) -> None:
        """These are no longer ours, and are marked so. Settling one later does nothing."""

    def skip_refused(self, records: Sequence[Record]) -> None:
        """These were settled as unchanged, but are not. They keep their place and need a new outcome."""


class Broker(Protocol):
    @property
    def ready(self) -> bool:
        """Whether the broker is answering, and accepting our output."""

    @property
    def lag(self) -> int | None:
        """Input that the whole group has not committed, as last measured."""

    @property
    def largest_result(self) -> int:
        """The most bytes that the output takes for one result, once connected."""

    async def connect(self) -> None:
        """Log in, check or create the topics and note the input's end. Does not join the group."""

    async def latest_output(self) -> bytes | None:
        """The newest result on the output that is not a delete. BrokerError if it cannot be read."""

    async def run(self) -> None:
        """Join the group; publish, commit and keep membership until cancelled, which follows `finish`."""

    async def fetch(self) -> list[Record]:
        """The next records that there is room for: at once if any wait, else none within a second.

        Not cancelled before `finish` has returned. A record suspected of killing workers comes alone,
        with nothing else in flight.
        """

    async def digests(self, records: Sequence[Record]) -> list[bytes | None]:
        """The stored digest of each record's document: a hint, so None will do when the broker is away."""

    def settle(self, outcomes: Sequence[Outcome]) -> None:
        """Take outcomes, in any order. They are published in order, and only then committed."""

    async def drained(self) -> bool:
        """Whether the group has committed all that `connect` saw. False while that is unknown."""

    async def finish(self, timeout: float) -> None:
        """Fetch no more. Return once nothing is in flight, or at the timeout."""

    async def close(self) -> None:
        """Give back what is uncommitted, with no blame, and leave. Takes two seconds at most."""
