"""Keeps the model, the prompt for queries and /readyz up to date with one collection."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from embedstream.backends import load_engine
from embedstream.config.parts import ReaderSettings
from embedstream.errors import SettingsError, StoreError
from embedstream.messages.manifest import NO_QUERY_PROMPT
from embedstream.server.queries import Queries
from embedstream.server.searches import Searches
from embedstream.stores.base import StoreUnavailable
from embedstream.stores.search import CollectionNotCreated, QueryPrompt
from embedstream.telemetry import metrics
from embedstream.waiting import in_thread

log = logging.getLogger(__name__)

CHECK_SECONDS = 1
_LOADING, _WAITING = "loading the model", "waiting for the store"


@dataclass
class Pair:
    """A model and the collection that holds its vectors. A request uses one pair from start to end."""

    queries: Queries
    searches: Searches | None
    query_prompt: QueryPrompt
    metadata_fields: tuple[str, ...]


class Follower:
    def __init__(self, settings: ReaderSettings, on_readiness: Callable[[], None]) -> None:
        self.name, self.has_store = settings.store.collection, bool(settings.store.store)
        self.pair: Pair | None = None  # None until the model has loaded and warmed up
        self.not_ready: str | None = _LOADING
        self._settings, self._on_readiness = settings, on_readiness
        self._searches = Searches(settings.store) if self.has_store else None
        self._prompt_was_missing = False

    async def start(self, queries: Queries | None) -> None:
        model = self._settings.model
        if queries is None:
            queries = Queries(await in_thread(lambda: load_engine(model)))
            info = queries.info
            metrics.MODEL.labels(info.model, info.fingerprint, info.backend, info.device, info.dtype).set(1)
        pair = Pair(queries, self._searches, QueryPrompt(model, queries.info), self._settings.metadata_field)
        await self._check(pair, tolerated=(StoreUnavailable, CollectionNotCreated))
        self.pair = pair

    async def run(self) -> None:
        assert self.pair
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self._check(self.pair, tolerated=(StoreError, SettingsError))

    async def _check(self, pair: Pair, *, tolerated: tuple[type[Exception], ...]) -> None:
        """Checks that the store can be searched, and updates /readyz.

        If the check raises one of the `tolerated` errors, /readyz fails. Other errors are raised to the
        caller.

        Anyone can read /readyz without the API key, so the error's details go only to the log.
        """
        if pair.searches:
            try:
                await pair.searches.check(pair.queries.info)
            except tolerated as error:
                if self.not_ready != _WAITING:
                    log.warning("%s Until this changes, /search fails and /readyz answers 503.", error)
                self._set_ready(_WAITING)
                return
            pair.query_prompt.follow(pair.searches.manifest)
        if pair.query_prompt.is_missing and not self._prompt_was_missing:
            log.warning(NO_QUERY_PROMPT)
        self._prompt_was_missing = pair.query_prompt.is_missing
        if self.not_ready == _WAITING:
            log.info("The store can be searched now.")
        self._set_ready(None)

    def _set_ready(self, not_ready: str | None) -> None:
        self.not_ready = not_ready
        self._on_readiness()
