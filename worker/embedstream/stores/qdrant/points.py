"""Converts between rows and Qdrant's points. No I/O.

Besides the row's fields, a point's payload has the row's `version`, and the `fence` of the writer that stored
the point (see store.py). A deleted row becomes a marker: a point with no vector, whose payload has only `id`,
`version`, `fence` and `deleted_at`. No search can find a point that has no vector.
"""

import re
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
from qdrant_client import models

from embedstream.messages.parse import LongNumber
from embedstream.stores.content import NO_VECTOR, STORE_ID_SUFFIX, content_of
from embedstream.stores.payloads import payload_of
from embedstream.stores.qdrant.checkpoint import ID_PREFIX
from embedstream.stores.rows import IndexRow, StoredRow

VERSION, FENCE, DELETED_AT = "version", "fence", "deleted_at"
REQUEST_BYTES = 24 << 20  # A server accepts 32 MB by default.
_BYTES_PER_NUMBER = 24  # an estimate, for one element of a vector in JSON
_MAX_ID_CHARACTERS = 10_000  # A marker, or a point that is too large, keeps only this much of its id.
_FIELDS = ("terms", "id", "document_id", "chunk", "text")
_NAMED_BY_POINT = re.compile(f"point (?:([0-9]{{1,20}})|([0-9a-f-]{{36}})){STORE_ID_SUFFIX}")

PointId = int | str
SizedPoint = tuple[models.PointStruct, int]  # a point, and about how many bytes it takes in a request


def point_id(row_id: str) -> str:
    """Returns the UUID for a row's id. Qdrant accepts only integers and UUIDs as ids."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, row_id))


def key_of(row_id: str) -> PointId:
    """Returns the point's id, for a result's id or a `StoredRow.id`."""
    if named := _NAMED_BY_POINT.fullmatch(row_id):
        return named[2] or int(named[1])
    return point_id(row_id)


def is_named_by_point(row_id: str) -> bool:
    return bool(_NAMED_BY_POINT.fullmatch(row_id))


def stored_id(row_id: str) -> str:
    return row_id if len(row_id) < _MAX_ID_CHARACTERS else _named_by_point(point_id(row_id))


def id_of(point: models.Record) -> str:
    """Returns the row's id from the payload.

    If that id is missing or does not hash to the point's id, we return a name made from the point's id.
    """
    row_id = (point.payload or {}).get("id")
    if isinstance(row_id, str) and point_id(row_id) == str(point.id):
        return stored_id(row_id)
    return _named_by_point(point.id)


def document_id_of(point: models.Record) -> str | None:
    """Returns None for a point that is not a row, such as a marker or a copy of the checkpoint."""
    return found if isinstance(found := (point.payload or {}).get("document_id"), str) else None


def row_point(row: IndexRow, version: str | None, fence: int) -> SizedPoint:
    payload, size = _fitted_payload(row)
    payload |= {VERSION: version, FENCE: fence}
    point = models.PointStruct(id=point_id(row.id), vector=row.vector.tolist(), payload=payload)
    return point, size + _BYTES_PER_NUMBER * len(row.vector)


def marker(row_id: str, version: str | None, fence: int) -> SizedPoint:
    payload = {
        "id": row_id[:_MAX_ID_CHARACTERS],
        VERSION: version,
        FENCE: fence,
        DELETED_AT: int(time.time()),
    }
    return models.PointStruct(id=key_of(row_id), vector={}, payload=payload), len(orjson.dumps(payload))


def split_into_requests(points: Iterable[SizedPoint], max_points: int) -> Iterator[list[models.PointStruct]]:
    request: list[models.PointStruct] = []
    total = 0
    for point, size in points:
        if request and (total + size > REQUEST_BYTES or len(request) == max_points):
            yield request
            request, total = [], 0
        request.append(point)
        total += size
    if request:
        yield request


def as_stored(row: IndexRow) -> StoredRow:
    return StoredRow(stored_id(row.id), _content(_fitted_payload(row)[0]), row.vector)


def stored_rows(points: Iterable[models.Record]) -> list[StoredRow]:
    """Returns the rows among the points. The markers and the checkpoint's copies are not rows."""
    return [
        StoredRow(
            id_of(point),
            _content(point.payload or {}),
            np.array(point.vector, np.float32) if isinstance(point.vector, list) else NO_VECTOR,
        )
        for point in points
        if point.vector or not (DELETED_AT in (point.payload or {}) or str(point.id).startswith(ID_PREFIX))
    ]


def fence_of(point: models.Record) -> int:
    return fence if isinstance(fence := (point.payload or {}).get(FENCE), int) else 0


def version_of(point: models.Record, since: int) -> str | None:
    """Returns the point's version, or None if the point's fence is lower than `since`."""
    version = (point.payload or {}).get(VERSION)
    return version if isinstance(version, str) and fence_of(point) >= max(since, 1) else None


def _fitted_payload(row: IndexRow) -> tuple[dict[str, Any], int]:
    """Returns the row's payload and its size. If the row is too large for one request, the payload is cut."""
    payload = payload_of(row)
    try:
        size = len(orjson.dumps(payload, option=orjson.OPT_PASSTHROUGH_DATACLASS))
    except TypeError:
        # We change a copy of the row, because the filter terms must always be computed from the original
        # numbers in its metadata.
        copy = replace(row)
        how = "a number in its metadata is too long, and became a string"
        copy.rewrite_metadata(_long_number_as_string, lambda key: key, how)
        payload["metadata"], row.altered = copy.metadata, copy.altered
        size = len(orjson.dumps(payload))
    if size > REQUEST_BYTES - _BYTES_PER_NUMBER * len(row.vector):
        payload |= {"id": row.id[:_MAX_ID_CHARACTERS], "document_id": row.document_id[:_MAX_ID_CHARACTERS]}
        payload |= {"text": row.text and row.text[:100_000], "metadata": None}
        row.altered = "it is too large for a request, so its metadata is left out and its text is cut"
        size = 1 << 20
    return payload, size


def _content(payload: dict[str, Any]) -> bytes:
    # A search needs every field to be present. So a missing field must not compare equal to a null field.
    fields = [payload.get(name, False) for name in _FIELDS]
    return content_of([*fields, "metadata" in payload], orjson.dumps(payload.get("metadata")))


def _named_by_point(point: Any) -> str:
    return f"point {point}{STORE_ID_SUFFIX}"


def _long_number_as_string(value: Any) -> Any:
    return value.digits if isinstance(value, LongNumber) else value
