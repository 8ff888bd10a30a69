"""A vector table's checkpoint, which is saved as a row of the table `embedstream_bookmarks`.

A user can dump or restore the vector table without `embedstream_bookmarks`. If Monday's rows are restored
beside Friday's checkpoint, for example, the sink would resume from Friday, and never apply the results that
came in between. To prevent that, we save four values besides the checkpoint:

1. The checkpoint's row lists a few of the vector table's rows, which we call witnesses. It records each
   witness's `xmin`, which is the id of the transaction that wrote the row. A row stays a witness for as long
   as it exists with that `xmin`. Emptying the table removes every witness, and a restore gives every row a
   new `xmin`. VACUUM FULL does not change `xmin`. If no witness is left, every write is refused until
   `reconcile` has run. A DELETE of all rows can miss the rows that the sink is writing at that moment. We
   still detect such a DELETE, because the witnesses are older rows, which the DELETE does remove.
2. The checkpoint's row has the vector table's filenode, which identifies the table's file on disk. While the
   checkpoint's row lists no witness, we check the filenode instead. If the table then has a new file, every
   write is refused until `reconcile` has run.
3. The checkpoint's row has a checksum of all the vector table's rows, which each write updates. If
   `reconcile` finds the same checksum, the checkpoint still describes the rows. Otherwise the sink applies
   the output from its start.
4. The SQL comment on the `embedding` column holds what we call the label: a copy of the checkpoint with the
   output's name and the fingerprint, but no offsets. A comment is dumped with its table. So if the table is
   restored without its checkpoint, the label still tells us which output and model the rows came from.
"""

import contextlib
import logging
from typing import Any

from psycopg import Connection, errors, pq, sql

from embedstream.stores.base import Checkpoint
from embedstream.stores.postgres.extension import Pgvector
from embedstream.stores.postgres.index import running_build
from embedstream.stores.postgres.schema import CHECKPOINT_TABLE, DIGEST, VERSION_TABLE
from embedstream.stores.postgres.table import VectorTable

log = logging.getLogger(__name__)

MIN_WITNESSES, MAX_WITNESSES = 4, 16
# A partitioned table has no file, so its OID is used instead.
FILENODE = "coalesce(pg_relation_filenode(collection), collection)"
# `witnesses` maps ids to their `xmin`. After a write that changes every witness, it is null until
# `choose_witnesses` runs. It is an empty map if the table was empty.
LIVE_WITNESSES = """jsonb_each_text(witnesses) AS embedstream_witness
    WHERE embedstream_witness.value = (SELECT xmin::text FROM {table} WHERE id = embedstream_witness.key)"""
_SAME_FILE = f"filenode = {FILENODE}"
SAME_ROWS = f"""CASE WHEN witnesses IS NULL THEN {_SAME_FILE}
    WHEN witnesses = jsonb_build_object() THEN {_SAME_FILE} AND NOT EXISTS (SELECT FROM {{table}})
    ELSE EXISTS (SELECT FROM {LIVE_WITNESSES}) END"""
