"""The broker interface of the command-line tools. It never joins the consumer group or commits for it."""

from collections.abc import AsyncGenerator, Awaitable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from embedstream.brokers.base import OutputReader
from embedstream.errors import EmbedstreamError
from embedstream.messages.records import Record

SINK_SILENT_SECONDS = 15  # A sink sends a heartbeat each second, and counts as stopped after this silence.


@dataclass(frozen=True)
class CheckResult:
    """The result of one check, which `embedstream check` prints as a line."""

    subject: str  # broker, topics, permissions, model, ...
    ok: bool
    detail: str  # for a failure, the cause and the fix
    error: type[EmbedstreamError] = EmbedstreamError  # the exception that `embedstream run` would raise


async def run_check(subject: str, check: Awaitable[str]) -> CheckResult:
    """Awaits a check, which either returns its detail text or raises an EmbedstreamError."""
    try:
        return CheckResult(subject, True, await check)
    except EmbedstreamError as error:
        return CheckResult(subject, False, str(error), type(error))


@dataclass(frozen=True)
class Progress:
    """The consumer group's progress through one partition or stream."""

    name: str  # topic/partition, or the stream
    lag: int  # uncommitted messages, including Redis's pending entries
    committed: int  # how many messages the group has committed so far; two readings give a rate
    produced: int  # how many messages have been written so far
    owner: str | None = None


@dataclass(frozen=True)
class GroupStatus:
    progress: Sequence[Progress]
    members: Sequence[str]
    dead_letters: int
    # The other topics or streams that the group has read. This field is set only if the group has never read
    # the configured input.
    other_inputs: Sequence[str] = ()


class Waiting(NamedTuple):
    """The first record of a partition or stream that a consumer group has not finished."""

    source: str
    timestamp_ms: int  # when the change entered the input, or 0 if that is unknown


class Backlog(Protocol):
    """Finds the work that waits for one output's workers and sinks (see freshness.py).

    A backlog connects when it is first used. Its methods raise BrokerError, as those of `Admin` do.
    """

    async def close(self) -> None: ...

    async def in_input(self, name: str, group: str) -> list[Waiting]:
        """Returns what waits for the workers' group in the input `name`, forwarded records included."""

    async def in_output(self, group: str) -> list[Waiting]:
        """Returns what waits for a sink's group. If the group does not exist, the whole output waits."""

    async def sinks(self) -> dict[str, bool]:
        """Returns whether each sink of the output is running, by the name of the sink's group."""


class Admin(OutputReader, Protocol):
    """Every method raises BrokerError, within a bounded time, if the broker is unavailable or refuses."""

    @property
    def backlog(self) -> Backlog: ...

    async def connect(self) -> None: ...

    async def close(self) -> None: ...

    async def check(self) -> list[CheckResult]:
        """Checks the connection, topics and permissions that a worker needs, without changing anything."""

    async def status(self) -> GroupStatus: ...

    async def backlog_start(self) -> list[str]:
        """Returns the input positions just before the group's first uncommitted messages.

        Pass them to `read` as `after`, to read everything that the group has not committed.
        """

    async def backlog_spans(self) -> dict[str, range]:
        """Returns the positions from the group's oldest uncommitted message to the end, by `Progress.name`.

        A partition or stream with no such message is left out. Messages that were removed before the group
        read them count as uncommitted. The positions are good only for comparing with later positions.
        """

    async def uncommitted(self, records: Sequence[Record]) -> list[Record]:
        """Given some records of the input, returns the records that the consumer group has not committed."""

    async def sinks(self) -> dict[str, int]:
        """Returns the lag of each sink that reads the output, by the name of the sink's consumer group."""

    async def send(self, messages: Sequence[tuple[str | None, bytes]]) -> list[tuple[int, str]]:
        """Appends (id, value) pairs to the input, creating it if needed, and waits for acknowledgement.

        Returns the index and the cause of each message that was rejected as too large. The others are sent.
        """

    def read(
        self, name: str, *, last: int | None = None, follow: bool = False, after: Iterable[str] = ()
    ) -> AsyncGenerator[list[Record], None]:
        """Yields batches of records from a topic or stream. A missing topic or stream reads as empty.

        Reading starts at the beginning, or at the newest `last` records. It stops at the current end, unless
        `follow` is set. To resume an earlier read, take the last record that the read yielded from each
        partition, and pass the `Record.source` of each in `after`.
        """

    async def await_transactions(self, name: str) -> bool:
        """Waits a few seconds for open transactions to end.

        Returns whether everything that had been written before the call has become readable.
        """

    async def retains(self, sources: Sequence[str]) -> list[bool]:
        """Returns, for each `Record.source`, whether all the input after that record still exists.

        Retention, compaction or trimming may have removed some of that input.
        """

    async def replayed(self, dead_letters: Sequence[Record]) -> list[bool]:
        """Returns whether each dead letter, as yielded by `read`, has already been replayed."""

    async def replay(self, dead_letters: Sequence[Record]) -> int:
        """Sends each dead letter's original message back to its input partition, with replay headers.

        Sending a message and recording it as replayed are one atomic step. Dead letters that were already
        replayed are skipped. Returns the number of messages sent.
        """
