"""Aliases in Qdrant, which has aliases of its own.

Qdrant moves an alias atomically, but cannot make the move conditional. So `point` reads the alias just before
and just after the move. If two moves fall within that moment, both may succeed, and the later one stays. Each
caller has compared its collection with the same previous collection, so either outcome is safe.
"""

import contextlib

from qdrant_client import models

from embedstream.errors import StoreError
from embedstream.stores.aliases import name_taken_error
from embedstream.stores.qdrant.connection import Connection, Forbidden


def read(connection: Connection, alias: str) -> str | None:
    """Qdrant lists an alias only if the API key may read both the alias and its collection."""
    with contextlib.suppress(Forbidden), connection.client() as client:
        return {each.alias_name: each.collection_name for each in client.get_aliases().aliases}.get(alias)
    return None


def point(connection: Connection, alias: str, expected: str | None) -> bool:
    target = connection.collection
    create = models.CreateAlias(collection_name=target, alias_name=alias)  # replaces an existing alias
    try:
        with connection.client() as client:
            if any(each.name == alias for each in client.get_collections().collections):
                raise name_taken_error(alias)
            if read(connection, alias) not in (expected, target):
                return False
            client.update_collection_aliases([models.CreateAliasOperation(create_alias=create)])
    except Forbidden:
        raise StoreError(
            f"This API key cannot point an alias at {connection.store}.\nGive a key that manages the cluster."
        ) from None
    return read(connection, alias) == target
