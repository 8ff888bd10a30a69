"""Converts between a row and its payload: the JSON map that Qdrant and Redis keep beside the vector."""

from typing import Any

from embedstream.stores.base import Hit
from embedstream.stores.conditions import MAX_TERMS, terms_of
from embedstream.stores.rows import IndexRow


def payload_of(row: IndexRow) -> dict[str, Any]:
    terms, complete = terms_of(row.metadata)
    if not complete:
        row.altered = f"a filter sees only the first {MAX_TERMS:,} values of its metadata"
    # The terms come first, because Redis parses a payload only up to the field that a filter names. The
    # scripts in redis/search.py also rely on this order.
    identity = {"id": row.id, "document_id": row.document_id, "chunk": row.chunk}
    return {"terms": terms, **identity, "text": row.text, "metadata": row.metadata}


def hit_of(payload: dict[str, Any], score: float) -> Hit:
    return Hit(payload["id"], score, payload["text"], payload["metadata"], payload["document_id"])
