"""Keeps a pair of model and collection ready for one --collection, which may be an alias.

Two loops run once a second. One checks that the current pair can be searched, and updates /readyz. The other
finds out which collection and model --collection stands for. If those have changed, it switches:

1. It loads the new model, and checks the model against the new collection. Meanwhile requests go on using the
   current pair, which reads its collection by that collection's own name.
2. It replaces the pair in one assignment.
3. It waits for the requests that still use the old pair, and then closes what the new pair does not share.

The next switch starts only after step 3, so at most two models are in memory. If step 1 fails, the current
pair stays, and we try again after a growing delay.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from embedstream.backends import load_engine
from embedstream.config.parts import ReaderSettings
from embedstream.config.settings import ModelSettings
from embedstream.engine.jobs import EngineInfo
from embedstream.errors import EmbedstreamError, SettingsError, StoreError, first_line
from embedstream.messages.manifest import NO_QUERY_PROMPT
from embedstream.retry import ExponentialBackoff
from embedstream.server.pair import Pair, free_memory
from embedstream.server.queries import Queries
from embedstream.server.searches import Searches
from embedstream.stores.base import StoreUnavailable
from embedstream.stores.search import CollectionNotCreated, check_checkpoint
from embedstream.stores.target import Target, model_is_given
from embedstream.telemetry import metrics
from embedstream.waiting import all_of, in_thread

log = logging.getLogger(__name__)

CHECK_SECONDS = 1
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 2, 60
# A sink copies the manifest into a new collection a moment after it has created the collection. We wait this
# long for the manifest, before we conclude that the collection has none and load the default model.
MANIFEST_SECONDS = 3
_LOADING, _WAITING = "loading the model", "waiting for the store"
_NOT_YET = (StoreUnavailable, CollectionNotCreated)


class ModelFollower:
    def __init__(
        self,
        settings: ReaderSettings,
        on_readiness: Callable[[], None],
        on_first_model: Callable[[EngineInfo], None],
    ) -> None:
        self.name, self.has_store = settings.store.collection, bool(settings.store.store)
        self.pair: Pair | None = None  # None until a model has loaded and warmed up
        self.previous: Pair | None = None  # the pair that was replaced, while requests still use it
        self.not_ready: str | None = _LOADING
        self._settings, self._on_readiness, self._on_first_model = settings, on_readiness, on_first_model
        self._by_name = Searches(settings.store) if self.has_store else None  # uses the name as it was given
        self._by_target = self._by_name  # uses the collection that the name stood for when we last looked
        self._owns_model = True
        self._prompt_was_missing = False

    async def start(self, shared: Queries | None) -> None:
        """Tries once to set up a pair. Raises any error that waiting for the store would not cure.

        If `shared` is given, we use that model for good.
        """
        settings, self._owns_model = self._settings, shared is None
        if self._by_name and not shared:
            try:
                if self._awaits_manifest(target := await self._find()):
                    await asyncio.sleep(MANIFEST_SECONDS)
                    target = await self._find()
                await self._switch(target)
                return
            except _NOT_YET as error:
                # Without --model, only the collection can tell us the model. The default model's vectors
                # might not be comparable with the collection's, so even /embed has to wait.
                if not model_is_given(settings.model):
                    self._wait_for_store(error)
                    return
        queries = shared or Queries(await in_thread(lambda: load_engine(settings.model)))
        pair = Pair(settings.model, queries, self._by_name, settings.metadata_field)
        await self._check(pair, tolerated=_NOT_YET)
        self._use(pair)

    async def run(self) -> None:
        await all_of([self._watch(), *([self._follow()] if self._by_name and self._owns_model else [])])

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self._check_current()

    async def _check_current(self) -> None:
        if self.pair:
            with self.pair.in_use() as pair:
                await self._check(pair, tolerated=(StoreError, SettingsError))

    async def _check(self, pair: Pair, *, tolerated: tuple[type[Exception], ...]) -> None:
        """Checks that the store can be searched, and updates /readyz.

        If the check raises one of the `tolerated` errors, /readyz fails. Other errors are raised to the
        caller.
        """
        if pair.searches:
            try:
                await pair.searches.check(pair.queries.info)
            except tolerated as error:
                if self.pair in (None, pair):
                    self._wait_for_store(error)
                return
            pair.query_prompt.follow(pair.searches.manifest)
        self._report_ready(pair)

    async def _follow(self) -> None:
        backoff = ExponentialBackoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
        last_seen, next_attempt = None, 0.0
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                target = await self._find()
            except (StoreError, SettingsError) as error:
                if not self.pair:
                    self._wait_for_store(error)
                elif self._by_target is not self.pair.searches and time.monotonic() >= next_attempt:
                    last_seen, next_attempt = None, time.monotonic() + backoff.next_delay()
                    self._report_failure(error)
                continue
            if (seen := _identity(target)) != last_seen:
                backoff.reset()
                delay = MANIFEST_SECONDS if self._awaits_manifest(target) else 0
                last_seen, next_attempt = seen, time.monotonic() + delay
            if time.monotonic() >= next_attempt and not await self._try_to_switch(target):
                next_attempt = time.monotonic() + backoff.next_delay()
                await free_memory(includes_frozen=False)

    def _awaits_manifest(self, target: Target) -> bool:
        return not (target.checkpoint.manifest or model_is_given(self._settings.model))

    async def _try_to_switch(self, target: Target) -> bool:
        try:
            await self._switch(target)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # A panic in a tokenizer's Rust code is not an Exception.
            self._report_failure(error)
            return False
        metrics.SWITCH_FAILING.set(0)
        return True

    async def _find(self) -> Target:
        assert self._by_name
        assert self._by_target
        collection = await self._by_name.alias_target() or self.name
        if collection != self._by_target.collection:
            unused, in_use = self._by_target, self.pair and self.pair.searches
            known = (each for each in (self._by_name, in_use) if each and each.collection == collection)
            self._by_target = next(known, None) or Searches(
                replace(self._settings.store, collection=collection)
            )
            if unused not in (self._by_name, in_use):
                await unused.close()
        return Target(
            self._settings, collection, self._by_target.store_name, await self._by_target.checkpoint()
        )

    async def _switch(self, target: Target) -> None:
        """Makes the current pair the right one for `target`, unless it is that already."""
        current, model = self.pair, target.model()
        if current and _can_keep_model(current, target, model):
            queries = current.queries
            wanted = (self._by_target, target.metadata_fields, model.query_prompt)
            if (current.searches, current.metadata_fields, current.model.query_prompt) == wanted:
                return
            check_checkpoint(target.checkpoint, target.store_name, queries.info)
        else:
            if not current:
                self._set_ready(_LOADING)
            elif target.is_alias or target.uses_record:
                log.info("Loading the model %s, for %s.", model.model, target.store_name)
            queries = await self._load(target, model)
        self._use(self._pair_for(target, model, queries))
        del current, queries
        await self._retire_previous()

    async def _load(self, target: Target, model: ModelSettings) -> Queries:
        engine = await in_thread(lambda: target.load(model, load_engine))
        check_checkpoint(target.checkpoint, target.store_name, engine.info)
        # Loading can take minutes. If the alias has moved away from `target` meanwhile, its collection might
        # no longer get updates, so we must not switch to it.
        if self.pair and _identity(await self._find())[:2] != _identity(target)[:2]:
            raise StoreUnavailable(f"{self.name} changed again while the model was loading.")
        return Queries(engine)

    def _pair_for(self, target: Target, model: ModelSettings, queries: Queries) -> Pair:
        lacks_prompt = target.lacks_prompt(queries.info)
        pair = Pair(model, queries, self._by_target, target.metadata_fields, target.is_alias, lacks_prompt)
        pair.query_prompt.follow(target.manifest)
        self._report_ready(pair)
        return pair

    def _use(self, pair: Pair) -> None:
        self.previous, self.pair = self.pair, pair
        info = pair.queries.info
        if self._owns_model:
            if self.previous:
                metrics.MODEL.remove(*_labels(self.previous.queries.info))
            metrics.MODEL.labels(*_labels(info)).set(1)
        if not self.previous:
            self._on_first_model(info)
        if pair.searches and (self.previous or pair.is_alias):
            fields = {"collection": pair.searches.collection, **vars(info)}
            line = "Searching %(collection)s with the model %(model)s, fingerprint %(fingerprint)s."
            log.info(line, fields, extra={"fields": {"event": "switched", **fields}})

    async def _retire_previous(self) -> None:
        if not (self.previous and self.pair):
            return
        await self.previous.until_unused()
        searches, has_own_model = self.previous.searches, self.previous.queries is not self.pair.queries
        if has_own_model:
            await in_thread(self.previous.queries.close)
        self.previous = None
        if has_own_model:
            await free_memory(includes_frozen=True)
        if searches and searches not in (self._by_name, self.pair.searches):
            await searches.close()

    def _report_failure(self, error: BaseException) -> None:
        metrics.SWITCH_FAILING.set(1)
        cause = str(error) if isinstance(error, EmbedstreamError) else f"{first_line(error)}."
        searches = self.pair and self.pair.searches
        outcome = f"keeps its model and {searches.collection}" if searches else "has no model"
        log.error(
            "Cannot follow %s, so the server %s, and will try again. %s",
            *(self.name, outcome, cause),
            exc_info=not isinstance(error, EmbedstreamError),
            extra={"fields": {"event": "switch_failed"}},
        )

    def _wait_for_store(self, error: Exception) -> None:
        """Anyone can read /readyz without the API key, so the error's details go only to the log."""
        if self.not_ready != _WAITING:
            log.warning("%s Until this changes, /search fails and /readyz answers 503.", error)
        self._set_ready(_WAITING)

    def _report_ready(self, pair: Pair) -> None:
        if pair.query_prompt.is_missing and not self._prompt_was_missing:
            log.warning(NO_QUERY_PROMPT)
        self._prompt_was_missing = pair.query_prompt.is_missing
        if self.not_ready == _WAITING:
            log.info("The store can be searched now.")
        self._set_ready(None)

    def _set_ready(self, not_ready: str | None) -> None:
        self.not_ready = not_ready
        self._on_readiness()


def _can_keep_model(pair: Pair, target: Target, model: ModelSettings) -> bool:
    """Whether the pair's model gives the same vectors as `model` would, so that we need not load `model`."""
    if not target.uses_record:
        return pair.model == model
    info = pair.queries.info
    try:
        check_checkpoint(target.checkpoint, target.store_name, info)
    except SettingsError:
        return False
    has_prompt = pair.model.prompt_name == model.prompt_name and pair.model.prompt is None
    return info.max_tokens == model.max_tokens and (
        has_prompt if model.prompt is None else info.prompt == model.prompt
    )


def _identity(target: Target) -> tuple[str, str, str]:
    return target.collection, target.checkpoint.fingerprint, target.checkpoint.manifest


def _labels(info: EngineInfo) -> tuple[str, ...]:
    return info.model, info.fingerprint, info.backend, info.device, info.dtype
