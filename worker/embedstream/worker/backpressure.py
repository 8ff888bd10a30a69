"""Limits fetching, so that the engine holds about two seconds of work.

If the engine held more, the other workers of the group could be left with nothing to fetch, a shutdown might
not have time to finish the work, and more would have to be repeated after a crash. If the engine held less,
the batcher would have too few texts of similar length to put in a batch.

Work is measured in characters, since the limit applies before tokenizing. A text's cost is its length plus a
fixed overhead, up to a cap. The "window" is the total cost that the engine should hold. It equals the
engine's recent throughput times `WINDOW_SECONDS`. The next fetch may fill the free part of the window.

This module does no I/O, and the caller passes in the time.
"""

import math

from embedstream.engine.jobs import EngineInfo

WINDOW_SECONDS = 2.0
CHARACTERS_PER_TOKEN = 4
# Throughput is an exponential moving average with this time constant. Only the time during which the engine
# holds work is counted.
_AVERAGING_SECONDS = 5.0
_TEXT_OVERHEAD = 16  # the fixed cost of any text, in characters
_MIN_BATCHES_PER_LANE = 2  # The window holds at least this many batches per lane, however slow the model is.
# With chunking, the engine works on up to this many long documents at a time (MAX_ACTIVE_DOCUMENTS in
# engine/backlog.py). We cap the cost of a text so that about this many long documents fit in the window.
_LONG_DOCUMENTS = 8
_MIN_FREE_SHARE = 1 / 8  # wait until this share of the window is free, since each fetch has an overhead
_MAX_BYTES_PER_COST = 8


class Backpressure:
    def __init__(self, info: EngineInfo, chunked: bool) -> None:
        self.held = 0  # the total cost of the texts that are in the engine
        self._min_window = self.window = (
            _MIN_BATCHES_PER_LANE * info.lanes * info.max_batch_tokens * CHARACTERS_PER_TOKEN
        )
        self._max_characters_read = math.inf if chunked else info.max_tokens * CHARACTERS_PER_TOKEN
        self._min_texts = max(_MIN_BATCHES_PER_LANE * info.lanes, _LONG_DOCUMENTS if chunked else 0)
        self._bytes_per_cost = 1.0
        self._finished_cost = self._busy_seconds = self._updated_at = 0.0

    @property
    def max_text_cost(self) -> int:
        """The cap on the cost of one text.

        There are two reasons for a cap. A text that gets truncated costs no more than the part that the model
        reads. And a single long text must not fill the window, or no other text could be fetched to run
        beside it.
        """
        return int(min(self._max_characters_read, self.window / self._min_texts)) + _TEXT_OVERHEAD

    @property
    def fetch_bytes(self) -> int:
        """How many bytes of input are likely to fill the window, or 0 if the window is nearly full."""
        free = self.window - self.held
        return int(free * self._bytes_per_cost) if free >= self.window * _MIN_FREE_SHARE else 0

    def costs(self, lengths: list[int]) -> list[int]:
        cap = self.max_text_cost
        return [cost if (cost := length + _TEXT_OVERHEAD) < cap else cap for length in lengths]

    def fetched(self, size: int, cost: int) -> None:
        """Notes that a fetch of `size` bytes gave the engine work of this `cost`.

        Metadata, skipped messages and the envelope around a text take bytes, but give the engine no work. If
        4,000 bytes gave a cost of only 1,000, for example, the next fetch asks for four bytes for each unit
        of cost that is free in the window.
        """
        self._bytes_per_cost = min(max(1, size / max(1, cost)), _MAX_BYTES_PER_COST)

    def add(self, cost: int, now: float) -> None:
        self._advance_clock(now)
        self.held += cost

    def remove(self, cost: int, now: float, *, finished: bool, cached: float = 0) -> None:
        """`cached` is the part of the cost that the vector cache supplied.

        That part does not count as throughput. Otherwise a run of cache hits would widen the window, and the
        next new texts could then give the engine minutes of work.
        """
        self._advance_clock(now)
        self.held -= cost
        if finished and self._busy_seconds:
            self._finished_cost += cost - cached
            self.window = max(
                self._min_window, int(WINDOW_SECONDS * self._finished_cost / self._busy_seconds)
            )

    def _advance_clock(self, now: float) -> None:
        """Ages the moving average. Only busy time counts, so a quiet input does not shrink the window."""
        seconds, self._updated_at = (now - self._updated_at if self.held else 0), now
        decay = math.exp(-seconds / _AVERAGING_SECONDS)
        self._finished_cost, self._busy_seconds = (
            self._finished_cost * decay,
            self._busy_seconds * decay + seconds,
        )
