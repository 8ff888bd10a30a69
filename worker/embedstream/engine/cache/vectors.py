"""`VectorCache` holds checked vectors by key: in memory, and also in a folder or in Redis if one is given."""

import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from embedstream.config.parts import CacheSettings
from embedstream.engine.cache.entries import Entries, pack_entry, unpack_entries
from embedstream.engine.cache.external import ExternalCache, Storage, describe
from embedstream.engine.jobs import Vectors
from embedstream.retry import WarningLimiter
from embedstream.telemetry import metrics

log = logging.getLogger(__name__)

MEMORY_BYTES, EXTERNAL_BYTES = 64 << 20, 512 << 20  # the defaults of --vector-cache-bytes
_ENTRY_OVERHEAD = 220  # the key, two bytes objects, and a slot in an OrderedDict


def _make_storage(settings: CacheSettings) -> Storage | None:
    """Returns the external storage that the settings name, if any. This function does no I/O."""
    max_bytes = settings.vector_cache_bytes or EXTERNAL_BYTES
    if settings.vector_cache_kind == "redis":
        from embedstream.engine.cache.redis import RedisStorage

        return RedisStorage(settings.vector_cache, max_bytes)
    if settings.vector_cache_kind == "folder":
        from embedstream.engine.cache.folder import FolderStorage

        return FolderStorage(settings.vector_cache, max_bytes)
    return None


def open_cache(settings: CacheSettings) -> "VectorCache":
    storage, limit = _make_storage(settings), settings.vector_cache_bytes or MEMORY_BYTES
    return VectorCache(min(limit, MEMORY_BYTES), ExternalCache(storage)) if storage else VectorCache(limit)


def check_cache(settings: CacheSettings) -> tuple[bool, str]:
    """Returns whether the cache can be used, and a line about it. Raises SettingsError for a bad URL."""
    storage = _make_storage(settings)
    size = (
        f"up to {(settings.vector_cache_bytes or (EXTERNAL_BYTES if storage else MEMORY_BYTES)) >> 20:,} MiB"
    )
    if not storage:
        return True, f"{size} in memory"
    try:
        with contextlib.closing(storage):
            storage.check()
    except Exception as error:
        return False, f"Cannot use {storage.name}: {describe(error)}.\nA worker would cache only in memory."
    return True, f"{size} at {storage.name}"


class VectorCache:
    """Several threads may use a cache at once. When memory is full, the least recently used entries go."""

    def __init__(self, memory_bytes: int, external: ExternalCache | None = None) -> None:
        self.external = external
        self._free_bytes = memory_bytes
        self._memory: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()
        self._warnings = WarningLimiter(60)

    def get(self, keys: Sequence[bytes], dimensions: int, *, may_wait: bool) -> dict[bytes, Vectors]:
        """Returns the vectors that the cache holds. Without `may_wait`, we look only in memory."""
        with self._lock:
            entries = {key: self._memory[key] for key in keys if key in self._memory}
            for key in entries:
                self._memory.move_to_end(key)
        vectors = self._checked(entries, dimensions)
        if may_wait and self.external and (missing := [key for key in keys if key not in vectors]):
            entries = self.external.get(missing)
            found = self._checked(entries, dimensions)
            self._remember({key: entries[key] for key in found})
            vectors |= found
        return vectors

    def put(self, vectors: Mapping[bytes, Vectors]) -> None:
        """Never waits for the external storage."""
        entries = {key: pack_entry(key, vector) for key, vector in vectors.items()}
        self._remember(entries)
        if self.external:
            self.external.put(entries)

    def close(self) -> None:
        """Waits a bounded time for the last entries to reach the external storage."""
        if self.external:
            self.external.close()

    def _checked(self, entries: Entries, dimensions: int) -> dict[bytes, Vectors]:
        vectors = unpack_entries(entries, dimensions)
        if damaged := len(entries) - len(vectors):
            metrics.CACHE_ERRORS.inc(damaged)
            if self._warnings.should_warn():
                log.warning("The vector cache holds damaged entries. Their vectors are computed again.")
            with self._lock:
                for key in entries.keys() - vectors.keys():
                    self._forget(key)
        return vectors

    def _remember(self, entries: Entries) -> None:
        with self._lock:
            for key, entry in entries.items():
                self._forget(key)
                self._memory[key] = entry
                self._free_bytes -= len(entry) + _ENTRY_OVERHEAD
                while self._free_bytes < 0:
                    self._forget(next(iter(self._memory)))

    def _forget(self, key: bytes) -> None:
        if (entry := self._memory.pop(key, None)) is not None:
            self._free_bytes += len(entry) + _ENTRY_OVERHEAD
