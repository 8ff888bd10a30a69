"""Builds a vector table's HNSW index, which is several times faster than updating the index row by row.

We save no state of our own. The server's catalogs say whether the index exists and whether a session is
building it, so a sink can crash at any point:

- A build is a single request that commits by itself. If the sink dies, the server finishes the build, and the
  next sink waits for that build.
- If the build itself is interrupted, it can leave an invalid index. The next build removes that index first.
- An advisory lock keeps two sinks from starting a build at the same moment.

We build with CREATE INDEX CONCURRENTLY, so that writes go on meanwhile. That statement cannot run in a
transaction, so its settings must be session settings. Behind a pooler such as PgBouncer, a session's settings
and locks would pass to other clients. There we hold the lock in a transaction on a second connection, and
change no setting. A plain CREATE INDEX, which makes writes wait, is used in three cases:

- The table is small. The build is then short, and need not wait for the database's open transactions.
- The table is partitioned, so PostgreSQL cannot index it concurrently.
- We are behind a pooler, and the build needs a setting, as when a statement timeout would interrupt it.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from psycopg import Connection, Error, errors, sql

from embedstream.errors import StoreError, first_line
from embedstream.stores.base import IndexState
from embedstream.stores.postgres.extension import Pgvector
from embedstream.stores.postgres.table import DISTANCE, VectorTable, transaction

log = logging.getLogger(__name__)

# pgvector's limits on dimensions: for an index, and for an index in half precision.
MAX_INDEXED, MAX_HALF_INDEXED = 2000, 4000
SMALL_GRAPH_KIB = 16 << 10  # about 7,000 rows of 384 dimensions
MAX_MEMORY_KIB = 1 << 20
_LINK_BYTES = 800  # the memory that a row takes in the graph, besides its vector
_SUFFIX = "_embedstream_hnsw"  # marks the indexes that we have built. We never remove any other index.
_TIMEOUTS = ("statement_timeout", "transaction_timeout", "lock_timeout")
_OUT_OF_SPACE = (errors.DiskFull, errors.OutOfMemory)

# An index serves our searches only if it is a valid HNSW index on all rows, uses the cosine distance, and is
# on the expression that a search orders by.
_HAS_INDEX = """
SELECT FROM pg_index
    JOIN pg_opclass ON pg_opclass.oid = indclass[0]
    JOIN pg_am ON pg_am.oid = opcmethod
WHERE indrelid = to_regclass($1) AND indisvalid AND indpred IS NULL AND amname = 'hnsw'
    AND opcname = $2 AND pg_get_indexdef(indexrelid, 1, true) LIKE $3
"""
# Returns whether a build on the table blocks writes, or null if there is no build. For another role's build,
# pg_stat_progress_create_index does not show which table is indexed, so we find that from the build's lock.
_BUILDS = """
SELECT bool_or(mode <> 'ShareUpdateExclusiveLock')
FROM pg_locks JOIN pg_stat_progress_create_index USING (pid)
WHERE relation = to_regclass($1) AND datname = current_database()
    AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')
"""
# If the user has changed the options or the tablespace of our index, the index counts as the user's.
_OUR_INDEXES = f"""
SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
WHERE indrelid = to_regclass($1) AND indisvalid = $2 AND relname ~ '{_SUFFIX}[0-9]*$'
    AND reloptions IS NULL AND reltablespace = 0
