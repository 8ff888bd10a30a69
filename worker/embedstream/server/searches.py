"""Runs the searches of HTTP requests on pools of store connections, within a bound on memory.

Parsed JSON can take 25 times the memory of its text, so we must not parse several large results at once. The
size of a result is not known beforehand. So each search first runs with a small limit on the result's size,
on any of several connections. If its result is over that limit, the search runs again with the full limit, on
the single connection that is kept for large results. A search serializes its reply before it gives its
connection back, so at most one large result is in memory in parsed form.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from embedstream.config.settings import StoreSettings
from embedstream.engine.jobs import EngineInfo, Vectors
from embedstream.messages.manifest import Manifest
from embedstream.stores import make_store
from embedstream.stores.base import Checkpoint, Hit, ResultTooLarge, Store, StoreUnavailable
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.search import check_checkpoint, require_checkpoint
from embedstream.waiting import at_most, in_thread

T = TypeVar("T")
CONNECTIONS = 8
# Limits on the total size of the ids, texts and metadata in a search's result. The first attempt uses the
# small limit, and the second attempt uses the large limit.
SMALL_RESULT_BYTES, MAX_RESULT_BYTES = 1 << 20, 16 << 20
SEARCH_TIMEOUT_SECONDS, CHECK_TIMEOUT_SECONDS = 30, 5


class Searches:
    def __init__(self, settings: StoreSettings) -> None:
        self.collection = settings.collection
        self.manifest: Manifest | None = None  # the collection's manifest, as last read
        self._is_known_collection = (
            False  # whether we have seen a collection, and not an alias, under this name
        )
        # A qdrant:/// URL names a local folder, which only one client can open at a time. So all calls share
        # a single connection.
        self._is_folder = settings.store.startswith("qdrant:///")
        self._target_in_folder: str | None = None
        if self._is_folder:
            self._small = self._large = self._checking = _Pool(settings, 1)
        else:  # `check` has its own connection, so that /readyz does not fail when searches fill the pool.
            self._small, self._large = _Pool(settings, CONNECTIONS), _Pool(settings, 1)
            self._checking = _Pool(settings, 1)
        self.store_name = self._checking.store_name

    async def alias_target(self) -> str | None:
        return await self._checking.run(self._alias_target, CHECK_TIMEOUT_SECONDS)

    def _alias_target(self, store: Store) -> str | None:
        target = self._target_in_folder or store.alias_target()
        if target and self._is_folder:
            # We close this connection, because the target's own connection needs the folder. No one can move
            # the alias while we hold the folder open, so we can remember the target.
            self._target_in_folder = target
            store.close()
        return target

    async def checkpoint(self) -> Checkpoint:
        return await self._checking.run(require_checkpoint, CHECK_TIMEOUT_SECONDS)

    async def check(self, model: EngineInfo) -> None:
        """Raises the error that a search would raise now, if there is any."""
        await self._checking.run(lambda store: self._check_model(store, model), CHECK_TIMEOUT_SECONDS)

    def _check_model(self, store: Store, model: EngineInfo) -> None:
        # We never search through an alias, since it could move between this check and the search.
        if not self._is_known_collection and self._alias_target(store):
            raise StoreUnavailable(f"The server has yet to load the model for the alias {self.collection}.")
        checkpoint = require_checkpoint(store)
        self._is_known_collection = True
        self.manifest = check_checkpoint(checkpoint, store.name, model)

    async def close(self) -> None:
        """Closes the connections. No search may start after this call."""
        for pool in {self._small, self._large, self._checking}:
            await pool.close()

    async def search(
        self,
        model: EngineInfo,
        vector: Vectors,
        top: int,
        where: Sequence[MetadataFilter],
        serialize: Callable[[list[Hit]], bytes],
    ) -> bytes:
        """Returns the serialized hits. ResultTooLarge can be raised only if `top` is more than 1."""

        def search(store: Store, max_bytes: int | None) -> bytes:
            self._check_model(store, model)
            return serialize(store.search(vector, top, where, max_bytes))

        def search_if_small(store: Store) -> bytes | None:
            try:
                return search(store, SMALL_RESULT_BYTES)
            except ResultTooLarge:
                return None

        def search_large(store: Store) -> bytes:
            # ResultTooLarge tells the client to ask for fewer rows. A client that asked for one row cannot do
            # that, so its search has no size limit.
            return search(store, MAX_RESULT_BYTES if top > 1 else None)

        if (reply := await self._small.run(search_if_small, SEARCH_TIMEOUT_SECONDS)) is not None:
            return reply
        return await self._large.run(search_large, SEARCH_TIMEOUT_SECONDS)


class _Pool:
    """A pool of connections to the store. Each connection runs one call at a time, in a thread."""

    def __init__(self, settings: StoreSettings, size: int) -> None:
        self._idle = asyncio.LifoQueue[Store]()
        stores = [make_store(settings) for _ in range(size)]
        self._size, self.store_name = size, stores[0].name
        for store in stores:
            self._idle.put_nowait(store)

    async def close(self) -> None:
        async with at_most(CHECK_TIMEOUT_SECONDS):  # A connection whose call hangs is abandoned.
            for _ in range(self._size):
                await in_thread((await self._idle.get()).close)

    async def run(self, call: Callable[[Store], T], timeout: float) -> T:
        loop = asyncio.get_running_loop()

        def attempt(store: Store) -> T:
            try:
                return call(store)
            except StoreUnavailable:  # The store's server may have restarted while this connection was idle.
                return call(store)
            finally:  # Even if the request has timed out, the connection is busy until the call returns.
                loop.call_soon_threadsafe(self._idle.put_nowait, store)

        try:
            async with asyncio.timeout(timeout):
                store = await self._idle.get()
                return await in_thread(lambda: attempt(store))
        except TimeoutError:
            raise StoreUnavailable(
                f"The store did not answer in {timeout} s, or was busy with other requests."
            ) from None
