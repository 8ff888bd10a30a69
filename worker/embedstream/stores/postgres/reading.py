"""Reads a vector table's rows in the form that `verify` compares, and lists its documents."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from psycopg import Connection, sql

from embedstream.engine.jobs import Vectors
from embedstream.messages.parse import parse_exactly
from embedstream.stores.base import PAGE_BYTES, PAGE_ROWS
from embedstream.stores.content import NO_VECTOR, content_of
from embedstream.stores.postgres.extension import Pgvector
from embedstream.stores.postgres.table import VectorTable
from embedstream.stores.postgres.values import cells_of, keys_of, reported_id, shortened_text
from embedstream.stores.rows import IndexRow, StoredRow

_FIRST_PAGE_ROWS = 32
_COLUMNS = "id, document_id, chunk, text, metadata::text, {pgvector}.vector_send(embedding) AS embedding"
_FETCH = f"SELECT {_COLUMNS} FROM {{table}} WHERE id = ANY($1::text[])"
# Returns the next $1 rows. The page ends early, as soon as its rows add up to $2 bytes or more.
_PAGE = f"""
SELECT id, document_id, chunk, text, metadata, embedding FROM (
    SELECT *, sum(
        octet_length(id)::bigint + coalesce(octet_length(document_id), 0) + coalesce(octet_length(text), 0)
        + coalesce(octet_length(metadata), 0) + coalesce(octet_length(embedding), 0)
    ) OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
    FROM (SELECT {_COLUMNS} FROM {{table}} WHERE {{start}} ORDER BY id LIMIT $1) AS next_rows
) AS measured WHERE coalesce(bytes_before, 0) < $2 ORDER BY id
"""
_DOCUMENT_IDS = """
SELECT id, document_id FROM {table} WHERE {start} AND starts_with(document_id, $2) ORDER BY id LIMIT $1
"""
_METADATA = "SELECT document_id, metadata::text FROM {table} WHERE id = ANY($1::text[])"


def scan(connection: Connection[Any], table: VectorTable, pgvector: Pgvector) -> Iterator[list[StoredRow]]:
    """Reads in the order of the primary key. Each page is one statement, so no transaction stays open."""
    limit = _FIRST_PAGE_ROWS
    after: list[str] = []
    while True:
        start = sql.SQL("id > $3" if after else "id IS NOT NULL")
        query = table.format(_PAGE, pgvector=pgvector.schema, start=start)
        if not (found := connection.execute(query, [limit, PAGE_BYTES, *after], binary=True).fetchall()):
            return
        # The server computes the size of all `limit` rows, even those that do not fit in the page. So we base
        # the next limit on the number of rows that did fit.
        limit, after = min(PAGE_ROWS, 2 * len(found)), [found[-1][0]]
        yield [_stored_row(*cells, _vector(data)) for *cells, data in found]


def fetch(
    connection: Connection[Any], table: VectorTable, pgvector: Pgvector, ids: Sequence[str]
) -> list[StoredRow]:
    found = connection.execute(table.format(_FETCH, pgvector=pgvector.schema), [keys_of(ids)], binary=True)
    return [_stored_row(*cells, _vector(data)) for *cells, data in found]


def document_ids(connection: Connection[Any], table: VectorTable, prefix: str) -> Iterator[list[str]]:
    after: list[str] = []
    while True:
        query = table.format(_DOCUMENT_IDS, start=sql.SQL("id > $3" if after else "id IS NOT NULL"))
        if not (found := connection.execute(query, [PAGE_ROWS, prefix, *after]).fetchall()):
            return
        after = [found[-1][0]]
        yield list(dict.fromkeys(document_id for _, document_id in found))


def metadata(
    connection: Connection[Any], table: VectorTable, ids: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    for document_id, text in connection.execute(table.format(_METADATA), [keys_of(ids)]):
        yield document_id, parse_exactly(text or "null")


def as_stored(row: IndexRow) -> StoredRow:
    return _stored_row(*cells_of(row), row.vector)


def _stored_row(*cells: Any) -> StoredRow:
    key, document_id, chunk, text, metadata, vector = cells
    # A long text is compared in its shortened form, because the table may hold it in either form.
    fields = [document_id, chunk, text and shortened_text(text)]
    return StoredRow(reported_id(key), content_of(fields, (metadata or "null").encode()), vector)


def _vector(data: bytes | None) -> Vectors:
    return NO_VECTOR if data is None else np.frombuffer(data, ">f4", offset=4).astype(np.float32)