"""
# A renamed table, or a table whose long name starts in the same way, may already use the name.
_FREE_NAME = """
SELECT name FROM generate_series(0, 9999) AS number, concat($2::text, nullif(number, 0)) AS name
WHERE NOT EXISTS (
    SELECT FROM pg_class WHERE relname = name::name
        AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass($1))
) LIMIT 1
"""
_SIZE = "SELECT (SELECT count(*) FROM {table}), relkind = 'p' FROM pg_class WHERE oid = to_regclass($1)"
_READ_SETTINGS = """
SELECT name, pg_size_bytes(current_setting(name)) / 1024, source = 'default' FROM pg_settings
WHERE name IN ('maintenance_work_mem', 'shared_buffers') ORDER BY name
"""
_HAS_TIMEOUT = "SELECT FROM pg_settings WHERE name = ANY($1::text[]) AND setting <> '0'"
# The join leaves out the settings that an older server does not have.
_SET = """
SELECT set_config(name, value, {is_local})
FROM unnest({names}::text[], {values}::text[]) AS wanted (name, value) JOIN pg_settings USING (name)
"""


class HnswIndex:
    def __init__(self, table: VectorTable, store: str) -> None:
        self._table, self._store = table, store
        self._is_forbidden = False

    def state(self, connection: Connection[Any], dimensions: int) -> IndexState:
        wanted = ["vector_cosine_ops", "embedding"]
        if dimensions > MAX_INDEXED:
            wanted = ["halfvec_cosine_ops", "%l2_normalize(embedding)::%halfvec(%"]
        if dimensions > MAX_HALF_INDEXED or self._is_forbidden:
            return IndexState.READY
        # We look for a build first. In the other order, we would miss a build that ends between the queries.
        running = running_build(connection, self._table)
        if connection.execute(_HAS_INDEX, [self._table.quoted, *wanted]).rowcount:
            return IndexState.READY
        return running or IndexState.MISSING

    def drop_if_small(self, connection: Connection[Any], max_rows: int) -> bool:
        """Removes our own index if the table has at most `max_rows` rows, and returns whether it did."""
        is_large = self._table.format("SELECT FROM {table} OFFSET $1 LIMIT 1")
        if connection.execute(is_large, [max_rows]).rowcount:
            return False
        with contextlib.suppress(errors.LockNotAvailable, errors.InsufficientPrivilege):
            with transaction(connection):
                connection.execute("SET LOCAL lock_timeout = '200ms'")  # Searches queue behind the DROP.
                names = connection.execute(_OUR_INDEXES, [self._table.quoted, True]).fetchall()
                for (name,) in names:
                    connection.execute(sql.SQL(f"DROP INDEX IF EXISTS {name}"))
            return bool(names)
        return False

    def build(
        self,
        connection: Connection[Any],
        connect: Callable[[], Connection[Any]],
        pgvector: Pgvector,
        dimensions: int,
    ) -> IndexState:
        """Builds the index unless another session does. The caller must close the connection afterwards."""
        if (state := self.state(connection, dimensions)) is not IndexState.MISSING:
            return state
        # A pooler gives its client a made-up process id.
        [(server_pid,)] = connection.execute("SELECT pg_backend_pid()")
        is_pooled = server_pid != connection.info.backend_pid
        with self._lock(connection, connect if is_pooled else None) as is_locked:
            # Another sink may have started a build before we asked for the lock.
            if (state := self.state(connection, dimensions)) is not IndexState.MISSING:
                return state
            if not is_locked:
                return IndexState.BUILDING
            connection.add_notice_handler(self._on_notice)
            try:
                try:
                    self._create(connection, pgvector, dimensions, is_pooled, is_frugal=False)
                except _OUT_OF_SPACE:
                    # A parallel build needs shared memory, of which a container often has only 64 MB.
                    self._create(connection, pgvector, dimensions, is_pooled, is_frugal=True)
            except errors.InsufficientPrivilege as error:
                self._is_forbidden = True
                log.warning("%s", self._failure(error))
            except _OUT_OF_SPACE as error:
                self._drop_invalid(connection)
                raise StoreError(self._failure(error)) from None
        return IndexState.READY

    @contextlib.contextmanager
    def _lock(
        self, connection: Connection[Any], connect: Callable[[], Connection[Any]] | None
    ) -> Iterator[bool]:
        """Yields whether we got the lock, which lasts until its connection closes or is idle for 5 seconds.

        So a frozen sink cannot keep the lock. A build that has started needs no lock, since `state` sees it.
        """
        key = sql.SQL("hashtext({})").format(sql.Literal(self._table.quoted))
        if not connect:
            connection.execute(_set(dict.fromkeys(_TIMEOUTS, "0") | {"idle_session_timeout": "5s"}))
            [(is_locked,)] = connection.execute(sql.SQL("SELECT pg_try_advisory_lock({})").format(key))
            yield is_locked
            return
        with contextlib.closing(connect()) as holder:
            # A concurrent build waits for every older snapshot. This transaction keeps none, because of its
            # isolation level, and because its statements have no parameters.
            holder.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            holder.execute("SET LOCAL idle_in_transaction_session_timeout = '5s'")
            [(is_locked,)] = holder.execute(sql.SQL("SELECT pg_try_advisory_xact_lock({})").format(key))
            yield is_locked

    def _create(
        self,
        connection: Connection[Any],
        pgvector: Pgvector,
        dimensions: int,
        is_pooled: bool,
        is_frugal: bool,
    ) -> None:
        """With `is_frugal`, the build has one process, and only the memory that the server gives it."""
        self._drop_invalid(connection)
        table = self._table
        stem = table.name.encode()[:40].decode(errors="ignore") + _SUFFIX
        with transaction(connection):
            [(rows, is_partitioned)] = connection.execute(table.format(_SIZE), [table.quoted])
            [(name,)] = connection.execute(_FREE_NAME, [table.quoted, stem])
        graph_kib = rows * (dimensions * (2 if dimensions > MAX_INDEXED else 4) + _LINK_BYTES) // 1024
        settings = {"max_parallel_maintenance_workers": "0"} if is_frugal else _memory(connection, graph_kib)
        indexed = "embedding {pgvector}.vector_cosine_ops"
        if dimensions > MAX_INDEXED:
            indexed = f"({_as_halfvec('embedding', dimensions)}) {{pgvector}}.halfvec_cosine_ops"
        index = table.format(
            f"{{name}} ON {{table}} USING hnsw ({indexed})",
            name=sql.Identifier(name),
            pgvector=pgvector.schema,
        )
        needs_transaction = is_partitioned or (
            is_pooled and (is_frugal or connection.execute(_HAS_TIMEOUT, [list(_TIMEOUTS)]).rowcount)
        )
        is_small = graph_kib < SMALL_GRAPH_KIB
        remark = " Writes wait until it is built." if needs_transaction and not is_small else ""
        log.info("Building an HNSW index on %s (rows: %s).%s", self._store, f"{rows:,}", remark)
        if is_small or needs_transaction:
            # Writes also queue behind a build that waits for its lock, so we limit that wait. Two statements
            # in one request form a transaction.
            settings |= dict.fromkeys(_TIMEOUTS, "0") | {"lock_timeout": "2s"}
            connection.execute(sql.SQL("{}; CREATE INDEX {}").format(_set(settings, is_local=True), index))
        else:
            if not is_pooled:
                connection.execute(_set(settings))
            connection.execute(sql.SQL("CREATE INDEX CONCURRENTLY {}").format(index))

    def _drop_invalid(self, connection: Connection[Any]) -> None:
        for (name,) in connection.execute(_OUR_INDEXES, [self._table.quoted, False]).fetchall():
            log.info("Removing the invalid index %s, which an interrupted build has left.", name)
            connection.execute(sql.SQL(f"DROP INDEX CONCURRENTLY IF EXISTS {name}"))

    def _on_notice(self, notice: errors.Diagnostic) -> None:
        if "maintenance_work_mem" in (notice.message_primary or ""):
            log.warning(
                "The rest of the index on %s is built more slowly. PostgreSQL says: %s. Raise that setting "
                "for the sink's role to speed up the next build.",
                *(self._store, notice.message_primary),
            )

    def _failure(self, error: Error) -> str:
        return (
            f"Cannot build an HNSW index for cosine on {self._store}, so each search reads the whole table: "
            f"{first_line(error)}."
        )


def running_build(connection: Connection[Any], table: VectorTable) -> IndexState | None:
    """Returns BUILDING or BLOCKING_WRITES if any session is building any index on the table."""
    [(blocks_writes,)] = connection.execute(_BUILDS, [table.quoted])
    if blocks_writes is None:
        return None
    return IndexState.BLOCKING_WRITES if blocks_writes else IndexState.BUILDING


def indexed_distance(dimensions: int) -> str:
    """Returns the SQL for the distance from the vector $1, written so that the index can serve it."""
    if MAX_INDEXED < dimensions <= MAX_HALF_INDEXED:
        column, query = _as_halfvec("embedding", dimensions), _as_halfvec("$1", dimensions)
        return f"{column} OPERATOR({{pgvector}}.<=>) {query}"
    return DISTANCE


def _as_halfvec(vector: str, dimensions: int) -> str:
    """Returns SQL that casts to float16. It normalizes first, since float16 overflows above 65,504."""
    return f"{{pgvector}}.l2_normalize({vector})::{{pgvector}}.halfvec({dimensions})"


def _memory(connection: Connection[Any], graph_kib: int) -> dict[str, str]:
    """Returns a setting that gives the build more memory, if the graph needs it and the server can spare it.

    A build slows down sharply once the graph outgrows maintenance_work_mem. We cannot ask how much memory the
    server has, but shared_buffers is normally at most a quarter of it. A value that someone has set is kept.
    """
    (_, given_kib, is_default), (_, buffers_kib, _) = connection.execute(_READ_SETTINGS)
    wanted_kib = min(graph_kib + graph_kib // 8, buffers_kib, MAX_MEMORY_KIB)
    return {"maintenance_work_mem": f"{wanted_kib}kB"} if is_default and wanted_kib > given_kib else {}


def _set(settings: dict[str, str], is_local: bool = False) -> sql.Composed:
    return sql.SQL(_SET).format(names=list(settings), values=list(settings.values()), is_local=is_local)
