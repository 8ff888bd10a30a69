"""A vector cache in a folder: one SQLite database, which several processes of one user may share.

The folder that the user names may be open to others, as a mounted volume often is. So the database lives in
a subfolder that only this user can enter.

SQLite uses its rollback journal here. Its write-ahead log would map a file into memory, and damage to that
file could kill the process. We also do not sync to disk. If a power failure corrupts the database, we start a
new database.
"""

import contextlib
import os
import sqlite3
import stat
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from embedstream.engine.cache.entries import Entries
from embedstream.engine.cache.external import EXPIRY_SECONDS

_BUSY_SECONDS = 2.0  # how long to wait for another process's lock
_KEYS_PER_QUERY = 300  # Older versions of SQLite allow only 999 parameters.
_EVICTED_SHARE = 1 / 64  # of the limit, in each step of an eviction
# SQLITE_ERROR means here that the table is missing or has other columns.
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SET_UP = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (key BLOB NOT NULL UNIQUE, written INTEGER NOT NULL, entry BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS entries_by_age ON entries (written);
"""


class FolderStorage:
    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = Path(os.path.abspath(os.path.expanduser(folder)), f"vectors-{os.getuid()}")
        self._path = self._folder / "cache-1.sqlite"
        self.name = str(self._folder)
        self._max_bytes = max_bytes
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None  # of the file that the connection has open

    def get(self, keys: Sequence[bytes]) -> Entries:
        entries: Entries = {}
        with self._database() as database:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                some = keys[start : start + _KEYS_PER_QUERY]
                wanted = f"written > ? AND key IN ({','.join('?' * len(some))})"
                query = f"SELECT key, CAST(entry AS BLOB) FROM entries WHERE {wanted}"
                entries.update(database.execute(query, [time.time() - EXPIRY_SECONDS, *some]))
        return {key: entry for key, entry in entries.items() if isinstance(entry, bytes)}

    def put(self, entries: Entries) -> None:
        now = int(time.time())
        with self._database() as database, database:
            database.execute("DELETE FROM entries WHERE written <= ?", [now - EXPIRY_SECONDS])
            # `executemany` would wait for the GIL after each row, so one statement inserts many rows.
            rows = [(key, now, entry) for key, entry in entries.items()]
            for start in range(0, len(rows), _KEYS_PER_QUERY):
                some = rows[start : start + _KEYS_PER_QUERY]
                values = ",".join(["(?, ?, ?)"] * len(some))
                database.execute(f"INSERT OR REPLACE INTO entries VALUES {values}", [*chain(*some)])
            self._evict(database)

    def check(self) -> None:
        if os.path.lexists(self._folder):
            self._require_own_folder()
        existing = next(each for each in (self._folder, *self._folder.parents) if each.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise OSError(f"{existing} is not a folder that this user can write to")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _evict(self, database: sqlite3.Connection) -> None:
        used = (
            "SELECT (page_count - freelist_count) * page_size, (SELECT length(entry) FROM entries LIMIT 1) "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        oldest = "SELECT rowid FROM entries ORDER BY written, rowid LIMIT ?"
        while True:
            size, entry_bytes = database.execute(used).fetchone()
            if size <= self._max_bytes or entry_bytes is None:
                return
            count = 1 + min(int(self._max_bytes * _EVICTED_SHARE) // max(1, entry_bytes), 1000)
            if not database.execute(f"DELETE FROM entries WHERE rowid IN ({oldest})", [count]).rowcount:
                return

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """Opens the database if necessary. Deletes a damaged database, so that the next call starts anew."""
        if self._inode != self._current_inode():  # A user or another process has deleted the file.
            self.close()
        try:
            yield self._connection or self._connect()
        except sqlite3.Error as error:
            self.close()
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _DAMAGED and self._inode == self._current_inode():
                for path in (self._path, Path(f"{self._path}-journal")):
                    path.unlink(missing_ok=True)
            raise

    def _connect(self) -> sqlite3.Connection:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._require_own_folder()
        self._folder.chmod(0o700)
        self._connection = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level="IMMEDIATE")
        self._inode = self._current_inode()
        self._path.chmod(0o600)
        self._connection.executescript(_SET_UP)
        return self._connection

    def _current_inode(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except FileNotFoundError:
            return None

    def _require_own_folder(self) -> None:
        status = self._folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise OSError(f"{self._folder} is not a folder that belongs to this user")
