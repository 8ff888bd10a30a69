"""A store in PostgreSQL with pgvector.

checkpoint.py explains how the checkpoint survives restores, versions.py does the same for the rows' versions,
writing.py explains a write, and index.py explains how the vector index is built.
"""

import contextlib
import logging
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg import sql

from embedstream.config.settings import StoreSettings
from embedstream.config.urls import split_url
from embedstream.engine.jobs import Vectors
from embedstream.errors import SettingsError, StoreError, first_line
from embedstream.messages.parse import parse_exactly
from embedstream.messages.records import chunk_id
from embedstream.stores.aliases import refuse_chain
from embedstream.stores.base import (
    SWEEP_SECONDS,
    Checkpoint,
    Hit,
    IndexState,
    ResultTooLarge,
    StoreUnavailable,
    foreign_collection_error,
)
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.postgres import aliases, reading, schema, versions
from embedstream.stores.postgres.checkpoint import MIN_WITNESSES, CheckpointTable
from embedstream.stores.postgres.extension import Binary, BinaryDumper, Pgvector, pack_vector
from embedstream.stores.postgres.index import MAX_HALF_INDEXED, HnswIndex, indexed_distance
from embedstream.stores.postgres.schema import CHECKPOINT_TABLE, VERSION_TABLE
from embedstream.stores.postgres.table import DISTANCE, VectorTable, transaction
from embedstream.stores.postgres.values import json_path, key_of, keys_of, reported_id
from embedstream.stores.postgres.writing import PageWriter
from embedstream.stores.rows import IndexRow, StoredRow, Writes

log = logging.getLogger(__name__)

_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "10", "tcp_user_timeout": "60000"}
# The two-character entries are whole SQLSTATE classes: connection errors, rollbacks, insufficient resources,
# unavailable locks, operator intervention and system errors. The five-character entries are single errors: a
# read-only standby, an idle transaction's timeout, and a table or column that has just been dropped.
_RETRIABLE_SQLSTATES = ("08", "40", "53", "55", "57", "58", "25006", "25P03", "42P01", "42703")
# A failed login has no SQLSTATE, so we recognize it by its text.
_REFUSED_LOGIN = re.compile(
    r"authentication failed|no password supplied|does not exist|pg_hba|permission denied"
)
# A wrong connection option and a server that is down both raise an OperationalError with no SQLSTATE. Only a
# server that is down is worth retrying, so we recognize a wrong option by libpq's text.
_WRONG_OPTION = re.compile(
    r"(?:invalid (?:\S+ value|port number|value for parameter)|unrecognized configuration parameter"
    r"|could not (?:parse network address|match \d+)|weak sslmode|definition of service).*"
)
_QUOTED_VALUE = re.compile(r'(?:(?<=value)|(?<=number)|(?<=address)):? ".*?"')  # a value may hold a password

# The user may have added an IVFFlat index to the table. We set `ivfflat.probes` to its maximum, so that a
# search through such an index visits every list and is exact. The setting also raises that index's estimated
# cost, so the planner prefers an HNSW index if the table has both kinds.
_TUNE_SEARCH = """
SELECT set_config('hnsw.ef_search', $1, true), set_config('hnsw.iterative_scan', 'strict_order', true),
    set_config('ivfflat.probes', '32768', true), set_config('statement_timeout', '30s', true)
"""
# If the rows found hold more than $3 bytes in total, `fits` is false, and the server sends null in place of
# every row's document id, text and metadata. So a result that is too large never reaches our memory.
_SEARCH = f"""
SELECT CASE WHEN fits THEN document_id END, chunk, score, CASE WHEN fits THEN text END,
    CASE WHEN fits THEN metadata::text END, fits
FROM (
    SELECT *, $3::bigint IS NULL OR $3 >= sum(
        coalesce(octet_length(document_id), 0)::bigint + coalesce(octet_length(text), 0)
        + coalesce(octet_length(metadata::text), 0)
    ) OVER () AS fits
    FROM (
        SELECT document_id, chunk, 1 - ({DISTANCE}) AS score, text, metadata FROM {{table}}
        WHERE {{filters}} ORDER BY {{distance}} LIMIT $2
    ) AS nearest
) AS measured
"""

# These statements touch no row, but need the same privileges as a write.
_EMPTY_WRITES = (
    "INSERT INTO {table} (id) SELECT id FROM {table} WHERE false",
    "UPDATE {table} SET id = id WHERE false",
    "DELETE FROM {table} WHERE false",
    f"UPDATE {CHECKPOINT_TABLE} SET bookmark = bookmark WHERE false",
    f"INSERT INTO {VERSION_TABLE} SELECT * FROM {VERSION_TABLE} WHERE false",
    f"UPDATE {VERSION_TABLE} SET version = version WHERE false",
    f"DELETE FROM {VERSION_TABLE} WHERE false",
)