# No two witnesses belong to the same document. A user's ON DELETE CASCADE removes all the chunks of a
# document at once, so deleting one document could otherwise remove every witness.
_NEW_WITNESSES = f"""(
    SELECT coalesce(jsonb_object_agg(id, written_by), jsonb_build_object()) FROM (
        SELECT DISTINCT ON (document_id) * FROM (
            SELECT id, document_id, xmin::text AS written_by FROM {{table}} WHERE id IS NOT NULL
            ORDER BY id LIMIT 1000
        ) AS candidates ORDER BY document_id, id LIMIT {MAX_WITNESSES}
    ) AS chosen
)"""
_CHOOSE_WITNESSES = f"""
UPDATE {CHECKPOINT_TABLE} SET witnesses = {_NEW_WITNESSES}
WHERE collection = to_regclass($1) AND bookmark->>'stamp' = $2 AND {SAME_ROWS}
"""
# Returns the checkpoint, whether the table still has the same rows, and whether the migration is complete.
# The query reads the newer columns through `to_jsonb`, so that it also runs before the migration has added
# them. They are then null.
_READ = f"""
SELECT bookmark::text, {{same_rows}},
    versions_key IS NOT NULL AND to_regclass('{VERSION_TABLE}') IS NOT NULL
FROM (
    SELECT collection, bookmark, newer.* FROM {CHECKPOINT_TABLE} AS saved,
        jsonb_to_record(to_jsonb(saved)) AS newer (filenode oid, witnesses jsonb, versions_key uuid)
) AS saved WHERE collection = to_regclass($1)
"""
_LOCK = f"SELECT FROM {CHECKPOINT_TABLE} WHERE collection = to_regclass($1) FOR UPDATE"
# Finds the checkpoints that have the checksum $2. The table's own checkpoint comes first. The checkpoints of
# dropped tables follow, because a restore may have dropped this table and created it with a new OID, which
# leaves its checkpoint under the old OID.
_MATCHING = f"""
SELECT bookmark::text, versions_key FROM {CHECKPOINT_TABLE}
WHERE (collection = to_regclass($1) AND coalesce(checksum = $2, NOT $3))
    OR (checksum = $2 AND checksum <> 0 AND NOT EXISTS (SELECT FROM pg_class WHERE oid = collection))
ORDER BY collection = to_regclass($1) DESC
"""
# A checkpoint of format 1 has no checksum. But it was written in the same transaction as the newest rows. So
# if every row is newer than the checkpoint, the rows have been restored. That is harmless if the checkpoint
# was restored too. We recognize that case by the primary key index of `embedstream_bookmarks`. A restore
# builds indexes after it loads rows, so the index is then at least as new as the checkpoint's row.
_RESTORED_ALONE = f"""
SELECT FROM {CHECKPOINT_TABLE} AS saved
    JOIN pg_index ON indrelid = saved.tableoid AND indisprimary
    JOIN pg_class ON pg_class.oid = indexrelid
WHERE collection = to_regclass($1) AND checksum IS NULL AND age(saved.xmin) < age(pg_class.xmin)
    AND EXISTS (SELECT FROM {{table}})
    AND NOT EXISTS (SELECT FROM {{table}} AS kept WHERE age(kept.xmin) >= age(saved.xmin))
"""
_SAVE = f"""
INSERT INTO {CHECKPOINT_TABLE} (collection, bookmark, filenode, checksum, witnesses, versions_key)
SELECT collection, $2::jsonb, {FILENODE}, $3, $4::jsonb, coalesce($5::uuid, gen_random_uuid())
FROM to_regclass($1) AS collection
ON CONFLICT (collection) DO UPDATE SET bookmark = excluded.bookmark, filenode = excluded.filenode,
    checksum = excluded.checksum, witnesses = excluded.witnesses, versions_key = excluded.versions_key
"""
# The checksum is the sum of the rows' digests. So a write can update it by subtracting the rows that it
# replaces or deletes, and adding the rows that it stores.
_MEASURE = f"SELECT coalesce(sum({DIGEST}), 0), {_NEW_WITNESSES}::text FROM {{table}}"
_COMMENT = """
SELECT col_description(attrelid, attnum) FROM pg_attribute
WHERE attrelid = to_regclass($1) AND attname = 'embedding'
"""
_LABEL_PREFIX = "embedstream: "


