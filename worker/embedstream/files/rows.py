"""What a file's row becomes: an input message, or the reason why it cannot be one."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from embedstream.errors import BadMessage
from embedstream.messages.encode import pack
from embedstream.messages.parse import MAX_DEPTH, parse_json
from embedstream.messages.records import MAX_MESSAGE_BYTES

# Above a message's limit, since a row may hold large fields that are not sent.
MAX_ROW_CHARACTERS = 64 << 20
# Stands for bytes that the file's encoding does not allow. No text can hold it: it is half a character.
UNDECODABLE = "\udcff"

TOO_LONG = f"the row is over {MAX_ROW_CHARACTERS >> 20} MiB. Split it"
TOO_DEEP = f"the JSON is nested too deeply: the limit is {MAX_DEPTH} levels"
BINARY = "the row holds binary data"
WRONG_ENCODING = "the row is not valid Unicode. If the file is not UTF-8, give --encoding, such as cp1252"

_ID_BYTES = 12


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    id: str
    data: bytes  # a JSON map in the input format


@dataclass(frozen=True, slots=True)
class BadRow:
    line: int
    cause: str


# A line number, and the fields found there.
Parsed = tuple[int, dict[str, Any]]


class RowFault(Exception):
    """This row is bad, and the next may be fine."""


def make_row(line: int, message: dict[str, Any]) -> Row:
    """A message with no id is named by its content, so that it can only ever replace itself."""
    if "id" not in message:
        message = {"id": hashlib.sha256(_encode(message)).hexdigest()[: 2 * _ID_BYTES], **message}
    data = _encode(message)
    if len(data) > MAX_MESSAGE_BYTES:
        raise RowFault(
            f"the message is {len(data):,} bytes, and the limit is {MAX_MESSAGE_BYTES >> 20} MiB. Split it"
        )
    return Row(line, str(message["id"]), data)


def _encode(message: dict[str, Any]) -> bytes:
    try:
        data = pack(message, "json")
        if data.count(b"{") + data.count(b"[") > MAX_DEPTH:
            parse_json(data)
    except BadMessage:
        raise RowFault(_why_not_json(message)) from None
    return data


def _why_not_json(message: dict[str, Any]) -> str:
    try:
        json.dumps(message, ensure_ascii=False, allow_nan=False, default=str).encode()
    except UnicodeEncodeError:
        return WRONG_ENCODING
    except ValueError:
        return "the metadata holds NaN or an infinity, which JSON cannot carry. Use null"
    except RecursionError:
        pass
    return TOO_DEEP
