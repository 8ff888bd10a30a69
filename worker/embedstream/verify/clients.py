"""Adds timeouts to a feed and a store. A sink retries for ever, but `verify` must eventually give up."""

import asyncio
import contextlib
import queue
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from embedstream.brokers import make_admin, make_feed
from embedstream.brokers.admin import Admin
from embedstream.brokers.feed import FeedPage, Position
from embedstream.config.parts import ConnectionSettings, StreamSettings
from embedstream.errors import BrokerError, EmbedstreamError, SettingsError
from embedstream.messages.manifest import Manifest
from embedstream.retry import ExponentialBackoff
from embedstream.sink.writer import read_checkpoint, restarted_if_emptied
from embedstream.stores.base import Checkpoint, Store, StoreUnavailable
from embedstream.verify.spill import PAGE_ROWS
from embedstream.waiting import at_most, in_thread

T = TypeVar("T")

BROKER_SECONDS = 60  # how long we wait for one answer from the broker
STORE_RETRY_SECONDS = 10
OPEN_TRANSACTION_SECONDS = 5
CLOSE_SECONDS = 5
_PAGE_BYTES = 8 << 20
_PAGES_AHEAD = 16  # A page of a scan holds only ids with their summaries or versions.


@contextlib.asynccontextmanager
async def open_admin(connection: ConnectionSettings, stream: StreamSettings) -> AsyncIterator[Admin]:
    admin = make_admin(connection, stream)
    try:
        await admin.connect()
        yield admin
    finally:
        async with at_most(CLOSE_SECONDS):
            await admin.close()


class LogReader:
    """Reads a topic or stream as a sink would, but never reports a position to the sink's consumer group.

    Use it as an async context manager.
    """

    def __init__(self, connection: ConnectionSettings, name: str, sink_group: str, worker_group: str) -> None:
        self.connection, self.name = connection, name
        self.position = Position()
        self._groups = sink_group, worker_group
        self._feed = make_feed(connection, name, sink_group, worker_group)
        self.stalled_at: dict[str, list[int]] | None = None  # where an open transaction last stopped us

    def another(self, name: str | None = None) -> "LogReader":
        """Returns a new reader, at the start of this log or of the named one."""
        return LogReader(self.connection, name or self.name, *self._groups)

    async def __aenter__(self) -> "LogReader":
        try:
            await self._bounded(self._feed.connect())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(EmbedstreamError):
            async with at_most(CLOSE_SECONDS):
                await self._feed.close()

    async def manifest(self) -> Manifest | None:
        return await self._bounded(self._feed.manifest())

    async def missing_start(self) -> str | None:
        return await self._bounded(self._feed.missing_start())

    async def holes_end(self) -> Position:
        return await self._bounded(self._feed.holes_end())

    def is_before(self, source: str, position: Position) -> bool:
        return self._feed.is_before(source, position)

    def seek(self, position: Position) -> None:
        self._feed.seek(position)
        self.position = position

    async def read(self, count: int, size: int) -> FeedPage:
        page = await self._bounded(self._feed.read(count, size))
        self.position = page.position
        return page

    async def end(self) -> Position:
        end = await self._bounded(self._feed.end())
        # We copy the lists, because the Redis feed changes its end position in place after a rollback.
        return replace(end, positions={name: list(at) for name, at in end.positions.items()})

    async def pages(self, end: Position, required: Position) -> AsyncIterator[FeedPage]:
        """Yields pages until the reader reaches `end`.

        Like a sink, we cannot read past the start of an open Kafka transaction (the last stable offset). If
        the transaction stays open and we have already reached `required`, we stop before `end`.
        """
        moved_at = time.monotonic()
        while not self.position.reaches(end):
            before, page = self.position, await self.read(PAGE_ROWS, _PAGE_BYTES)
            if page.rolled_back:
                raise BrokerError(f"{self.name} lost its newest records while it was read. Run verify again.")
            yield page
            if page.position.positions != before.positions:
                moved_at = time.monotonic()
                continue
            waited = time.monotonic() - moved_at
            is_stalled = waited > OPEN_TRANSACTION_SECONDS or self.position.positions == self.stalled_at
            if is_stalled and self.position.reaches(required.min_with(end)):
                self.stalled_at = self.position.positions
                return
            if waited > BROKER_SECONDS:
                raise BrokerError(f"Reading {self.name} has stalled before its end.")

    async def _bounded(self, call: Awaitable[T]) -> T:
        async with at_most(BROKER_SECONDS):
            return await call
        raise BrokerError(f"{self.connection.broker_address} has not answered for {BROKER_SECONDS} seconds.")


class StoreClient:
    """Calls a store in a thread, one call at a time. Use it as an async context manager."""

    def __init__(self, store: Store, output: str | None) -> None:
        """With an `output`, we refuse a collection that another output fills."""
        self.store, self.name, self._output = store, store.name, output
        self._call: asyncio.Future[Any] | None = None

    async def __aenter__(self) -> "StoreClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        """Lets a call in progress finish, because a store must not be closed while a thread uses it."""
        if self._call and not self._call.done():
            await asyncio.wait([self._call], timeout=CLOSE_SECONDS)
        if not self._call or self._call.done():
            self.store.close()

    async def call_once(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.shield(self._start(partial(function, *arguments)))

    def _start(self, function: Callable[[], T]) -> asyncio.Task[T]:
        self._call = call = asyncio.create_task(in_thread(function))
        call.add_done_callback(lambda done: done.cancelled() or done.exception())  # in case nobody waits
        return call

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Like `call_once`, but retries for a while if the store is unavailable, except on our first call."""
        backoff = ExponentialBackoff(0.05, 1.0)
        deadline = time.monotonic() + (STORE_RETRY_SECONDS if self._call else 0)
        while True:
            try:
                return await self.call_once(function, *arguments)
            except StoreUnavailable:
                if time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(backoff.next_delay())

    async def pages(self, pages: Iterator[T]) -> AsyncIterator[T]:
        """Yields the pages of a scan. The store gets no other call until the scan has ended."""
        # One thread runs ahead of the caller, which may be busy with the output for a long time.
        ready: queue.Queue[T] = queue.Queue(_PAGES_AHEAD)
        loop, changed, is_wanted = asyncio.get_running_loop(), asyncio.Event(), True

        def scan() -> None:
            for page in pages:
                if not is_wanted:
                    return
                ready.put(page)
                loop.call_soon_threadsafe(changed.set)

        scanning = self._start(scan)
        scanning.add_done_callback(lambda _: changed.set())
        try:
            while not (scanning.done() and ready.empty()):
                await changed.wait()
                changed.clear()
                for _ in range(ready.qsize()):
                    yield ready.get()
            scanning.result()
        finally:
            is_wanted = False
            while not ready.empty():  # This frees the thread if it is waiting for room.
                ready.get()

    async def checkpoint(self) -> Checkpoint:
        return await self.call(self.read_checkpoint)

    def read_checkpoint(self) -> Checkpoint:
        """Returns the checkpoint that a sink would resume from.

        If someone has emptied the collection, the returned checkpoint points at the start of the output.
        """
        while saved := read_checkpoint(self.store, self._output) if self._output else self.store.checkpoint():
            usable = restarted_if_emptied(self.store, saved)
            # If the collection is empty but the checkpoint has changed since we read it, then it was a sink,
            # and not a user, that deleted the last row. In that case we read the checkpoint again.
            if usable == saved or self.store.checkpoint() == saved:
                return usable
        raise SettingsError(
            f"No sink has filled {self.name}, so there is nothing to compare.\n"
            "Give the sink's --store and --collection, or run `embedstream sink` first."
        )