class CheckpointTable:
    """Reads and writes one vector table's row in `embedstream_bookmarks`, and that vector table's label."""

    def __init__(self, table: VectorTable, store: str) -> None:
        self._table, self._store = table, store

    def read(self, connection: Connection[Any]) -> tuple[Checkpoint | None, bool]:
        """Returns the checkpoint that is safe to resume from, and whether it needs no `reconcile`."""
        found = None
        with contextlib.suppress(errors.UndefinedTable):
            try:
                found = self._read_row(connection, SAME_ROWS)
            except (errors.InsufficientPrivilege, errors.UndefinedColumn, errors.UndefinedFunction):
                if connection.info.transaction_status != pq.TransactionStatus.IDLE:
                    raise
                # A user who searches may have been granted only certain columns, and cannot read `xmin`.
                # Or the table has no text column `id`, which the caller's check of the columns will report.
                found = self._read_row(connection, _SAME_FILE)
        if found:
            text, same_rows, is_migrated = found
            checkpoint = Checkpoint.decode(text, self._store)
            return checkpoint.at_start() if same_rows is False else checkpoint, bool(
                same_rows and is_migrated
            )
        label = self._read_comment(connection)[1]
        if label and not self._table.is_empty(connection):
            return Checkpoint.decode(label, self._store), False
        return None, False

    def save(
        self,
        connection: Connection[Any],
        checkpoint: Checkpoint,
        checksum: Any = 0,
        witnesses: str | None = None,
        versions_key: Any = None,
    ) -> None:
        """Saves the checkpoint. Without `versions_key`, the table starts with no versions."""
        connection.execute(
            _SAVE, [self._table.quoted, checkpoint.encode(), checksum, witnesses, versions_key]
        )

    def choose_witnesses(self, connection: Connection[Any], checkpoint: Checkpoint) -> None:
        connection.execute(
            self._table.format(_CHOOSE_WITNESSES), [self._table.quoted, checkpoint.version_token]
        )

    def reconcile(self, connection: Connection[Any], pgvector: Pgvector) -> None:
        """Computes the checksum of the rows, and saves a checkpoint that is not ahead of them.

        The caller must have opened a transaction.
        """
        connection.execute(self._table.format("LOCK {table} IN ROW EXCLUSIVE MODE"))  # blocks a restore
        connection.execute(_LOCK, [self._table.quoted])  # blocks other sinks' writes
        checkpoint, is_current = self.read(connection)
        if is_current or not checkpoint:
            return
        [(checksum, witnesses)] = connection.execute(self._table.format(_MEASURE, pgvector=pgvector.schema))
        name = self._table.quoted
        restored_alone = bool(connection.execute(self._table.format(_RESTORED_ALONE), [name]).rowcount)
        for text, versions_key in connection.execute(_MATCHING, [name, checksum, restored_alone]).fetchall():
            matching = Checkpoint.decode(text, self._store)
            if _identity(matching) == _identity(checkpoint):
                self.save(connection, matching.without_versions(), checksum, witnesses, versions_key)
                return
        if checksum:
            log.warning(
                "The rows of %s do not match its checkpoint, which happens when the table is edited, or is "
                "restored without embedstream_bookmarks. The output is applied again from its start.",
                self._store,
            )
        self.save(connection, checkpoint.at_start(), checksum, witnesses)

    def label(self, connection: Connection[Any], checkpoint: Checkpoint) -> bool:
        """Writes the label, and keeps the user's own comment. Returns False if the caller must retry later.

        Only a table's owner can set a comment, so a sink with another role leaves the table unlabeled.
        A comment also needs a lock that an index build holds, and we must not wait for the build.
        """
        comment, label = self._read_comment(connection)
        if label == (wanted := checkpoint.at_start().encode()):
            return True
        if running_build(connection, self._table):
            return False
        text = sql.Literal(f"{comment}\n{_LABEL_PREFIX}{wanted}".removeprefix("\n"))
        try:
            with contextlib.suppress(errors.InsufficientPrivilege), connection.transaction():
                connection.execute("SET LOCAL lock_timeout = '2s'")  # enough for an autovacuum to give way
                connection.execute(
                    self._table.format("COMMENT ON COLUMN {table}.embedding IS {text}", text=text)
                )
        except errors.LockNotAvailable:
            return False
        return True

    def _read_row(self, connection: Connection[Any], same_rows: str) -> Any:
        query = self._table.format(_READ, same_rows=self._table.format(same_rows))
        return connection.execute(query, [self._table.quoted]).fetchone()

    def _read_comment(self, connection: Connection[Any]) -> tuple[str, str]:
        """Returns the user's part of the column's comment, and our label."""
        found = connection.execute(_COMMENT, [self._table.quoted]).fetchone()
        comment, _, label = f"\n{(found and found[0]) or ''}".partition(f"\n{_LABEL_PREFIX}{{")
        return comment[1:], label and f"{{{label}".partition("\n")[0]


def _identity(checkpoint: Checkpoint) -> tuple[str, str, int, str]:
    """Returns the fields that identify the output and the model of a checkpoint or a label."""
    return checkpoint.output, checkpoint.fingerprint, checkpoint.dimensions, checkpoint.position.origin
