"""Keeps a cache outside memory from ever holding up the worker for long, or stopping it.

Only one background thread calls the storage. A caller that looks up entries waits for that thread up to a
deadline, so even a disk that hangs costs a bounded time. A caller that adds entries never waits.

After a failure, a circuit breaker keeps us away from the storage for a delay that doubles each time. Reads
and writes have separate breakers, since a storage that is full can still be read.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from embedstream.engine.cache.entries import Entries
from embedstream.errors import first_line
from embedstream.retry import ExponentialBackoff, WarningLimiter
from embedstream.telemetry import metrics

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 30 * 24 * 3600
LOOKUP_TIMEOUT = 1.0
# A storage that answers just within the timeout would slow the worker for ever. So this many slow lookups
# in a row count as a failure.
SLOW_SECONDS, MAX_SLOW_LOOKUPS = 0.1, 8
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 1.0, 60.0
WRITE_SECONDS = 0.25  # New entries are gathered for this long, and are written together.
TRIM_SECONDS = 30.0  # An idle worker trims the storage this often.
MAX_UNWRITTEN_BYTES = 8 << 20  # Beyond this, new entries stay only in memory.
CLOSE_SECONDS = 2.0


class Storage(Protocol):
    """A place for entries outside memory. Any method may block, or raise any exception."""

    name: str  # safe to show

    def get(self, keys: Sequence[bytes]) -> Entries:
        """Returns the entries that exist and have not expired. They may be damaged."""

    def put(self, entries: Entries) -> None:
        """Adds the entries, if there are any. Removes expired entries, and the oldest beyond the limit."""

    def check(self) -> None:
        """Raises an exception if the storage cannot be used. Changes nothing."""

    def close(self) -> None: ...


class _CircuitBreaker:
    def __init__(self, action: str) -> None:
        self._action = action
        self._backoff = ExponentialBackoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
        self._warnings = WarningLimiter(300)
        self._paused_until = 0.0

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def failed(self, cause: str) -> None:
        metrics.CACHE_ERRORS.inc()
        if not self.is_paused:  # Several threads may report one failure.
            self._paused_until = time.monotonic() + self._backoff.next_delay()
        if self._warnings.should_warn():
            log.warning("Cannot %s: %s. The worker goes on, and tries again later.", self._action, cause)

    def succeeded(self) -> None:
        self._backoff.reset()


class ExternalCache:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._reads = _CircuitBreaker(f"read the vector cache at {storage.name}")
        self._writes = _CircuitBreaker(f"write to the vector cache at {storage.name}")
        self._slow_lookups = 0
        # None tells the thread to stop.
        self._lookups = queue.SimpleQueue[tuple[Sequence[bytes], Future[Entries]] | None]()
        self._lock = threading.Lock()  # guards the next two fields
        self._unwritten: Entries = {}
        self._unwritten_bytes = 0
        self._thread = threading.Thread(target=self._run, name="vector-cache", daemon=True)
        self._thread.start()

    def get(self, keys: Sequence[bytes]) -> Entries:
        if self._reads.is_paused:
            return {}
        started, answer = time.monotonic(), Future[Entries]()
        self._lookups.put((keys, answer))
        try:
            entries = answer.result(LOOKUP_TIMEOUT)
        except Exception as error:
            answer.cancel()
            self._reads.failed(describe(error))
            return {}
        self._slow_lookups = self._slow_lookups + 1 if time.monotonic() - started > SLOW_SECONDS else 0
        if self._slow_lookups >= MAX_SLOW_LOOKUPS:
            self._reads.failed(f"each lookup takes over {SLOW_SECONDS} s")
        elif not self._slow_lookups:
            self._reads.succeeded()
        return entries

    def put(self, entries: Entries) -> None:
        with self._lock:
            if self._unwritten_bytes < MAX_UNWRITTEN_BYTES:
                self._unwritten |= entries
                self._unwritten_bytes += sum(map(len, entries.values()))

    def close(self) -> None:
        self._lookups.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        written_at = time.monotonic()
        with contextlib.closing(self._storage):
            while self._answer_lookup():
                if time.monotonic() - written_at >= (WRITE_SECONDS if self._unwritten else TRIM_SECONDS):
                    self._write()
                    written_at = time.monotonic()
            if self._unwritten:
                self._write()

    def _answer_lookup(self) -> bool:
        """Answers the next lookup, if one comes soon. Returns False once the cache is closed."""
        try:
            lookup = self._lookups.get(timeout=WRITE_SECONDS)
        except queue.Empty:
            return True
        if lookup is None:
            return False
        keys, answer = lookup
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(self._storage.get(keys))
            except Exception as error:
                answer.set_exception(error)
        return True

    def _write(self) -> None:
        if self._writes.is_paused:
            return
        with self._lock:
            entries, self._unwritten, self._unwritten_bytes = self._unwritten, {}, 0
        try:
            self._storage.put(entries)
        except Exception as error:
            self._writes.failed(describe(error))
        else:
            self._writes.succeeded()


def describe(error: Exception) -> str:
    return first_line(error).rstrip(".") if str(error) else "it did not answer in time"
