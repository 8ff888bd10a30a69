"""The keys and entries of the vector cache.

A key is a SHA-256 hash of everything that decides a vector. An entry is a checksum followed by the vector in
little-endian float32. The checksum covers the key too, so an entry is valid only under its own key.
"""

import hashlib
import struct
from collections.abc import Mapping
from importlib import metadata

import numpy as np

from embedstream.engine.backend import Backend
from embedstream.engine.guard import valid_rows
from embedstream.engine.jobs import Vectors
from embedstream.model import Model, Tokens

Entries = dict[bytes, bytes]
_CHECKSUM_BYTES = 16


def namespace_of(model: Model, backend: Backend, fingerprint: str, probe: Tokens | None) -> bytes:
    """Hashes what decides a vector besides its tokens.

    We hash all of config.json, since `model.computation` summarizes only the settings that we know. Nothing
    here covers a model's own code. If such code may run, the caller gives a `probe`, whose vector stands in
    for the code.
    """
    runtime = [_version(), backend.name, backend.device.partition(":")[0], backend.dtype]
    probed = backend.forward([probe]).tobytes() if probe else None
    parts = [fingerprint, model.computation, sorted(model.config.items()), runtime, probed]
    return hashlib.sha256(ascii(parts).encode()).digest()


def key_of(namespace: bytes, tokens: Tokens) -> bytes:
    # Pooling may skip the prompt's tokens, and a text with a special token may run in a wider dtype.
    ids = tokens.ids
    packed = struct.pack(f"<?{len(ids) + 1}I", tokens.has_special_token, tokens.prompt_tokens, *ids)
    return hashlib.sha256(namespace + packed).digest()


def pack_entry(key: bytes, vector: Vectors) -> bytes:
    data = vector.astype("<f4", copy=False).tobytes()
    return _checksum(key, data) + data


def unpack_entries(entries: Mapping[bytes, bytes], dimensions: int) -> dict[bytes, Vectors]:
    """Returns the vectors of those entries that are intact and pass the guard's check."""
    intact = {
        key: data
        for key, entry in entries.items()
        if len(data := entry[_CHECKSUM_BYTES:]) == 4 * dimensions
        and entry[:_CHECKSUM_BYTES] == _checksum(key, data)
    }
    if not intact:
        return {}
    vectors = np.frombuffer(b"".join(intact.values()), "<f4").reshape(-1, dimensions).astype(np.float32)
    return {key: row for key, row, ok in zip(intact, vectors, valid_rows(vectors), strict=True) if ok}


def _checksum(key: bytes, data: bytes) -> bytes:
    return hashlib.sha256(key + data).digest()[:_CHECKSUM_BYTES]


def _version() -> str:
    """A release may correct what a backend computes, so releases do not share entries."""
    try:
        return metadata.version("embedstream")
    except metadata.PackageNotFoundError:  # running from a source tree
        return ""
