"""The versions of a vector table's rows, which are saved in the table `embedstream_versions`.

The versions are not a column of the vector table, because the user may own that table. So a restore can give
us rows and versions from different moments. To detect such a mismatch, we save each version with a digest (a
hash) of the row that it describes. For a delete, the digest is null. We trust a version only while its digest
matches the vector table.

The checkpoint's row has a random key, `versions_key`, under which the collection's versions are saved. The
key survives a rename and a restore. To forget all versions at once, a write replaces the key. `sweep` later
removes the versions whose key is no longer in use, and the versions of rows that were deleted long ago.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from psycopg import Connection, errors

from embedstream.messages.versions import DELETE_MARKER_SECONDS
from embedstream.stores.base import PAGE_ROWS
from embedstream.stores.postgres.extension import Pgvector, pack_texts
from embedstream.stores.postgres.schema import CHECKPOINT_TABLE, DIGEST, VERSION_TABLE
from embedstream.stores.postgres.table import VectorTable
from embedstream.stores.postgres.values import key_of, reported_id

SWEEP_ROWS = 5000

_SELECT = f"""
SELECT id, version, digest IS NOT DISTINCT FROM (SELECT {DIGEST} FROM {{table}} WHERE id = saved.id)
FROM {VERSION_TABLE} AS saved
WHERE versions_key = (SELECT versions_key FROM {CHECKPOINT_TABLE} WHERE collection = to_regclass($1))
"""
# OFFSET 0 makes the planner look up each id in the index. Without it, the planner would read all of a
# collection's versions whenever the statistics say that the collection has few versions.
_READ = f"""
SELECT found.* FROM unnest($2::text[]) AS wanted (wanted_id),
    LATERAL ({_SELECT} AND id = wanted_id OFFSET 0) AS found
"""
_SCAN = f"{_SELECT} AND ($2::text IS NULL OR id > $2) ORDER BY id LIMIT $3"
# The recursive query `keys` lists the distinct keys, with one index lookup for each key.
_SWEEP = f"""
WITH RECURSIVE keys (key) AS (
    (SELECT versions_key FROM {VERSION_TABLE} ORDER BY 1 LIMIT 1)
    UNION ALL
    SELECT (SELECT versions_key FROM {VERSION_TABLE} WHERE versions_key > key ORDER BY 1 LIMIT 1)
    FROM keys WHERE key IS NOT NULL
), unused AS (
    SELECT ctid FROM {VERSION_TABLE} WHERE versions_key = (
        SELECT key FROM keys WHERE key IS NOT NULL AND NOT EXISTS (
            SELECT FROM {CHECKPOINT_TABLE} JOIN pg_class ON oid = collection WHERE versions_key = key
        ) LIMIT 1
    ) LIMIT $1 FOR UPDATE SKIP LOCKED
), expired AS (
    SELECT ctid FROM {VERSION_TABLE} WHERE deleted_at < now() - make_interval(secs => $2)
    LIMIT $1 FOR UPDATE SKIP LOCKED
)
DELETE FROM {VERSION_TABLE} WHERE ctid = ANY(ARRAY(TABLE unused UNION ALL TABLE expired))
"""
# Until a sink has migrated a collection of an earlier release, the collection has no versions.
_NOT_MIGRATED = (errors.UndefinedTable, errors.UndefinedColumn)


def read(
    connection: Connection[Any],
    table: VectorTable,
    pgvector: Pgvector,
    ids: Sequence[str],
    of_edited_rows: bool,
) -> dict[str, str]:
    ids_by_key = {key_of(each): each for each in ids}
    query = table.format(_READ, pgvector=pgvector.schema)
    with contextlib.suppress(*_NOT_MIGRATED):
        found = connection.execute(query, [table.quoted, pack_texts(ids_by_key)]).fetchall()
        return {ids_by_key[key]: version for key, version, matches in found if matches or of_edited_rows}
    return {}


def scan(
    connection: Connection[Any], table: VectorTable, pgvector: Pgvector, of_edited_rows: bool
) -> Iterator[dict[str, str]]:
    query, last = table.format(_SCAN, pgvector=pgvector.schema), None
    with contextlib.suppress(*_NOT_MIGRATED):
        while found := connection.execute(query, [table.quoted, last, PAGE_ROWS]).fetchall():
            yield {reported_id(key): version for key, version, matches in found if matches or of_edited_rows}
            last = found[-1][0]


def sweep(connection: Connection[Any]) -> bool:
    """Removes a bounded number of obsolete versions, and returns whether there may be more."""
    return connection.execute(_SWEEP, [SWEEP_ROWS, DELETE_MARKER_SECONDS]).rowcount > 0
