"""Runs one switch: finds the alias's present collection, checks the new collection, and moves the alias."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from embedstream.errors import EmbedstreamError, SettingsError, StoreError, first_line
from embedstream.stores import make_store
from embedstream.stores.aliases import refuse_chain
from embedstream.stores.base import Checkpoint
from embedstream.switch import report
from embedstream.switch.comparison import Comparison
from embedstream.switch.pipeline import Pipeline, Request
from embedstream.verify.clients import StoreClient
from embedstream.verify.spill import open_spill

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    previous: str | None  # the collection that the alias pointed at, or None if there was no alias
    problems: list[str]  # lines that say what the new collection lacks
    switched: bool  # whether the alias now points at the new collection


class Switch:
    def __init__(self, request: Request, show_progress: Callable[[str], None]) -> None:
        self._request, self._alias, self._show_progress = request, request.alias, show_progress
        self._stack = contextlib.AsyncExitStack()

    async def run(self) -> Outcome:
        request, collection = self._request, self._request.store.collection
        async with self._stack:
            client = await self._open(collection)
            await client.call(refuse_chain, client.store)
            new = self._pipeline(collection, client, await client.checkpoint())
            if (previous := await self._read_alias()) == collection:
                return Outcome(previous, [], switched=True)
            try:
                problems = await self._find_problems(previous, new)
            except EmbedstreamError as error:
                # A rollback must be possible even if the broker or the present collection is broken.
                if not request.allow_incomplete:
                    raise
                problems = [f"{new.name} has not been checked: {first_line(error)}."]
            if problems and not request.allow_incomplete:
                return Outcome(previous, problems, switched=False)
            if not await client.call(client.store.point_alias, self._alias, previous):
                raise StoreError(
                    f"Something else has changed the alias {self._alias} while this command ran, so the "
                    f"alias does not point at {new.name}.\nIf you still want that, run the command again."
                )
            return Outcome(previous, problems, switched=True)

    async def _read_alias(self) -> str | None:
        client = await self._open(self._alias)
        try:
            is_filled = bool(await client.call(client.store.checkpoint))
        except SettingsError:  # The name is an alias, or else `point_alias` will refuse the name.
            is_filled = False
        if (target := await client.call(client.store.alias_target)) is None and is_filled:
            raise SettingsError(
                f"{self._alias} is a collection, so it cannot be an alias.\nChoose a new NAME, run "
                f"`embedstream switch NAME --collection {self._alias}`, and give `search` and `serve` "
                "--collection NAME. You can then switch NAME to another collection."
            )
        return target

    async def _find_problems(self, previous: str | None, new: Pipeline) -> list[str]:
        await new.connect(self._stack)
        self._show_progress(f"waiting for {new.name}")
        behind = await new.why_sink_cannot_go_on() or await new.why_still_behind()
        lines = []
        if previous is not None and (present := await self._present(previous)):
            comparison = Comparison(present, new, self._show_progress)
            behind = await comparison.run(new_is_behind=bool(behind)) or behind
            lines = report.lost_input(new) + report.findings(
                present, new, new_is_behind=bool(behind), present_is_behind=comparison.present_is_behind
            )
            if not (behind or lines) and (unindexed := await new.wait_for_index()):
                lines = [unindexed]
        if behind:
            return [behind, *lines]
        if not await new.has_workers():
            log.warning("No worker is running for %s, so it will miss later changes.", new.name)
        if await new.is_sink_stopped():
            log.warning("No sink is running for %s, so it will miss later changes.", new.name)
        unrecorded = await new.wait_for_model_record()
        return [*lines, unrecorded] if unrecorded else lines

    async def _present(self, collection: str) -> Pipeline | None:
        client = await self._open(collection)
        if not await client.call(client.store.checkpoint):
            log.warning("No sink has filled %s, so there is nothing to compare with.", client.name)
            return None
        present = self._pipeline(collection, client, await client.checkpoint())
        await present.connect(self._stack)
        return present

    async def _open(self, collection: str) -> StoreClient:
        store = make_store(replace(self._request.store, collection=collection))
        return await self._stack.enter_async_context(StoreClient(store, None))

    def _pipeline(self, collection: str, client: StoreClient, checkpoint: Checkpoint) -> Pipeline:
        spill = self._stack.enter_context(open_spill())
        return Pipeline(self._request, collection, client, checkpoint, spill)
