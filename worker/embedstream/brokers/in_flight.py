"""The bound on work that is fetched and not yet committed."""

import asyncio
import contextlib
from collections.abc import Sequence

from embedstream.messages.records import Record


class InFlight:
    """A broker takes what it hands to the pipeline, and releases what it commits or drops."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self.max_count = max_count  # the pipeline moves this with the engine's speed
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
