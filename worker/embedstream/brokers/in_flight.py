"""The bound on work that is fetched and not yet committed."""

import asyncio
import contextlib
from collections.abc import Sequence

from embedstream.messages.records import Record

WINDOW_SECONDS = 2.0
SMALLEST_WINDOW = 256  # enough texts to find batches of like length
_WINDOW_DECAY = 0.9


class InFlight:
    """A broker takes what it hands to the pipeline, and releases what it commits or drops."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self.max_count = max_count  # `Window` moves this with the engine's speed
        self.max_bytes = max_bytes
        self.count = 0
        self.bytes = 0
        self._released = asyncio.Event()

    @property
    def room(self) -> int:
        """How many more records may be taken."""
        return max(0, self.max_count - self.count) if self.bytes < self.max_bytes else 0

    def take(self, records: Sequence[Record]) -> None:
        self.count += len(records)
        self.bytes += sum(record.size for record in records)

    def release(self, records: Sequence[Record]) -> None:
        self.count -= len(records)
        self.bytes -= sum(record.size for record in records)
        self._released.set()

    async def wait_for_release(self, timeout: float) -> None:
        """Return at the next release, or at the timeout."""
        self._released.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._released.wait()


class Window:
    """Holds a worker to about two seconds of work.

    More would starve its peers, outlast a shutdown and be done again after a crash. Less would starve a GPU.
    """

    def __init__(self, in_flight: InFlight) -> None:
        self._in_flight = in_flight
        self._largest = in_flight.max_count
        in_flight.max_count = min(SMALLEST_WINDOW, self._largest)

    def fit(self, messages_per_second: float) -> None:
        """It grows at once and shrinks slowly, so that a pause does not throttle what follows."""
        wanted = max(messages_per_second * WINDOW_SECONDS, self._in_flight.max_count * _WINDOW_DECAY)
        self._in_flight.max_count = min(max(int(wanted), SMALLEST_WINDOW), self._largest)
