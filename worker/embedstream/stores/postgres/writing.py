"""Writes a page of rows, with their versions and the checkpoint, and leaves out rows that the table refuses.

A write is normally a single statement. So a sink that freezes holds no lock, and another sink can take over.

A user's own column, constraint, index or trigger can refuse a row, and the whole statement then fails. We
repeat such a write in one transaction, and halve the page until we have found the refused rows. The error
does not say whether the row or the table is at fault: a new NOT NULL column refuses each row in the same way
as a CHECK refuses one bad row. So we leave a row out only after the table has accepted another row in the
same kind of write, an insert or an update. Without that evidence, the sink stops and nothing is changed.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import psycopg
from psycopg import sql

from embedstream.errors import StoreError, first_line
from embedstream.stores.base import Checkpoint
from embedstream.stores.postgres.checkpoint import FILENODE, LIVE_WITNESSES, SAME_ROWS
from embedstream.stores.postgres.extension import Pgvector, pack_texts, pack_vector
from embedstream.stores.postgres.schema import CHECKPOINT_TABLE, DIGEST, VERSION_TABLE
from embedstream.stores.postgres.table import VectorTable, transaction
from embedstream.stores.postgres.values import cells_of, key_of, keys_of, shortened_text, stored_id
from embedstream.stores.rows import IndexRow, Writes

# The SQLSTATE classes that a row's values can cause: bad data, a violated constraint, an exceeded limit, and
# an exception that a function has raised.
_REFUSALS = ("22", "23", "54", "2F", "38", "P0")
_LIMIT_EXCEEDED = "54000"
_CONTROL_ROWS = 8  # how many existing rows we try, to see whether the table accepts any row

# `embedstream_allowed` checks and locks the checkpoint, and the other steps do nothing unless it finds a row.
# The upsert skips unchanged rows. Digests are computed from what the table really holds, since a trigger may
# change a row. A user's ON DELETE CASCADE may already have removed a row that we are about to delete. That
# row's digest must still be subtracted from the checksum, so `embedstream_cascaded` reads the digest from the
# table of versions.
# The statement returns the number of remaining witnesses, or no row if the check failed.
# The parameters are: $1 the table; $2 the new checkpoint; $3 the expected version token; $4 the ids to
# delete; $5 to $10 the new rows, as an array for each column; $11 whether the table must still have rows;
# $12 and $13 ids and their versions; $14 the ids whose versions to forget; $15 a new key for the versions.
# A name that WITH defines hides any table of that name from the later steps. So the names start with
# `embedstream_`, and cannot be the name of a user's vector table.
_WRITE = f"""
WITH embedstream_allowed AS MATERIALIZED (
    SELECT coalesce($15::uuid, versions_key) AS key FROM {CHECKPOINT_TABLE}
    WHERE collection = to_regclass($1) AND bookmark->>'stamp' = $3
        AND versions_key IS NOT NULL AND {SAME_ROWS} AND (NOT $11 OR EXISTS (SELECT FROM {{table}}))
    FOR UPDATE
), embedstream_old AS MATERIALIZED (
    SELECT id, {DIGEST} AS digest FROM {{table}} WHERE id = ANY($4::text[] || $5::text[] || $12::text[])
), embedstream_removed AS (
    DELETE FROM {{table}} WHERE id = ANY($4::text[]) AND EXISTS (TABLE embedstream_allowed) RETURNING id
), embedstream_stored AS (
    INSERT INTO {{table}} AS kept (id, document_id, chunk, text, metadata, embedding)
    SELECT id, document_id, chunk, text, metadata::jsonb, embedding
    FROM unnest($5::text[], $6::text[], $7::integer[], $8::text[], $9::text[], $10::{{pgvector}}.vector[])
        AS given (id, document_id, chunk, text, metadata, embedding)
    WHERE EXISTS (TABLE embedstream_allowed)
    ON CONFLICT (id) DO UPDATE SET document_id = excluded.document_id, chunk = excluded.chunk,
        text = excluded.text, metadata = excluded.metadata, embedding = excluded.embedding
    WHERE (kept.document_id, kept.chunk, kept.text, kept.metadata::text,
            {{pgvector}}.vector_send(kept.embedding))
        IS DISTINCT FROM (excluded.document_id, excluded.chunk, excluded.text, excluded.metadata::text,
            {{pgvector}}.vector_send(excluded.embedding))
    RETURNING id, {DIGEST} AS digest
), embedstream_digests AS MATERIALIZED (
    SELECT id, earlier.digest AS old_digest, version,
        CASE WHEN changed.id IS NULL THEN earlier.digest ELSE changed.digest END AS new_digest
    FROM embedstream_old AS earlier
        FULL JOIN (TABLE embedstream_stored UNION ALL SELECT id, NULL FROM embedstream_removed) AS changed
            USING (id)
        FULL JOIN unnest($12::text[], $13::text[]) AS given (id, version) USING (id)
), embedstream_cascaded AS (
    SELECT (
        SELECT digest FROM {VERSION_TABLE} WHERE versions_key = (TABLE embedstream_allowed) AND id = gone.id
    ) AS digest FROM (SELECT unnest($4::text[]) EXCEPT SELECT id FROM embedstream_old) AS gone (id)
), embedstream_forgotten AS (
    DELETE FROM {VERSION_TABLE} WHERE versions_key = (TABLE embedstream_allowed) AND id = ANY($14::text[])
), embedstream_saved AS (
    INSERT INTO {VERSION_TABLE} (versions_key, id, version, digest, deleted_at)
    SELECT key, id, version, new_digest, CASE WHEN new_digest IS NULL THEN now() END
    FROM embedstream_allowed, embedstream_digests WHERE version IS NOT NULL
    ON CONFLICT (versions_key, id) DO UPDATE
    SET version = excluded.version, digest = excluded.digest, deleted_at = excluded.deleted_at
)
UPDATE {CHECKPOINT_TABLE} SET bookmark = $2::jsonb, versions_key = (TABLE embedstream_allowed),
    filenode = {FILENODE},
    checksum = CASE WHEN EXISTS (SELECT FROM {{table}})
            THEN checksum - (SELECT coalesce(sum(digest), 0) FROM embedstream_cascaded) ELSE 0 END
        + (SELECT coalesce(sum(new_digest), 0) - coalesce(sum(old_digest), 0) FROM embedstream_digests),
    witnesses = (
        SELECT jsonb_object_agg(key, value) FROM {LIVE_WITNESSES} AND key <> ALL($4::text[] || $5::text[])
    )
