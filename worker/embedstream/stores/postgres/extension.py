"""The pgvector extension: where it is installed, and the binary format of vectors and arrays.

The extension's schema may not be on the search path, and behind a connection pooler a session cannot change
that path. So each statement qualifies pgvector's types, functions and operators with the schema, which is
written `{pgvector}` in the statement's template.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from psycopg import Connection, errors, pq, sql
from psycopg.adapt import Dumper

from embedstream.engine.jobs import Vectors
from embedstream.errors import StoreError

_MIN_VERSION = [0, 8]
_TEXT_OID = 25
_NULL = struct.pack("!i", -1)  # the length that marks an element of an array as null
_FIND = """
SELECT nspname, pg_type.oid, extversion FROM pg_extension
    JOIN pg_namespace ON pg_namespace.oid = extnamespace
    JOIN pg_type ON typnamespace = extnamespace AND typname = 'vector'
WHERE extname = 'vector'
"""


@dataclass(frozen=True)
class Binary:
    """A parameter in PostgreSQL's binary format. The statement gives its type, with a cast."""

    data: bytes


class BinaryDumper(Dumper):
    format = pq.Format.BINARY

    def dump(self, obj: Binary) -> bytes:
        return obj.data


@dataclass(frozen=True)
class Pgvector:
    schema: sql.Identifier
    vector_oid: int

    @classmethod
    def find(cls, connection: Connection[Any], store: str) -> "Pgvector | None":
        if (found := connection.execute(_FIND).fetchone()) is None:
            return None
        schema, vector_oid, version = found
        if list(map(int, version.split(".")[:2])) < _MIN_VERSION:
            raise StoreError(f"The database of {store} has pgvector {version}. Update it to 0.8 or later.")
        return cls(sql.Identifier(schema), vector_oid)

    @classmethod
    def install(cls, connection: Connection[Any], store: str) -> None:
        """Creates the extension if it is missing.

        We check first, because Azure refuses CREATE EXTENSION to ordinary users even with IF NOT EXISTS.
        """
        try:
            if not cls.find(connection, store):
                connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
        except (errors.InsufficientPrivilege, errors.FeatureNotSupported, errors.UndefinedFile):
            raise StoreError(
                f"The database of {store} lacks pgvector, and this user cannot add it.\n"
                "Install pgvector on the server, and run CREATE EXTENSION vector as a superuser."
            ) from None

    def pack_array(self, vectors: Sequence[Vectors]) -> Binary:
        """Returns the vectors as a `vector[]` in PostgreSQL's binary format.

        We avoid the text format, because sending vectors as text takes as long as indexing them.
        """
        return _pack_array(self.vector_oid, [pack_vector(vector).data for vector in vectors])


def pack_texts(texts: Iterable[str | None]) -> Binary:
    """Returns a `text[]`. psycopg would take several times as long, since it escapes each element."""
    return _pack_array(_TEXT_OID, [None if text is None else text.encode() for text in texts])


def _pack_array(element_oid: int, elements: Sequence[bytes | None]) -> Binary:
    # The header is the rank, a flag for nulls, the element type, the length and the first index.
    parts = [struct.pack("!iiIii", 1, None in elements, element_oid, len(elements), 1)]
    for element in elements:
        parts += (_NULL,) if element is None else (len(element).to_bytes(4), element)
    return Binary(b"".join(parts))


def pack_vector(vector: Vectors) -> Binary:
    return Binary(struct.pack("!HH", len(vector), 0) + vector.astype(">f4").tobytes())
