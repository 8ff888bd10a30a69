"""The broker interface of a sink, which reads the output from the position in the sink's checkpoint.

A feed retries retriable errors itself, and raises BrokerError for fatal errors. If the output has lost
records, the feed reports the loss in the `FeedPage` that it returns, and goes on. The caller decides whether
to stop.
"""

import logging
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from embedstream.errors import SettingsError
from embedstream.messages.manifest import Manifest, why_incomplete
from embedstream.messages.records import Record

log = logging.getLogger(__name__)

SINK_GROUP_PREFIX = "embedstream.sink."  # sinks report their positions in groups with this prefix


@dataclass(frozen=True)
class Position:
    """How far a sink has read the output. Every record before the position has been read.

    A partition that is missing from `positions` has not been read at all. So `Position()` is the start of the
    output for a new, empty collection. We call reading from there a "first fill". A position that has only an
    `origin` is also the start of the output, but it is used when the collection already has rows.

    The field names are stored as JSON in checkpoints, so they must not change.
    """

    origin: str = ""  # distinguishes this output from another topic or stream with the same name
    # Maps each partition to a list of integers, such as [offset]. A later record has a greater list. At most
    # the first two integers identify the record, and a feed may add more for its own use.
    positions: dict[str, list[int]] = field(default_factory=dict)
    # Kafka: every tombstone that the reader still needs is kept until at least this time plus the topic's
    # delete.retention.ms (see kafka/tombstones.py). It is 0 if the time is unknown.
    as_of_ms: int = 0
    # Kafka: the time of the topic's first record, or 0 if that is unknown. No tombstone can be older.
    began_ms: int = 0

    # The sink fills in the remaining fields for its checkpoint (see sink/undo.py). Feeds ignore them.
    # True if the output has lost records after this position, and the store may still hold rows that those
    # records wrote.
    undoing: bool = False
    # If a row was written before these offsets, the store may have no saved version for it. None means the
    # same offsets as `positions`.
    versions_from: dict[str, list[int]] | None = None

    def at_start(self) -> "Position":
        """Returns the start of the same output, for a collection that already has rows of unknown age."""
        return Position(self.origin, as_of_ms=self.began_ms, began_ms=self.began_ms)

    def reaches(self, other: "Position") -> bool:
        """Returns whether this position is at or past `other` in every partition."""
        return all(self.positions.get(name, [0] * len(at)) >= at for name, at in other.positions.items())

    def is_past(self, end: "Position") -> bool:
        """Returns whether this position is beyond `end`, a result of `Feed.end`, in some partition."""
        return any(self.positions.get(name, [])[: len(at)] > at for name, at in end.positions.items())

    def min_with(self, other: "Position") -> "Position":
        """Returns the earlier of the two positions in each partition."""
        shared = self.positions.keys() & other.positions.keys()
        return replace(
            self,
            positions={name: min(self.positions[name], other.positions[name]) for name in shared},
            as_of_ms=min(self.as_of_ms, other.as_of_ms),
            undoing=self.undoing or other.undoing,
        )


class FeedPage(NamedTuple):
    records: list[Record]
    position: Position  # the position after these records
    # A clause that says what was, or may have been, removed between the previous position and this page. The
    # first page also reports records that were removed from the start of the output. A read that continues
    # from `position` does not repeat the report.
    lost: str = ""
    # True if the output has lost records that the sink had already read. The page is then empty, and
    # `position` has moved back to a point before which nothing was lost.
    rolled_back: bool = False
    lost_count: int = 0  # an upper bound on the number of lost records, or 0 if the number is unknown


class Feed(Protocol):
    @property
    def ready(self) -> bool:
        """Whether the broker is responding."""

    async def connect(self) -> None: ...

    async def close(self) -> None: ...

    def seek(self, position: Position) -> None: ...

    async def read(self, count: int, size: int) -> FeedPage:
        """Returns up to `count` committed records that total about `size` bytes.

        Returns at once if records are available, and otherwise within a second. Raises SettingsError if the
        position belongs to another topic or stream of the same name. That happens, for example, when the
        output has been deleted and created again.
        """

    async def end(self) -> Position:
        """Returns the position after everything that has been written so far."""

    def is_before(self, source: str, position: Position) -> bool:
        """Returns whether the record with this `Record.source` lies before the position."""

    async def manifest(self) -> Manifest | None:
        """Returns the output's manifest, or None if there is none or this user may not read it.

        The call is cheap enough to repeat every second or two.
        """

    async def missing_start(self) -> str | None:
        """Returns a clause that says why the output does not hold its whole history, or None if it does.

        Records that were removed by compaction do not count as missing.
        """

    async def holes_end(self) -> Position:
        """Returns the position before which single records may have been deleted by hand, as with XDEL.

        Before that position, the last record that the output holds for a row may not be the last record that
        was published for that row.
        """

    @property
    def may_report(self) -> bool:
        """False once the broker has refused to let `report_position` write to the sink's group."""

    async def report_position(self, position: Position, *, stopping: bool = False) -> int:
        """Stores the position and a heartbeat in the sink's consumer group, and returns the sink's lag.

        If the sink is `stopping`, its heartbeat is removed instead.

        The position in the group is for `embedstream status`, for other monitors, and for other sinks that
        trim the output. After a restart, the sink resumes from the checkpoint in its store.
        """

    async def check_can_trim(self) -> None:
        """Raises the error that `trim` would raise, if any. Changes nothing."""

    async def trim(self, position: Position) -> None:
        """Removes the records before the position, except any that another consumer group still needs."""


def incomplete_clause(output: str, manifest: Manifest | None) -> str | None:
    """Returns a clause that says why the manifest marks the output as incomplete, or None if it does not."""
    return why_incomplete(output, manifest) if manifest else None


def results_were(count: int) -> str:
    return "1 result was" if count == 1 else f"{count:,} results were"


def report_rollback(where: str) -> None:
    log.error("%s has lost results that this sink had read, as can happen in a failover or a restore.", where)


def output_replaced_error(name: str) -> SettingsError:
    return SettingsError(
        f"The store was filled from another topic or stream named {name}, which has since been deleted or "
        "is on another broker. "
        f"Nothing in the current {name} would remove the old rows.\n"
        "Point --broker at the broker that filled the store, or give a new --collection. A new collection "
        f"gets only what the current {name} holds, so send again any document that the broker has lost."
    )