WHERE collection = to_regclass($1) AND EXISTS (TABLE embedstream_allowed)
RETURNING (SELECT count(*) FROM jsonb_object_keys(witnesses))
"""
_EXISTING = "SELECT id FROM {table} WHERE id = ANY($1::text[])"
_SOME_IDS = f"SELECT id FROM {{table}} LIMIT {_CONTROL_ROWS}"
# These trial writes show whether the table accepts any row. $1 is a row's id, and $2 is a new vector. The row
# must exist, except for `_INSERT_PLAIN_ROW`.
_UPDATE_ROW = """
INSERT INTO {table} (id, document_id, chunk, text, metadata, embedding)
SELECT id, document_id, chunk, text, metadata, $2::{pgvector}.vector FROM {table} WHERE id = $1
ON CONFLICT (id) DO UPDATE SET document_id = excluded.document_id, chunk = excluded.chunk,
    text = excluded.text, metadata = excluded.metadata, embedding = excluded.embedding
"""
_INSERT_ROW_AGAIN = """
WITH embedstream_removed AS (DELETE FROM {table} WHERE id = $1 RETURNING *)
INSERT INTO {table} (id, document_id, chunk, text, metadata, embedding)
SELECT id, document_id, chunk, text, metadata, $2::{pgvector}.vector FROM embedstream_removed
"""
_INSERT_PLAIN_ROW = """
INSERT INTO {table} (id, document_id, chunk, text, metadata, embedding)
VALUES ($1, $3, $4, $5, $6::jsonb, $2::{pgvector}.vector)
"""


class _CheckpointMoved(Exception):
    """The store no longer matches the checkpoint that the write expects."""


class PageWriter:
    """Applies one `Writes`."""

    def __init__(
        self,
        connection: psycopg.Connection[Any],
        table: VectorTable,
        pgvector: Pgvector,
        before: Checkpoint,
        store: str,
    ) -> None:
        self._connection, self._table, self._pgvector = connection, table, pgvector
        self._before, self._store = before, store
        self._new_versions_key = None if before.position.positions else str(uuid.uuid4())

    def write(self, writes: Writes, after: Checkpoint) -> int | None:
        """Returns the number of remaining witnesses, or None if the store no longer matches `before`."""
        try:
            try:
                return self._execute(writes, after)
            except psycopg.Error as error:
                if not _is_refusal(error):
                    raise
            with transaction(self._connection):
                self._connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
                return self._write_in_parts(writes, after)
        except _CheckpointMoved:
            return None

    def _write_in_parts(self, writes: Writes, after: Checkpoint) -> int:
        self._execute(Writes(), self._before)  # This locks the checkpoint.
        self._before = replace(self._before, filled=False)  # Our own deletes may empty the table.
        ids = [stored_id(row.id) for row in writes.rows]
        existing = {key for (key,) in self._connection.execute(self._format(_EXISTING), [ids])}
        self._delete(writes.deletes)
        # A row gets a second try, because it may have collided with a row that the page has since changed.
        refused = [row for row in list(self._store_rows(writes.rows)) if self._is_refused_again(row)]
        refused_ids = {row.id for row in refused}
        for is_update in (True, False):
            rows = [row for row in writes.rows if (stored_id(row.id) in existing) == is_update]
            if (
                rows
                and all(row.id in refused_ids for row in rows)
                and not self._accepts_any(rows[0], is_update)
            ):
                reason = rows[0].refused
                for row in refused:
                    row.refused = ""
                raise StoreError(
                    f"Cannot use {self._store}: it refuses every row that we tried. PostgreSQL says: "
                    f"{reason}.\nCorrect that column, constraint or trigger, and start the sink again. "
                    "No result has been skipped."
                )
        self._delete([row.id for row in refused])
        return self._execute(Writes(versions=writes.versions), after)

    def _store_rows(self, rows: Sequence[IndexRow]) -> Iterator[IndexRow]:
        """Stores the rows that the table accepts, and yields the others."""
        if rows and self._attempt(Writes(rows=list(rows))):
            if len(rows) == 1:
                yield rows[0]
            else:
                yield from self._store_rows(rows[: len(rows) // 2])
                yield from self._store_rows(rows[len(rows) // 2 :])

    def _is_refused_again(self, row: IndexRow) -> bool:
        if not (error := self._attempt(Writes(rows=[row]))):
            return False
        # The vector and the filters do not depend on the stored text, so the row is still useful with only
        # the start of its text. We never cut the metadata, which may say who is allowed to see the row.
        text = cells_of(row)[3]
        is_too_long = error.sqlstate == _LIMIT_EXCEEDED and text and (start := shortened_text(text)) != text
        if is_too_long and not self._attempt(Writes(rows=[replace(row, text=start)])):
            row.altered = f"only the start of its text is stored, because {_reason(error)}"
            return False
        row.refused = _reason(error)
        return True

    def _delete(self, ids: list[str]) -> None:
        if ids and (error := self._attempt(Writes(deletes=ids))):
            raise StoreError(
                f"Cannot use {self._store}: it refuses to delete an outdated row. PostgreSQL says: "
                f"{_reason(error)}.\nGive that foreign key ON DELETE CASCADE or SET NULL, or correct that "
                "trigger, and start the sink again. No result has been skipped."
            )

    def _accepts_any(self, refused: IndexRow, is_update: bool) -> bool:
        """Returns whether the table accepts some other row, in a write that is then rolled back."""
        key, document_id, chunk, text, metadata = cells_of(refused)
        vector = pack_vector(refused.vector)
        others = [other for (other,) in self._connection.execute(self._format(_SOME_IDS))]
        controls: list[tuple[str, list[Any]]]
        if is_update:
            controls = [(_UPDATE_ROW, [each, vector]) for each in (key, *others)]
        else:
            controls = [(_INSERT_ROW_AGAIN, [each, vector]) for each in others]
            controls += [
                (_INSERT_PLAIN_ROW, [key, vector, document_id, chunk, text and "text", plain_metadata])
                for plain_metadata in (metadata, metadata and "{}")
            ]
        for statement, parameters in controls:
            try:
                with self._connection.transaction(force_rollback=True):
                    if self._connection.execute(self._format(statement), parameters).rowcount:
                        return True
            except psycopg.Error as error:
                if not _is_refusal(error):
                    raise
        return False

    def _attempt(self, writes: Writes) -> psycopg.Error | None:
        """Applies the writes without advancing the checkpoint, or returns the error that refused them."""
        try:
            with self._connection.transaction():
                self._execute(writes, self._before)
        except psycopg.Error as error:
            if not _is_refusal(error):
                raise
            return error
        return None

    def _execute(self, writes: Writes, after: Checkpoint) -> int:
        columns = list(zip(*map(cells_of, writes.rows), strict=True)) or [()] * 5
        ids, document_ids, chunks, texts, metadata = columns
        deletes = keys_of(writes.deletes)
        versions = {key_of(row_id): version for row_id, version in writes.versions.items()}
        forgotten = [key for key in (*deletes, *ids) if key not in versions]
        vectors = self._pgvector.pack_array([row.vector for row in writes.rows])
        parameters: list[Any] = [self._table.quoted, after.encode(), self._before.version_token]
        parameters += [*map(pack_texts, (deletes, ids, document_ids)), list(chunks)]
        parameters += [pack_texts(texts), pack_texts(metadata), vectors, self._before.filled]
        parameters += [*map(pack_texts, (versions, versions.values(), forgotten)), self._new_versions_key]
        if not (found := self._connection.execute(self._format(_WRITE), parameters).fetchone()):
            raise _CheckpointMoved
        return int(found[0])

    def _format(self, statement: str) -> sql.Composed:
        return self._table.format(statement, pgvector=self._pgvector.schema)


def _is_refusal(error: psycopg.Error) -> bool:
    return (error.sqlstate or "").startswith(_REFUSALS)


def _reason(error: psycopg.Error) -> str:
    """Returns the start of the error's message, which may quote a whole value."""
    return (error.diag.message_primary or first_line(error)).partition("\n")[0][:200].rstrip(".")