class PostgresStore:
    batch_rows = 1000

    def __init__(self, settings: StoreSettings) -> None:
        self.name = f"the table {settings.collection} at {settings.store_address}"
        self._settings, self._url = settings, split_url(settings.store)
        self._table = VectorTable(settings.collection, self.name)
        self._checkpoints = CheckpointTable(self._table, self.name)
        self._connection: psycopg.Connection[Any] | None = None
        self._pgvector: Pgvector | None = None
        self._columns_checked = False  # whether we have checked the columns on the current connection
        self._index = HnswIndex(self._table, self.name)
        self._label_is_due = False
        self._next_sweep_at = -math.inf

    def checkpoint(self) -> Checkpoint | None:
        with self._connected() as connection:
            checkpoint, is_current = self._checkpoints.read(connection)
            if not (is_current and self._columns_checked):
                self._pgvector = None  # A restore may have reinstalled the extension.
                if self._table.exists(connection):
                    self._table.check(connection, checkpoint.dimensions if checkpoint else None)
                    if not checkpoint and not self.is_empty() and not self._checkpoints.read(connection)[0]:
                        raise foreign_collection_error(self.name)
            self._columns_checked = bool(checkpoint)
            return checkpoint

    def prepare(self) -> None:
        with self._connected() as connection:
            checkpoint, is_current = self._checkpoints.read(connection)
            if not checkpoint:
                return
            if not is_current:
                with transaction(connection):
                    schema.set_up(connection, self.name)
                with transaction(connection):
                    self._checkpoints.reconcile(connection, self._extension(connection))
            self._label_is_due = not self._checkpoints.label(connection, checkpoint)

    def is_empty(self, ignoring: Sequence[str] = ()) -> bool:
        query = self._table.format("SELECT FROM {table} WHERE id <> ALL($1::text[]) LIMIT 1")
        with self._connected() as connection:
            return not connection.execute(query, [keys_of(ignoring)]).rowcount

    def create(self, checkpoint: Checkpoint) -> None:
        with self._connected() as connection:
            with transaction(connection):
                schema.set_up(connection, self.name)
                Pgvector.install(connection, self.name)
                if not (self._table.exists(connection) and self._checkpoints.read(connection)[0]):
                    self._table.create(connection, self._extension(connection), checkpoint.dimensions)
                    self._checkpoints.save(connection, checkpoint)
            self.prepare()
        if checkpoint.dimensions > MAX_HALF_INDEXED:
            log.warning(
                "pgvector cannot index %d dimensions, so each search reads the whole table.",
                checkpoint.dimensions,
            )

    def index_state(self, dimensions: int) -> IndexState:
        with self._connected() as connection:
            return self._index.state(connection, dimensions)

    def defer_index(self, max_rows: int) -> bool:
        with self._connected() as connection:
            return self._index.drop_if_small(connection, max_rows)

    def build_index(self, dimensions: int) -> IndexState:
        with contextlib.closing(PostgresStore(self._settings)) as other, other._connected() as connection:
            return self._index.build(connection, self._connect, other._extension(connection), dimensions)

    def check_can_write(self, dimensions: int) -> None:
        with self._connected() as connection, connection.transaction(force_rollback=True):
            schema.set_up(connection, self.name)
            Pgvector.install(connection, self.name)
            self._table.create(connection, self._extension(connection), dimensions)
            for statement in _EMPTY_WRITES:
                connection.execute(self._table.format(statement))
        self._pgvector = None  # The rollback may have removed the extension again.

    def encode_ahead(self, rows: Iterable[IndexRow]) -> None:
        """Does nothing, since the server's work on a row takes longer than encoding the row."""

    def write(self, writes: Writes, before: Checkpoint, after: Checkpoint) -> bool:
        with self._connected() as connection:
            writer = PageWriter(connection, self._table, self._extension(connection), before, self.name)
            if (witnesses := writer.write(writes, after)) is None:
                return False
            if witnesses < MIN_WITNESSES:
                self._checkpoints.choose_witnesses(connection, after)
            if self._label_is_due:
                self._label_is_due = not self._checkpoints.label(connection, after)
            if time.monotonic() >= self._next_sweep_at and not versions.sweep(connection):
                self._next_sweep_at = time.monotonic() + SWEEP_SECONDS
            return True

    def versions(self, ids: Sequence[str], *, of_edited_rows: bool = False) -> dict[str, str]:
        with self._connected() as connection:
            return versions.read(connection, self._table, self._extension(connection), ids, of_edited_rows)

    def scan_versions(self, *, of_edited_rows: bool = False) -> Iterator[dict[str, str]]:
        with self._connected() as connection:
            yield from versions.scan(connection, self._table, self._extension(connection), of_edited_rows)

    def scan(self) -> Iterator[list[StoredRow]]:
        with self._connected() as connection:
            yield from reading.scan(connection, self._table, self._extension(connection))

    def fetch(self, ids: Sequence[str]) -> list[StoredRow]:
        with self._connected() as connection:
            return reading.fetch(connection, self._table, self._extension(connection), ids)

    def document_ids(self, prefix: str = "") -> Iterator[list[str]]:
        with self._connected() as connection:
            yield from reading.document_ids(connection, self._table, prefix)

    def metadata(self, ids: Sequence[str]) -> Iterator[tuple[str, Any]]:
        with self._connected() as connection:
            yield from reading.metadata(connection, self._table, ids)

    def as_stored(self, row: IndexRow) -> StoredRow:
        return reading.as_stored(row)

    def stored_id(self, row_id: str) -> str:
        return reported_id(key_of(row_id))

    def search(
        self, vector: Vectors, top: int, where: Sequence[MetadataFilter], max_bytes: int | None = None
    ) -> list[Hit]:
        filters, values = [sql.SQL("true")], [pack_vector(vector), top, max_bytes]
        for condition in where:
            values.append(json_path(condition))
            test = f"coalesce(metadata, 'null') @@ ${len(values)}::jsonpath"
            filters.append(sql.SQL(test))
        with self._connected() as connection, connection.transaction(), connection.cursor() as cursor:
            pgvector = self._extension(connection).schema
            parts = {"filters": sql.SQL(" AND ").join(filters), "pgvector": pgvector}
            cursor.execute(_TUNE_SEARCH, [str(min(max(100, 2 * top), 1000))])
            # An HNSW scan stops after a fixed number of rows (hnsw.max_scan_tuples), so with a selective
            # filter it can miss matches. If the scan finds fewer than `top` rows, we repeat the search as an
            # exact scan: adding 0 to the distance keeps the planner from using the index.
            for distance in (indexed_distance(len(vector)), f"({DISTANCE}) + 0"):
                order = sql.SQL(distance).format(pgvector=pgvector)
                query = self._table.format(_SEARCH, distance=order, **parts)
                if cursor.execute(query, values).rowcount == top:
                    break
            rows = cursor.fetchall()
        if max_bytes is not None and not all(fits for *_, fits in rows):
            raise ResultTooLarge(max_bytes)
        hits = [
            Hit(
                name if chunk is None else chunk_id(name, chunk),
                score,
                text,
                parse_exactly(metadata or "null"),
                name,
            )
            for name, chunk, score, text, metadata, _ in rows
        ]
        return sorted(hits, key=lambda hit: -hit.score)

    def alias_target(self) -> str | None:
        with self._connected() as connection:
            return aliases.read(connection, self._table)

    def point_alias(self, alias: str, expected: str | None) -> bool:
        refuse_chain(self)
        with self._connected() as connection:
            return aliases.point(connection, self._extension(connection), alias, self._table, expected)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._pgvector, self._columns_checked = None, None, False

    def _extension(self, connection: psycopg.Connection[Any]) -> Pgvector:
        self._pgvector = self._pgvector or Pgvector.find(connection, self.name)
        if not self._pgvector:
            raise StoreUnavailable(f"Cannot use {self.name}: pgvector has been removed from its database.")
        return self._pgvector

    @contextlib.contextmanager
    def _connected(self) -> Iterator[psycopg.Connection[Any]]:
        """Yields the connection. A psycopg error closes it, and is raised as a StoreError."""
        try:
            self._connection = connection = self._connection or self._connect()
            yield connection
        except psycopg.Error as error:
            self.close()
            message, code = error.diag.message_primary or first_line(error), error.sqlstate
            if code:
                # An error from inside a function, such as a user's trigger, has a context. If the trigger
                # names a missing table or column, retrying will not help.
                in_broken_function = code.startswith("42") and error.diag.context
                retriable = code.startswith(_RETRIABLE_SQLSTATES) and not in_broken_function
            else:
                is_operational = isinstance(error, psycopg.OperationalError)
                retriable = is_operational and not _REFUSED_LOGIN.search(str(error))
            kind = StoreUnavailable if retriable else StoreError
            raise kind(f"Cannot use {self.name}: {message.rstrip('.')}.") from None

    def _connect(self) -> psycopg.Connection[Any]:
        # We pass the credentials separately, because if libpq cannot parse a URL, its error quotes that URL.
        url = self._url
        given = [("user", url.username), ("password", url.password), *url.options]
        options: dict[str, Any] = _TIMEOUTS | {name: unquote(value) for name, value in given if value}
        options |= {"fallback_application_name": "embedstream", "client_encoding": "UTF8"}
        try:
            # RawCursor uses placeholders such as $1, so a % in a table's name needs no escaping.
            connection = psycopg.connect(
                url.address,
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.RawCursor,
                **options,
            )
        except psycopg.ProgrammingError as error:
            raise SettingsError(f"--store is not a valid PostgreSQL URL: {first_line(error)}.") from None
        except psycopg.OperationalError as error:
            if wrong := _WRONG_OPTION.search(str(error)):
                raise SettingsError(
                    f"Cannot use {self.name}: {_QUOTED_VALUE.sub('', wrong[0])}.\n"
                    "Correct that setting in --store, or in its PG* environment variable."
                ) from None
            raise
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise SettingsError(
                f"The database of {self.name} has the encoding {encoding}, which cannot hold every text. "
                "Use a database in UTF8."
            )
        connection.adapters.register_dumper(Binary, BinaryDumper)
        return connection
