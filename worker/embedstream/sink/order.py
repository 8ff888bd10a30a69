"""Decides which record of the output is the newest version of each row. No I/O.

The sink and `verify` both use this module, so that they agree on what the store must hold.

A row's version holds the output position of the record that last changed the row. If the worker leaves the
ordering of a document's updates to the sink, the row's version also holds the position of the input message
that produced that record. If two versions both have an
input position, we compare those positions. Otherwise we compare their output positions. We cannot rely on the
order in which we read the records, because one id can have records in several partitions after partitions are
added to the output.

The store saves the version of each row, and of each recently deleted row. To the store, a version is opaque
text.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from embedstream.errors import EmbedstreamError
from embedstream.messages.origin import origin_timestamp
from embedstream.messages.records import Record
from embedstream.messages.versions import (
    INPUT_ID_HEADER,
    SOURCE_HEADER,
    TIMESTAMP_HEADER,
    Version,
    supersedes,
)
from embedstream.stores.rows import IndexRow, Writes, read_row


class RowVersion(NamedTuple):
    source: str  # the record's position in the output: topic/partition/offset or stream/entry-id
    timestamp_ms: int  # when the record was published
    deleted: bool
    input: Version | None
    # The `source` of the first record that ever had this id, or empty if that is unknown. After a rollback,
    # this field shows whether a lost record created the row, or only replaced an existing row (see undo.py).
    first: str = ""

    def supersedes(self, stored: "RowVersion") -> bool:
        if self.input and stored.input:
            return supersedes(self.input, stored.input)
        return supersedes(self._in_output(), stored._in_output(), in_order=True)

    def encode(self) -> str:
        return orjson.dumps([*self[:3], self.first, *(self.input or ())]).decode()

    @classmethod
    def decode(cls, text: str) -> "RowVersion":
        source, timestamp_ms, deleted, first, *in_input = orjson.loads(text)
        return cls(source, timestamp_ms, deleted, Version(*in_input) if in_input else None, first)

    def _in_output(self) -> Version:
        return Version(self.source.rpartition("/")[0], 0, self.timestamp_ms, self.deleted)


class RowChange(NamedTuple):
    id: str
    row: IndexRow | None  # None for a delete
    version: RowVersion


@dataclass
class Changes:
    """The changes that a page of output records makes, in the order in which the records were read."""

    rows: list[RowChange] = field(default_factory=list)
    # Maps each (fingerprint, dimensions) in the page to the position of the first result that has this pair,
    # so that an error can point at a result from the wrong model.
    fingerprints: dict[tuple[str, int], str] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)  # the positions of the records that are not results
    input_timestamps: list[int] = field(default_factory=list)  # when each change entered the input, in ms

    @property
    def delay_seconds(self) -> float:
        """How long after its input the page's last change was published."""
        return (self.rows[-1].version.timestamp_ms - self.input_timestamps[-1]) / 1000 if self.rows else 0

    @property
    def ids(self) -> list[str]:
        return list({change.id: None for change in self.rows})


def changes_of(records: Iterable[Record]) -> Changes:
    changes = Changes()
    for record in records:
        try:
            row_id, row, result = read_row(record)
        except (EmbedstreamError, UnicodeDecodeError, RecursionError):
            changes.unreadable.append(record.source)
            continue
        deleted = row is None
        changes.input_timestamps.append(origin_timestamp(record, result))
        in_input = _input_version(record, result, deleted)
        changes.rows.append(
            RowChange(row_id, row, RowVersion(record.source, record.timestamp_ms, deleted, in_input))
        )
        if row:
            changes.fingerprints.setdefault((result["fingerprint"], len(row.vector)), record.source)
    return changes


def resolve(
    changes: Iterable[RowChange], stored: Mapping[str, str], *, is_exhaustive: bool = False
) -> tuple[Writes, list[RowChange]]:
    """Returns the net effect of the changes, and the changes that lost to a newer version.

    `stored` holds the encoded version that the store has for each id, if it has one. `is_exhaustive` says
    that every row in the store has a version, so that an id without a version is new.
    """
    newest: dict[str, RowChange] = {}
    firsts: dict[str, str] = {}
    superseded = []
    for change in changes:
        if earlier := newest.get(change.id):
            wins = change.version.supersedes(earlier.version)
        elif change.id in stored:
            saved = RowVersion.decode(stored[change.id])
            wins, firsts[change.id] = change.version.supersedes(saved), saved.first
        else:
            wins, firsts[change.id] = True, change.version.source if is_exhaustive else ""
        if wins:
            newest[change.id] = change
        else:
            superseded.append(change)
    writes = Writes(
        rows=[change.row for change in newest.values() if change.row],
        deletes=[change.id for change in newest.values() if not change.row],
        versions={
            name: RowVersion(*each.version[:4], firsts[name]).encode() for name, each in newest.items()
        },
    )
    return writes, superseded


def _input_version(record: Record, result: Mapping[str, Any], deleted: bool) -> Version | None:
    if (topic_id := record.header(INPUT_ID_HEADER)) is None:
        return None
    source = record.header_text(SOURCE_HEADER) or str(result.get("source"))
    partition, _, offset = source.rpartition("/")
    try:
        timestamp_ms = int(record.header_text(TIMESTAMP_HEADER) or result["timestamp"])
        return Version(partition, int(offset), timestamp_ms, deleted, topic_id.decode())
    except (KeyError, TypeError, ValueError):  # Another program has copied our header to its own record.
        return None
