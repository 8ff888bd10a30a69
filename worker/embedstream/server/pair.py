"""A model together with the collection that holds its vectors."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from embedstream.config.settings import ModelSettings
from embedstream.server.queries import Queries
from embedstream.server.searches import Searches
from embedstream.stores.search import QueryPrompt
from embedstream.waiting import Signal


@dataclass(eq=False)
class Pair:
    """A request uses one pair from start to end, so it never searches with another model's vector."""

    model: ModelSettings
    queries: Queries
    searches: Searches | None
    metadata_fields: tuple[str, ...]
    is_alias: bool = False
    lacks_prompt: bool = False  # The documents' prompt is unknown (see `Target.lacks_prompt`).
    _requests: int = 0
    _request_ended: Signal = field(default_factory=Signal)

    def __post_init__(self) -> None:
        self.query_prompt = QueryPrompt(self.model, self.queries.info)

    @contextmanager
    def in_use(self) -> Iterator["Pair"]:
        self._requests += 1
        try:
            yield self
        finally:
            self._requests -= 1
            self._request_ended.notify()

    async def until_unused(self) -> None:
        await self._request_ended.until(lambda: not self._requests)


async def free_memory(*, includes_frozen: bool) -> None:
    """Returns the memory of discarded models to the system.

    A model that has served requests is frozen (see `gc.freeze`), so an ordinary collection would skip it.
    """
    await asyncio.sleep(0)  # lets the event loop drop its references to the calls that have just ended
    if includes_frozen:
        gc.unfreeze()
    gc.collect()
    if includes_frozen:
        gc.freeze()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    # glibc keeps freed memory for the thread that allocated it, and each model is loaded by a new thread.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
