"""Creates a PostgreSQL table of vectors, or checks that an existing table is usable."""

import contextlib
from collections.abc import Iterator
from typing import Any

from psycopg import Connection, sql

from embedstream.errors import SettingsError
from embedstream.stores.base import incompatible_collection_error
from embedstream.stores.postgres.extension import Pgvector

MAX_DIMENSIONS = 16_000  # pgvector's limit for a column
DISTANCE = "embedding OPERATOR({pgvector}.<=>) $1::{pgvector}.vector"
_MAX_NAME_BYTES = 63  # PostgreSQL silently truncates a longer name.
_COLUMNS = {"id": "text", "document_id": "text", "chunk": "integer", "text": "text", "metadata": "jsonb"}

_DESCRIBE = """
SELECT attname, regexp_replace(format_type(atttypid, atttypmod), '^.*[.]', ''), -- without the type's schema
    attnotnull, atthasdef OR attidentity <> '',
    EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND indimmediate
        AND indpred IS NULL AND indnkeyatts = 1 AND indkey[0] = attnum)
FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
"""


class VectorTable:
    def __init__(self, collection: str, description: str) -> None:
        if len(collection.encode(errors="replace")) > _MAX_NAME_BYTES or not collection.isprintable():
            raise SettingsError(
                f"A table's name must be printable, and at most {_MAX_NAME_BYTES} bytes long. "
                "Give another --collection."
            )
        self._identifier, self._description = sql.Identifier(collection), description
        self.name, self.quoted = collection, self._identifier.as_string()

    def format(self, query: str, **parts: sql.Composable) -> sql.Composed:
        return sql.SQL(query).format(table=self._identifier, **parts)

    def exists(self, connection: Connection[Any]) -> bool:
        return relation_exists(connection, self.quoted)

    def is_empty(self, connection: Connection[Any]) -> bool:
        return not connection.execute(self.format("SELECT FROM {table} LIMIT 1")).rowcount

    def check(self, connection: Connection[Any], dimensions: int | None) -> None:
        """Raises SettingsError unless the table has the columns that we write.

        The table may have other columns, if they accept null or have a default.
        """
        found = {name: facts for name, *facts in connection.execute(_DESCRIBE, [self.quoted])}
        for name, wanted in (
            _COLUMNS | {"embedding": f"vector({dimensions})" if dimensions else "vector("}
        ).items():
            if name not in found:
                raise incompatible_collection_error(self._description, f"it has no column {name}")
            kind, required, _, unique = found.pop(name)
            if kind != wanted and not (wanted == "vector(" and kind.startswith(wanted)):
                wanted = "vector(N)" if wanted == "vector(" else wanted
                raise incompatible_collection_error(
                    self._description, f"its column {name} is {kind}, and not {wanted}"
                )
            if name == "id" and not unique:
                raise SettingsError(
                    f"Cannot use {self._description}: its column id is not unique.\n"
                    "Add a primary key on id, which `pg_restore -t` leaves out, or give another --collection."
                )
            if name != "id" and unique:
                raise incompatible_collection_error(self._description, f"its column {name} is unique")
            if required and name in ("chunk", "text", "metadata"):
                raise incompatible_collection_error(self._description, f"its column {name} cannot be null")
        for name, (_, required, has_default, _) in found.items():
            if required and not has_default:
                raise incompatible_collection_error(
                    self._description,
                    f"its column {name} needs a value, since it is NOT NULL with no default",
                )

    def create(self, connection: Connection[Any], pgvector: Pgvector, dimensions: int) -> None:
        """Creates the table, or checks the table that the user has created."""
        if dimensions > MAX_DIMENSIONS:
            raise SettingsError(
                f"pgvector takes up to {MAX_DIMENSIONS:,} dimensions, but the vectors have {dimensions:,}.\n"
                "Shorten them with the worker's --dimensions, or use another store."
            )
        if not self.exists(connection):
            columns = (
                "id text PRIMARY KEY, document_id text NOT NULL, chunk integer, text text, metadata jsonb, "
                f"embedding {{pgvector}}.vector({dimensions}) NOT NULL"
            )
            connection.execute(self.format(f"CREATE TABLE {{table}} ({columns})", pgvector=pgvector.schema))
        self.check(connection, dimensions)


def relation_exists(connection: Connection[Any], quoted: str) -> bool:
    """Returns whether the table exists, even if another session created it while we waited for a lock.

    `to_regclass` looks in the session's cache of table names, which may be stale after we have waited for an
    advisory lock. Reading pg_class refreshes that cache, so the query selects from pg_class.
    """
    return bool(connection.execute("SELECT FROM pg_class WHERE oid = to_regclass($1)", [quoted]).rowcount)


@contextlib.contextmanager
def transaction(connection: Connection[Any]) -> Iterator[None]:
    """Opens a transaction with no statement timeout. If this process freezes, its locks are released."""
    with connection.transaction():
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '5s'")
        connection.execute("SET LOCAL statement_timeout = 0")
        yield
