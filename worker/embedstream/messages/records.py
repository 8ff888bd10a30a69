"""What passes between a broker and the pipeline: one input record ends in one outcome."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from embedstream.errors import BadMessage

MAX_MESSAGE_BYTES = 8 << 20

# Names are bytes, since they need not be UTF-8. Only Kafka has null values.
Headers = Sequence[tuple[bytes, bytes | None]]

DLQ_REASON = b"dlq.reason"
DLQ_DETAIL = b"dlq.detail"
DLQ_SOURCE = b"dlq.source"
DLQ_GROUP = b"dlq.group"
DLQ_ID = b"dlq.id"  # the id as the worker read it, where it could
DLQ_CUT = b"dlq.cut"  # only on a letter that was cut: the original's size in bytes
REPLAY_GROUP = b"dlq.replay.group"  # a replay is for this group alone
REPLAY_SOURCE = b"dlq.replay.source"  # the first source, which is the id of a message that has none


@dataclass(slots=True, eq=False)
class Record:
    """One Kafka record or Redis entry, as it was read."""

    source: str  # topic/partition/offset or stream/entry-id
    key: bytes | None
    value: bytes | None
    headers: Headers
    size: int  # bytes of key, value and headers
    timestamp_ms: int
    is_entry: bool = False  # Redis: all fields stand in `headers`, and there is no key or value
    receipt: Any = None  # the broker's own bookkeeping
    id: str | None = None  # set on decoding, before any later record is settled; None if there is none
    dropped: bool = False  # set by the broker when the record is no longer this worker's

    def header(self, name: bytes) -> bytes | None:
        """The last value under this name."""
        for found, value in reversed(self.headers):
            if found == name:
                return value
        return None


class Kind(StrEnum):
    EMBEDDED = "embedded"
    DEAD_LETTER = "dead_letter"
    DELETED = "deleted"
    SKIPPED = "skipped"


# An id and its encoded result. None deletes the id, in the broker's own way.
Output = tuple[str, bytes | None]

# One hash for each part of a document. None stands for a part that a change event left out as unchanged.
Digest = tuple[bytes | None, ...]
DIGEST_PART_BYTES = 16


def chunk_id(document_id: str, index: int) -> str:
    return f"{document_id}#{index}"


@dataclass(slots=True)
class Change:
    """What an outcome does to a tracked document."""

    id: str
    chunked: bool
    digest: Digest = ()  # empty for a delete


@dataclass(slots=True, eq=False)
class Outcome:
    record: Record
    kind: Kind
    outputs: Sequence[Output] = ()
    headers: Headers = ()  # to copy to every output
    fault: BadMessage | None = None  # of a dead letter
    change: Change | None = None  # only when documents are tracked; a SKIPPED one is a claim to verify
    tokens: int = 0
    truncated: bool = False

    @classmethod
    def dead_letter(cls, record: Record, fault: BadMessage) -> "Outcome":
        # A traceback would keep the decoder's frames, and the message in them, alive.
        return cls(record, Kind.DEAD_LETTER, fault=BadMessage(fault.reason, fault.detail))
