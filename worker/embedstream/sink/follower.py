"""The sink's main loop: read a page of the output, write it to the store, and advance the checkpoint.

Sinks use no lock or lease. The store refuses a sink's write if another sink has written since this sink last
saw the checkpoint (see writer.py). Any number of sinks can therefore run on one collection.

A sink that has just started always tries to write. If a sink finds that another sink has changed the
checkpoint, it stands by and polls the checkpoint. If the store is not up to date with the output, and the
checkpoint stays unchanged for --session-timeout seconds, the sink that is standing by takes over.

Before it writes a page, the sink checks the output for two kinds of loss: lost results that the store still
needs (completeness.py), and lost results that the store has already applied (undo.py).

During a first fill the collection has no vector index. indexer.py builds the index, beside this loop.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from embedstream.brokers.feed import Feed, FeedPage, Position
from embedstream.messages.manifest import Manifest
from embedstream.retry import ExponentialBackoff, WarningLimiter
from embedstream.sink.completeness import incomplete_error, loss_before
from embedstream.sink.indexer import Indexer
from embedstream.sink.losses import WITHOUT_SKIPPING, Loss
from embedstream.sink.order import Changes, changes_of
from embedstream.sink.progress import SinkProgress
from embedstream.sink.undo import Undo
from embedstream.sink.writer import CheckpointChanged, CheckpointWriter
from embedstream.stores.base import Checkpoint, IndexState, Store, StoreUnavailable
from embedstream.stores.rows import Writes
from embedstream.telemetry import metrics
from embedstream.waiting import all_of, at_most, in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")
PAGE_BYTES = 8 << 20
POLL_SECONDS = 0.5  # how often we read the checkpoint when there is nothing to write
MANIFEST_SECONDS = 1.0  # how often we read the manifest
_MANIFEST_TIMEOUT_SECONDS = 5
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 2.0
_WARN_EVERY_SECONDS = 30


class Follower:
    def __init__(
        self,
        feed: Feed,
        store: Store,
        output: str,
        session_timeout: float,
        progress: SinkProgress,
        allow_incomplete: bool = False,
    ) -> None:
        # The store has every result before this position. It is None until we have loaded the checkpoint.
        self.position: Position | None = None
        self.has_accepted_output = False  # whether a page has passed the check for completeness
        self.standing_by = False
        self.waiting_since: float | None = None  # when the store call in progress began
        self.store_is_unavailable = False
        self.indexer = Indexer(feed, store, self.has_reached, lambda: self.standing_by)
        self._feed, self._store, self._progress = feed, store, progress
        self._output, self._session_timeout = output, session_timeout
        self._allow_incomplete, self._accepted_loss = allow_incomplete, ""
        self._writer = CheckpointWriter(store, output)
        self._manifest: Manifest | None = None
        self._manifest_read_at: float | None = None
        self._manifest_lock = asyncio.Lock()  # keeps a slow read from replacing a later read's manifest
        self._position_verified = False
        self._blocked_at = -math.inf  # when we last saw an index build that blocks writes
        self._warnings = WarningLimiter(_WARN_EVERY_SECONDS)

    @property
    def durable_position(self) -> Position | None:
        """The saved position. The collection no longer needs the records before it.

        It is None if there is no checkpoint, or if an undo is in progress.
        """
        saved = self._writer.saved
        return saved.position if saved and not saved.position.undoing else None

    @property
    def has_copied_manifest(self) -> bool:
        """Whether the collection has the manifest that we last read, if that manifest belongs there."""
        saved, manifest = self._writer.saved, self._manifest
        if not (saved and manifest and manifest.fingerprint == saved.fingerprint):
            return True
        return manifest.encode() == saved.manifest

    async def read_manifest(self) -> None:
        # On Kafka, reading the manifest needs the group coordinator, which can be down while the output is
        # readable. So every read of the manifest except the first has a timeout.
        timeout = None if self._manifest_read_at is None else _MANIFEST_TIMEOUT_SECONDS
        async with at_most(timeout), self._manifest_lock:
            self._manifest = await self._feed.manifest()
        self._manifest_read_at = time.monotonic()

    def has_reached(self, end: Position) -> bool:
        """Returns whether the store has every result up to `end`.

        We trust the saved position only after we have read the first page. That read verifies that the
        position belongs to this output, and that the output has lost nothing.
        """
        position = self.position
        return bool(self._position_verified and position and position.reaches(end) and not position.undoing)

    async def run(self, model: tuple[str, int] | None = None) -> None:
        """Runs until cancelled. With a `model`'s fingerprint and dimensions, creates the collection at once.

        Cancelling does not interrupt a write that is in progress, because the write runs in a thread. If the
        process exits before the write has advanced the checkpoint, the next sink repeats the write.
        """
        self._writer.model = model
        await all_of([self._apply_output(), self.indexer.run()])

    async def _apply_output(self) -> None:
        backoff = ExponentialBackoff(_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS)
        while True:
            reached = self.position
            try:
                await self._wait_until_active()
                with contextlib.suppress(CheckpointChanged):
                    await self._undo(await self._follow())
            except StoreUnavailable as error:
                self._report_unavailable(error)
                if self.position != reached:
                    backoff.reset()
                await asyncio.sleep(backoff.next_delay())

    async def _wait_until_active(self) -> None:
        """Loads the checkpoint, and stands by for as long as another sink is keeping up with the output."""
        last, is_first = self._writer.saved, self.position is None
        saved = await self._load()
        if is_first or not saved or saved.writer in (self._writer.id, ""):
            self.standing_by = False
            return
        if not self.standing_by and last and last.version_token == saved.version_token:
            return
        if not self.standing_by:
            log.info("Another sink is writing to %s. Standing by.", self._store.name)
        self.standing_by = self._position_verified = True
        moved_at = time.monotonic()
        while saved and time.monotonic() - max(moved_at, self._blocked_at) < self._session_timeout:
            version_token, end = saved.version_token, await self._feed.end()
            await self._refresh_manifest()
            await asyncio.sleep(POLL_SECONDS)
            saved = await self._load()
            if saved and (saved.version_token != version_token or self._is_up_to_date(saved, end)):
                moved_at = time.monotonic()
        self.standing_by = False
        metrics.REBALANCES.inc()
        log.info("The other sink has stopped making progress. Taking over.")

    def _is_up_to_date(self, saved: Checkpoint, end: Position) -> bool:
        position = saved.position
        is_at_end = position.reaches(end) and not position.is_past(end) and not position.undoing
        return is_at_end and self.has_copied_manifest

    async def _load(self) -> Checkpoint | None:
        await self._call_store(self._writer.load)
        # While an index build blocks writes, no sink can make progress. So we neither write nor take over.
        while await self._read_index_state() is IndexState.BLOCKING_WRITES:
            self._report_available()
            await asyncio.sleep(POLL_SECONDS)
            await self._call_store(self._writer.load)
            self._blocked_at = time.monotonic()
        saved = self._writer.saved
        self.position, self._position_verified = saved.position if saved else Position(), self.standing_by
        return saved

    async def _read_index_state(self) -> IndexState:
        state, dimensions = IndexState.READY, 0
        if saved := self._writer.saved:
            dimensions = saved.dimensions
            state = await self._call_store(partial(self._store.index_state, dimensions))
        self.indexer.note_state(state, dimensions)
        return state

    async def _defer_index_for_first_fill(self, changes: Changes, saved: Checkpoint) -> None:
        max_rows = self.indexer.note_page(self._writer.new_rows, changes.delay_seconds, not saved.filled)
        if max_rows and await self._call_store(partial(self._store.defer_index, max_rows)):
            self.indexer.note_state(IndexState.MISSING, saved.dimensions)

    async def _follow(self) -> Position:
        """Applies pages until it finds a rollback, which means that the output has lost results that we read.

        Returns the position to which the store must be reverted.

        The next page is read and encoded while the current page is written. If that read started any earlier,
        it would compete for the GIL with the code that prepares the write, and so keep the store idle longer.
        """
        writer = self._writer
        self._feed.seek(start := self.position or Position())
        reading, checked_at = asyncio.create_task(self._read()), -math.inf
        try:
            while True:
                page, changes = await reading
                is_idle = page.position == self.position and not (page.lost or page.rolled_back)
                if is_idle and time.monotonic() - checked_at < POLL_SECONDS:
                    reading = asyncio.create_task(self._read())
                    continue
                manifest = self._manifest
                await self._refuse(loss_before(page, self._output, manifest, writer.saved), page)
                self.has_accepted_output = True
                if page.rolled_back:
                    return page.position
                # An earlier undo was interrupted. The read found no further rollback, so the saved position
                # is still the right one to undo to.
                if start.undoing:
                    return replace(start, origin=page.position.origin)
                existed = writer.saved is not None
                writes, superseded = await self._call_store(partial(writer.plan, changes, page.position))
                reading = asyncio.create_task(self._read())
                if writer.saved:
                    if not existed:
                        await self._read_index_state()
                    await self._defer_index_for_first_fill(changes, writer.saved)
                    with self._progress.storing(page.records):
                        await self._call_store(partial(writer.save, writes, page.position, manifest))
                else:
                    # The collection does not exist yet. Any vector would have caused it to be created, so
                    # this page holds only deletes. The sink reads those deletes again once the collection
                    # exists, and counts them then.
                    changes.rows.clear()
                self._report_available()
                self.position, self._position_verified, checked_at = page.position, True, time.monotonic()
                self._progress.count(page.records, changes, superseded)
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

    async def _undo(self, safe: Position) -> None:
        writer = self._writer
        self.position = replace(safe, undoing=True)
        if not (writer.saved and writer.saved.position.positions):
            return  # Nothing has been applied.
        await self._call_store(partial(writer.save, Writes(), self.position))
        log.info("Undoing the results that %s has lost.", self._output)
        accept = self._allow_incomplete
        undo = Undo(self._feed, self._store, writer.saved, safe, self._call_store, writer, accept_loss=accept)
        await self._refuse(await undo.run())
        await self._call_store(partial(writer.save, Writes(), replace(safe, undoing=False)))

    async def _refuse(self, loss: Loss | None, page: FeedPage | None = None) -> None:
        """Raises SettingsError if there is a loss, unless --allow-incomplete accepts it."""
        if not loss:
            return
        # The loss does not matter if another sink, or a repair, has meanwhile moved the checkpoint.
        await self._call_store(self._writer.confirm)
        metrics.LOST_INPUT.inc(page.lost_count if page else 0)
        if not self._allow_incomplete:
            raise await incomplete_error(self._feed, self._store.name, loss, self._writer.saved)
        if loss.clause != self._accepted_loss or (page and page.lost):
            log.error(
                "Going on with --allow-incomplete, although %s. Rows may be missing or outdated until you "
                "send their documents or deletes again %s.",
                *(loss.clause, WITHOUT_SKIPPING),
            )
        self._accepted_loss = loss.clause

    async def _read(self) -> tuple[FeedPage, Changes]:
        page = await self._feed.read(self._store.batch_rows, PAGE_BYTES)
        await self._refresh_manifest()
        changes = changes_of(page.records)
        self._store.encode_ahead(change.row for change in changes.rows if change.row)
        return page, changes

    async def _refresh_manifest(self) -> None:
        read_at = self._manifest_read_at
        if read_at is None or time.monotonic() - read_at >= MANIFEST_SECONDS:
            await self.read_manifest()

    async def _call_store(self, call: Callable[[], T]) -> T:
        self.waiting_since = time.monotonic()
        try:
            result = await in_thread(call)
        finally:
            self.waiting_since = None
        if self.standing_by:
            self._report_available()
        return result

    def _report_unavailable(self, error: StoreUnavailable) -> None:
        metrics.STORE_ERRORS.inc()
        self.store_is_unavailable = True
        if self._warnings.should_warn():
            log.warning("%s Trying again.", error)

    def _report_available(self) -> None:
        if self.store_is_unavailable:
            self.store_is_unavailable = False
            self._warnings.reset()
            log.info("The store is working again.")
