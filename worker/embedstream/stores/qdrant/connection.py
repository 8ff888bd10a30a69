"""Wraps qdrant-client: parses the URL, translates errors, waits out rate limits and caps response sizes."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx
from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import ResourceExhaustedResponse
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from embedstream.config.urls import split_url
from embedstream.errors import SettingsError, StoreError, first_line
from embedstream.stores.base import ResultTooLarge, StoreUnavailable
from embedstream.stores.qdrant.folder import shared_folder

MAX_THROTTLED_SECONDS = 120  # Qdrant's rate limits are per minute
_RETRIABLE_STATUSES = (404, 408, 409, 429)
# In strict mode, Qdrant answers 400 if the collection is full, or if the collection's batch limit was lowered
# after we read that limit.
_RETRIABLE_REFUSALS = (b"storage size limit", b"points count limit", b"usage is at", b"upsert limit")


class Forbidden(StoreError):
    """The API key does not allow this request."""


class NotFound(StoreUnavailable):
    """The collection has been removed."""


class Connection:
    def __init__(self, url: str, collection: str, store: str) -> None:
        self.collection, self.store = collection, store
        self._options = _client_options(url)
        self._client: QdrantClient | None = None
        self._max_bytes: int | None = None
        self._limited: _LimitedStream | None = None
        self.is_folder = "path" in self._options
        self._folder = shared_folder(self._options["path"]) if self.is_folder else None
        if not self.is_folder:  # qdrant-client passes unknown options on to httpx.
            self._options["event_hooks"] = {"request": [self._on_request], "response": [self._on_response]}

    @property
    def received_bytes(self) -> int:
        """The size of the last response to which a `max_bytes` limit applied."""
        return self._limited.size if self._limited else 0

    @contextlib.contextmanager
    def client(self, max_bytes: int | None = None) -> Iterator[QdrantClient]:
        """Yields the client. In the block, a response of more than `max_bytes` raises ResultTooLarge."""
        self._max_bytes = max_bytes
        try:
            if self._folder:
                with self._folder.client(self, self._connect) as client:
                    yield client
            else:
                self._client = self._client or self._connect()
                yield self._client
        except (ResponseHandlingException, ResourceExhaustedResponse) as error:
            if isinstance(error, ResponseHandlingException) and isinstance(error.source, ResultTooLarge):
                raise error.source from None
            raise StoreUnavailable(f"Cannot use {self.store}: {first_line(error)}.") from None
        except UnexpectedResponse as error:
            status, message = error.status_code or 500, error.content[:300]
            retriable = status >= 500 or status in _RETRIABLE_STATUSES
            retriable |= status == 400 and any(words in message for words in _RETRIABLE_REFUSALS)
            kind = {403: Forbidden, 404: NotFound}.get(status, StoreUnavailable if retriable else StoreError)
            raise kind(
                f"Cannot use {self.store}: it answered {status}, {message.decode(errors='replace')}"
            ) from None

    def update(self, operations: Sequence[models.UpdateOperation]) -> None:
        """Applies the operations in one request. Qdrant runs them in order, and stops at the first failure.

        We ask for Qdrant's "medium" write ordering, which sends all of a shard's writes through one leader:
        the live replica with the highest peer id. With "strong" ordering the leader is a fixed peer, so
        writes would have to wait whenever that peer restarts.
        """
        deadline = time.monotonic() + MAX_THROTTLED_SECONDS
        with self.client() as client:
            while True:
                try:
                    results = client.batch_update_points(
                        self.collection, operations, wait=True, ordering=models.WriteOrdering.MEDIUM
                    )
                    break
                except ResourceExhaustedResponse as error:
                    if time.monotonic() + error.retry_after_s > deadline:
                        raise
                    time.sleep(max(error.retry_after_s, 0.05))
        if any(result.status != models.UpdateStatus.COMPLETED for result in results):
            raise StoreUnavailable(f"Cannot use {self.store}: a write did not complete in time.")

    def close(self) -> None:
        if self._folder:
            self._folder.close(self)
        if self._client:
            self._client.close()
        self._client = None

    def _connect(self) -> QdrantClient:
        try:
            # The client warns if it must send an API key without TLS. We hide the warning, since the user
            # chose this by writing qdrant:// and not qdrants://.
            with warnings.catch_warnings(action="ignore"):
                return QdrantClient(**self._options)
        except RuntimeError:
            raise StoreUnavailable(f"Cannot use {self.store}: another process has the folder open.") from None
        except OSError as error:
            raise StoreError(f"Cannot use {self.store}: {error.strerror}.") from None

    def _on_request(self, request: httpx.Request) -> None:
        if self._max_bytes is not None:  # a compressed response would hide its size
            request.headers["Accept-Encoding"] = "identity"

    def _on_response(self, response: httpx.Response) -> None:
        if self._max_bytes is not None and isinstance(response.stream, httpx.SyncByteStream):
            response.stream = self._limited = _LimitedStream(response.stream, self._max_bytes)


class _LimitedStream(httpx.SyncByteStream):
    def __init__(self, stream: httpx.SyncByteStream, max_bytes: int) -> None:
        self._stream, self._max_bytes = stream, max_bytes
        self.size = 0

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            self.size += len(chunk)
            if self.size > self._max_bytes:
                raise ResultTooLarge(self._max_bytes)
            yield chunk

    def close(self) -> None:
        self._stream.close()


def _client_options(store: str) -> dict[str, Any]:
    if store.startswith("qdrant:///"):
        return {"path": store.removeprefix("qdrant://"), "force_disable_check_same_thread": True}
    url = split_url(store)
    try:
        parts = urlsplit(url.address)
        if url.query or not parts.hostname:
            raise ValueError
        address = {
            "host": parts.hostname,
            "port": parts.port or 6333,
            "prefix": parts.path.strip("/") or None,
        }
    except ValueError:
        raise SettingsError(
            "--store must look like qdrant://[:api-key@]host:port or qdrant:///folder."
        ) from None
    login = {"https": parts.scheme == "qdrants", "api_key": unquote(url.password) or None}
    return {**address, **login, "timeout": 60, "check_compatibility": False}
