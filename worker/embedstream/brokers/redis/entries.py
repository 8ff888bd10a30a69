"""Stream entries <-> records. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any

from embedstream.brokers.letters import letter_headers
from embedstream.errors import BadMessage
from embedstream.messages.records import REPLAY_SOURCE, Record

# Lua's unpack fails near 8,000 values, and a letter and its replay each add a few fields.
MAX_LETTER_FIELDS = 3900
# Well under the 1 GiB at which Redis, by default, hangs up on a client.
MAX_COMMAND_BYTES = 256 << 20
_MESSAGE_FIELDS = (b"id", b"text", b"data", b"prompt_name", b"metadata", REPLAY_SOURCE)

Position = tuple[int, int]


def position(entry_id: bytes) -> Position:
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds), int(sequence)


def as_map(flat: Sequence[Any]) -> dict[bytes, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def flatten(fields: Iterable[tuple[bytes, bytes | None]]) -> list[bytes]:
    return [part for name, value in fields for part in (name, value or b"")]


def to_record(stream: str, entry_id: bytes, flat: list[bytes], size: int) -> Record:
    """Its receipt is its entry id. Repeated fields stay, in their order."""
    fields = list(zip(flat[::2], flat[1::2], strict=True))
    milliseconds = int(entry_id.partition(b"-")[0])
    return Record(f"{stream}/{entry_id.decode()}", None, None, fields, size, milliseconds, True, entry_id)


def letter_fields(record: Record, fault: BadMessage, group: str) -> list[bytes]:
    fields = record.headers
    cut = len(fields) > MAX_LETTER_FIELDS or record.size > MAX_COMMAND_BYTES
    if cut:
        # What says which message it was comes first.
        own = [(name, value) for name in _MESSAGE_FIELDS if (value := record.header(name)) is not None]
        others = [field for field in fields[:MAX_LETTER_FIELDS] if field[0] not in _MESSAGE_FIELDS]
        kept = [*own, *others][:MAX_LETTER_FIELDS]
        share = MAX_COMMAND_BYTES // (16 * len(kept))
        fields = [(name[:share], (value or b"")[:share]) for name, value in kept]
    return flatten([*fields, *letter_headers(record, fault, group, cut=cut)])
