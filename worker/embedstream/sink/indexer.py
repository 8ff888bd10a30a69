"""Builds the vector index once a first fill is over (see first_fill.py), while the sink goes on."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from embedstream.brokers.feed import Feed, Position
from embedstream.errors import StoreError
from embedstream.retry import ExponentialBackoff
from embedstream.sink.first_fill import FirstFill
from embedstream.stores.base import IndexState, Store, StoreUnavailable
from embedstream.telemetry import metrics
from embedstream.waiting import Signal, in_thread

log = logging.getLogger(__name__)

TICK_SECONDS = 0.02
END_SECONDS = 0.25  # how often we read the output's end during a first fill
POLL_SECONDS = 1.0  # how often we ask about a build that the server runs without us
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.5, 60.0
# A collection that has its index starts another first fill if it is empty and gets rows. So does a collection
# with fewer than BURST_ROWS rows, such as a few trial documents, if it gains that many in BURST_SECONDS.
BURST_ROWS, BURST_SECONDS = 1000, 10.0


class Indexer:
    """Decides when to build the vector index. `run` runs concurrently with the follower.

    The follower tells this class the index's state, and about each page that the follower writes.
    """

    def __init__(
        self,
        feed: Feed,
        store: Store,
        has_reached: Callable[[Position], bool],
        is_standby: Callable[[], bool],
    ) -> None:
        self.state = IndexState.READY
        self._feed, self._store, self._has_reached, self._is_standby = feed, store, has_reached, is_standby
        self._dimensions = self._times_missing = self._burst_rows = 0
        self._burst_start = time.monotonic()
        self._fill = FirstFill(time.monotonic())
        self._changed = Signal()
        self._is_urgent = self.is_building = False
        self._failure: StoreError | None = None

    @property
    def not_ready(self) -> str | None:
        """The reason that /readyz gives, or None if the index exists or cannot be built."""
        if self.state is IndexState.READY or self._failure:
            return None
        return "building the index" if self.is_building else "building the index after the backlog"

    def build_now(self) -> bool:
        """Asks for the index at once, and returns whether it exists. Raises the error of a failed build."""
        self._is_urgent = True
        if self._failure:
            raise self._failure
        return self.state is IndexState.READY

    def note_state(self, state: IndexState, dimensions: int) -> None:
        if self.state is IndexState.READY:
            self._fill = FirstFill(time.monotonic())
        self.state, self._dimensions = state, dimensions
        self._times_missing += state is IndexState.MISSING
        self._changed.notify()

    def note_page(self, new_rows: int, delay_seconds: float, is_empty: bool) -> int | None:
        """Notes a page that is about to be written. `new_rows` is negative if the collection will shrink.

        If a first fill may be starting, returns the `max_rows` with which to call `Store.defer_index`.
        """
        self._fill.note_page(now := time.monotonic(), new_rows, delay_seconds)
        if now - self._burst_start > BURST_SECONDS or self.state is not IndexState.READY:
            self._burst_start, self._burst_rows = now, 0
        written, self._burst_rows = self._burst_rows, self._burst_rows + new_rows
        is_start = (is_empty and new_rows > 0) or written < BURST_ROWS <= self._burst_rows
        return max(written, 0) + BURST_ROWS if is_start and self.state is IndexState.READY else None

    async def run(self) -> None:
        """Runs until it is cancelled or a build fails. Cancelling does not stop a build in the server."""
        while not self._failure:
            await self._changed.until(lambda: self.state is not IndexState.READY)
            await self._wait_for_backlog()
            self.is_building = True
            try:
                await self._build()
            except StoreError as error:
                # Searches are right without the index, so this is no reason to let the rows go stale.
                self._failure = error
                log.error("%s\nThe sink tries again when it is restarted.", error)
            self.is_building = False

    async def _wait_for_backlog(self) -> None:
        end, read_at, is_caught_up = await self._feed.end(), time.monotonic(), False
        while self.state is IndexState.MISSING and not self._is_urgent:
            if time.monotonic() - read_at >= END_SECONDS:
                # The output may never stop growing, so it is enough to reach the end that we read last time.
                is_caught_up, previous, end = self._has_reached(end), end, await self._feed.end()
                read_at = time.monotonic()
                if end.positions != previous.positions:
                    self._fill.note_growth(read_at)
            if self._fill.is_over(read_at, is_caught_up or self._has_reached(end), self._is_standby()):
                return
            await asyncio.sleep(TICK_SECONDS)

    async def _build(self) -> None:
        started, backoff = time.monotonic(), ExponentialBackoff(_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS)
        while self.state is not IndexState.READY:
            times_missing = self._times_missing
            try:
                state = await in_thread(partial(self._store.build_index, self._dimensions))
            except StoreUnavailable as error:
                metrics.STORE_ERRORS.inc()
                log.warning("The index is not built yet. %s Trying again.", error)
                await asyncio.sleep(backoff.next_delay())
                continue
            if state is not IndexState.READY:
                await asyncio.sleep(POLL_SECONDS)
            elif (
                times_missing == self._times_missing
            ):  # Otherwise the collection may have been replaced meanwhile.
                self.state = state
                log.info("Finished with the index after %.1f s.", time.monotonic() - started)
