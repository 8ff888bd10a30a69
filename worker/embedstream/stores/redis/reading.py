"""Reads a vector set's rows for `verify`, and lists its documents, with commands that each finish quickly."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import redis

from embedstream.messages.parse import parse_exactly
from embedstream.stores.content import NO_VECTOR, STORE_ID_SUFFIX
from embedstream.stores.redis import scripts
from embedstream.stores.redis.search import SLICE_BYTES, SLICE_ROWS, fetch_payloads
from embedstream.stores.rows import StoredRow

_BINARY_NAME = re.compile(f"bytes ((?:[0-9a-f]{{2}})+){STORE_ID_SUFFIX}")


def name_of(row_id: str) -> bytes:
    """Returns an element's name, for a result's id or a `StoredRow.id`."""
    if row_id.endswith(STORE_ID_SUFFIX) and (binary := _BINARY_NAME.fullmatch(row_id)):
        name = bytes.fromhex(binary[1])
        if _id_of(name) == row_id:
            return name
    return row_id.encode()


def scan(client: redis.Redis, key: str) -> Iterator[list[StoredRow]]:
    for names in _names(client, key):
        yield from read_rows(client, key, names)


def read_rows(client: redis.Redis, key: str, names: Sequence[bytes]) -> Iterator[list[StoredRow]]:
    """Yields the rows that exist, in pages of about SLICE_BYTES."""
    done = 0
    while wanted := names[done : done + SLICE_ROWS]:
        reply = client.execute_command("EVAL_RO", scripts.READ_ROWS, 1, key, SLICE_BYTES, *wanted)
        done += len(reply) // 2
        yield [
            # Another program may have replaced the set with a quantized set, whose vectors are not floats.
            StoredRow(_id_of(name), payload, NO_VECTOR if len(vector) % 4 else np.frombuffer(vector, "<f4"))
            for name, payload, vector in zip(wanted, reply[::2], reply[1::2], strict=False)
            if vector is not None
        ]


def document_ids(client: redis.Redis, key: str, prefix: str) -> Iterator[list[str]]:
    # A name such as "a#1" can belong to a chunk of the document "a", or to a whole document. Only the row's
    # payload tells which.
    for names in _names(client, key, prefix.encode()):
        ids = (document_id for document_id, _ in documents_of(client, key, names))
        yield list(dict.fromkeys(each for each in ids if each.startswith(prefix)))


def documents_of(client: redis.Redis, key: str, names: Sequence[bytes]) -> Iterator[tuple[str, Any]]:
    """Yields the document id and the metadata of each row. A missing or damaged row is skipped."""
    done = 0
    while wanted := names[done : done + SLICE_ROWS]:
        payloads = fetch_payloads(client, key, wanted)
        done += len(payloads)
        for payload in payloads:
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                fields = parse_exactly(payload)
                if isinstance(fields["document_id"], str):
                    yield fields["document_id"], fields["metadata"]


def _names(client: redis.Redis, key: str, prefix: bytes = b"") -> Iterator[list[bytes]]:
    # The byte FF occurs in no UTF-8 text, so it sorts after every name that has the prefix.
    start, end = (b"[" + prefix, b"(" + prefix + b"\xff") if prefix else (b"-", b"+")
    try:
        while names := client.execute_command("VRANGE", key, start, end, SLICE_ROWS):
            yield names
            start = b"(" + names[-1]
    except redis.ResponseError as error:
        if not str(error).startswith("unknown command"):
            raise
        # Before Redis 8.4, a set can be listed only all at once.
        yield [name for name in client.execute_command("VRANDMEMBER", key, 2**62) if name.startswith(prefix)]


def _id_of(name: bytes) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:  # Another program has added this element.
        return f"bytes {name.hex()}{STORE_ID_SUFFIX}"
