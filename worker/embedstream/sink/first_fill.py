"""Decides when a first fill is over, so that the vector index should be built. No I/O and no clock.

It is not enough that the sink has caught up with the output. A sink that starts together with the workers
catches up at once, while the workers still have most of the input before them. So the fill is over only when
the sink has caught up, and one of these holds:

- The output has stopped growing for a while. The longer the fill has run, the longer this pause must be, so
  that we do not mistake a rebalance of the workers for the end of the fill.
- The workers have no backlog: each result is published soon after its input message. Such an output may
  never pause. If rows arrive fast, this is more likely a bulk load, and we wait for longer.
- Only a trickle of new rows arrives. Updating the index row by row then costs little.

The workers may never catch up, and old timestamps make results look late. So a fill also has a time limit.
"""

MIN_REST_SECONDS, MAX_REST_SECONDS = 1.0, 30.0
LATE_SECONDS = 5.0  # A result that is published this long after its input was part of a backlog.
WINDOW_SECONDS = 15.0  # We measure the rate of new rows over this time.
TRICKLE_RATE, FAST_RATE = 10, 500  # new rows a second
FAST_STREAM_SECONDS = 300.0
MAX_FILL_SECONDS = 3600.0


class FirstFill:
    def __init__(self, now: float) -> None:
        self._started_at = self._grew_at = self._late_at = self._window_start = now
        self._window_rows = 0
        self._is_steady = False

    def note_growth(self, now: float) -> None:
        """Notes that the output has grown."""
        self._grew_at = now

    def note_page(self, now: float, new_rows: int, delay_seconds: float) -> None:
        """Notes a page that the sink stores. `delay_seconds` is the time from its input to its results."""
        self._window_rows += new_rows
        if delay_seconds > LATE_SECONDS:
            self._late_at = now
        if (elapsed := now - self._window_start) >= WINDOW_SECONDS:
            rate = self._window_rows / elapsed
            on_time_for = WINDOW_SECONDS if rate < FAST_RATE else FAST_STREAM_SECONDS
            self._is_steady = rate < TRICKLE_RATE or now - self._late_at >= on_time_for
            self._window_start, self._window_rows = now, 0

    def is_over(self, now: float, is_caught_up: bool, is_standby: bool = False) -> bool:
        """A standby waits longer than the active sink ever would, since that sink may have died."""
        rested = now - self._grew_at
        if is_standby:
            return is_caught_up and rested > MAX_REST_SECONDS + WINDOW_SECONDS
        rest = min(max((self._grew_at - self._started_at) / 10, MIN_REST_SECONDS), MAX_REST_SECONDS)
        is_overdue = now - self._started_at >= MAX_FILL_SECONDS
        return is_overdue or (is_caught_up and (rested >= rest or self._is_steady))
