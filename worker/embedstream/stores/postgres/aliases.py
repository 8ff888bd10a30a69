"""Aliases in PostgreSQL. An alias is a view of a vector table, so a user's own SQL can read through it too.

- The view's comment marks the view as an alias. We never follow or replace any other view.
- We find the table in the catalog's record of what the view depends on. That query needs no privilege and
  takes no lock on the view. The answer stays right if the table is renamed, or is dumped and restored.
- The view casts `embedding` to a vector of any length. A switch can then replace the view in place when the
  dimensions change, which keeps the views that users have built on it. The cast does not hide the index.
- The view has `security_invoker`, so the table's own privileges and row security apply to whoever reads it.
  Granting the view to PUBLIC therefore gives no one access to a row that they could not read before.
"""

from typing import Any

from psycopg import Connection, errors, sql

from embedstream.errors import SettingsError, StoreError
from embedstream.stores.aliases import name_taken_error
from embedstream.stores.base import StoreUnavailable
from embedstream.stores.postgres.extension import Pgvector
from embedstream.stores.postgres.table import VectorTable, transaction

_COMMENT = "embedstream alias"
_MIN_SERVER_VERSION = 150000  # the first version with `security_invoker`
# To replace the view, we must wait for the queries that are reading it, and new queries wait behind us. So we
# give up quickly, and the caller tries again.
_LOCK_TIMEOUT = "100ms"

_TARGET = f"""
SELECT relname FROM pg_rewrite
    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
        AND refclassid = 'pg_class'::regclass AND refobjid <> ev_class
    JOIN pg_class ON pg_class.oid = refobjid
WHERE ev_class = to_regclass($1) AND starts_with(obj_description(ev_class, 'pg_class'), '{_COMMENT}')
LIMIT 1
"""
_SCHEMA = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass($1)"
_CREATE = """
CREATE OR REPLACE VIEW {view} WITH (security_invoker) AS
SELECT id, document_id, chunk, text, metadata, embedding::{pgvector}.vector AS embedding FROM {table}
"""
# Lists the roles that can search the table $1 but not the table $2. The roles of sinks are left out.
_LOCKED_OUT = """
SELECT quote_ident(rolname) FROM pg_roles
WHERE has_column_privilege(oid, $1::text, 'embedding', 'SELECT')
    AND NOT has_table_privilege(oid, $1::text, 'INSERT')
    AND NOT has_column_privilege(oid, $2::text, 'embedding', 'SELECT')
ORDER BY 1
"""
_HAS_ROW_SECURITY = "SELECT FROM pg_class WHERE oid = to_regclass($1) AND relrowsecurity"


def read(connection: Connection[Any], alias: VectorTable) -> str | None:
    found = connection.execute(_TARGET, [alias.quoted]).fetchone()
    return found[0] if found else None


def point(
    connection: Connection[Any], pgvector: Pgvector, name: str, table: VectorTable, expected: str | None
) -> bool:
    if connection.info.server_version < _MIN_SERVER_VERSION:
        raise StoreError("An alias needs PostgreSQL 15 or later.")
    alias = VectorTable(name, name)
    try:
        with transaction(connection):
            connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", [alias.quoted])
            exists, target = alias.exists(connection), read(connection, alias)
            if exists and target is None:
                raise name_taken_error(name)
            present = None if target is None else VectorTable(target, target)
            if present and present.quoted == table.quoted:
                return True
            if target != expected:
                return False
            if present:
                _refuse_change_of_access(connection, present, table)
            [(schema,)] = connection.execute(_SCHEMA, [(alias if exists else table).quoted])
            view = sql.SQL(".").join([sql.SQL(schema), sql.Identifier(name)])
            connection.execute(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'")
            connection.execute(table.format(_CREATE, view=view, pgvector=pgvector.schema))
            if not exists:
                connection.execute(table.format(f"COMMENT ON VIEW {{view}} IS '{_COMMENT}'", view=view))
                connection.execute(table.format("GRANT SELECT ON {view} TO PUBLIC", view=view))
    except errors.LockNotAvailable:
        raise StoreUnavailable(
            f"Cannot move the alias {name}, because a long transaction has locked its view or the table.\n"
            "Run the command again when that transaction has ended."
        ) from None
    return True


def _refuse_change_of_access(connection: Connection[Any], present: VectorTable, new: VectorTable) -> None:
    """Raises SettingsError if readers of the alias would lose their access, or would see hidden rows."""
    hides_rows = [connection.execute(_HAS_ROW_SECURITY, [each.quoted]).rowcount for each in (present, new)]
    if hides_rows == [1, 0]:
        raise SettingsError(
            f"The table {present.quoted} has row security and {new.quoted} does not, so searches would "
            f"show rows that are hidden now.\nGive {new.quoted} the same policies, and enable row security."
        )
    if roles := ", ".join(role for (role,) in connection.execute(_LOCKED_OUT, [present.quoted, new.quoted])):
        raise SettingsError(
            f"Some roles can read the table {present.quoted} but not {new.quoted}, so their searches would "
            f"fail.\nRun this first: GRANT SELECT ON {new.quoted} TO {roles}"
        )
