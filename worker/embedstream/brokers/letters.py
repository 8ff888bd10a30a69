"""The headers (on Redis, fields) that make a record a dead letter, and a dead letter a replay."""

from embedstream.errors import BadMessage
from embedstream.messages.records import (
    DLQ_CUT,
    DLQ_DETAIL,
    DLQ_GROUP,
    DLQ_ID,
    DLQ_REASON,
    DLQ_SOURCE,
    REPLAY_GROUP,
    REPLAY_SOURCE,
    Headers,
    Record,
)

MAX_DETAIL_CHARACTERS = 500
_LETTER_NAMES = frozenset({DLQ_REASON, DLQ_DETAIL, DLQ_SOURCE, DLQ_GROUP, DLQ_ID, DLQ_CUT})


def letter_headers(record: Record, fault: BadMessage, group: str, *, cut: bool = False) -> Headers:
    """Ours alone: they follow the record's own."""
    headers = [
        (DLQ_REASON, fault.reason.encode()),
        (DLQ_DETAIL, fault.detail[:MAX_DETAIL_CHARACTERS].encode(errors="replace")),
        (DLQ_SOURCE, record.source.encode()),
        (DLQ_GROUP, group.encode()),
    ]
    if record.id is not None:
        headers.append((DLQ_ID, record.id[:MAX_DETAIL_CHARACTERS].encode(errors="replace")))
    return [*headers, (DLQ_CUT, str(record.size).encode())] if cut else headers


def replay_headers(letter: Record, group: str) -> Headers:
    """All of the replay's: the original's, and the marks."""
    first_source = letter.header(REPLAY_SOURCE) or letter.header(DLQ_SOURCE)
    ours = _LETTER_NAMES | {REPLAY_GROUP, REPLAY_SOURCE}
    original = [(name, value) for name, value in letter.headers if name not in ours]
    return [*original, (REPLAY_GROUP, group.encode()), (REPLAY_SOURCE, first_source)]
