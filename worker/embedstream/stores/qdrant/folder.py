"""Lets the connections of one process share a Qdrant folder (qdrant:///folder).

qdrant-client lets only one client open a folder, and that client is not thread-safe. Under `up`, the sinks
and the server all need the folder, so they share one client and take turns with it.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from qdrant_client import QdrantClient


class SharedFolder:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._client: QdrantClient | None = None
        self._users: set[object] = set()

    @contextlib.contextmanager
    def client(self, user: object, connect: Callable[[], QdrantClient]) -> Iterator[QdrantClient]:
        """Yields the client, which no other thread uses during the block."""
        with self._lock:
            self._client = self._client or connect()
            self._users.add(user)
            yield self._client

    def close(self, user: object) -> None:
        """Closes the client, unless another user still needs it."""
        with self._lock:
            self._users.discard(user)
            if self._client and not self._users:
                self._client.close()
                self._client = None


_folders: dict[str, SharedFolder] = {}


def shared_folder(path: str) -> SharedFolder:
    return _folders.setdefault(os.path.realpath(path), SharedFolder())
