"""Finds the documents that would be lost, or would be outdated, if readers moved to another collection.

We compare documents and not rows, because two models split a text into different chunks. For the same reason
we cannot compare contents. But a pipeline that has caught up holds the newest version of every document,
unless that version became a dead letter or was lost from the input. So we compare which documents exist, and
then read the dead letters. session.py checks for lost input.

Both collections may change all the time, and neither is ever exactly as recent as the other. A document that
only one scan found is therefore just a suspect, which we confirm in four steps:

1. We wait for the present collection to catch up, and note the suspect's version there.
2. We wait for the new collection to catch up. It now has every change that the present collection had at
   step 1. We look at the suspect in the new collection.
3. We wait for the present collection again. It now has every change that the new collection had at step 2.
4. If the suspect still has the version from step 1, no message changed the document in between, so the
   difference is real. If the version has changed, a recent message is on its way to both collections.
"""

import json
from collections.abc import Callable
from enum import StrEnum

from embedstream.switch.pipeline import DocumentState, Pipeline
from embedstream.verify.dead_letters import Failure, key_of
from embedstream.waiting import all_of


class Finding(StrEnum):
    """What is wrong with a document in the new collection."""

    MISSING = "missing"
    DEAD_LETTER = "dead_letter"  # The document's newest version failed under the new model only.
    NOT_DELETED = "not_deleted"


class Comparison:
    """After `run`, the table `findings` in the new pipeline's spill lists the documents."""

    def __init__(self, present: Pipeline, new: Pipeline, show_progress: Callable[[str], None]) -> None:
        self._present, self._new, self._spill = present, new, new.spill
        self._show_progress = show_progress
        self.present_is_behind = False
        # `version` is the document's version in the present collection when we last looked.
        self._spill.run(
            "CREATE TABLE findings (key TEXT PRIMARY KEY, finding TEXT, version TEXT) WITHOUT ROWID"
        )

    async def run(self, *, new_is_behind: bool) -> str | None:
        """Returns why the new collection is behind, if it fell behind during the comparison."""
        self._show_progress("listing documents")
        await all_of([self._present.list_documents(), self._new.list_documents()])
        self._add_suspects(self._present, self._new, Finding.MISSING)
        self._add_suspects(self._new, self._present, Finding.NOT_DELETED)
        self._show_progress("comparing documents")
        await self._look_at_present()
        behind = None if new_is_behind else await self._new.why_still_behind()
        await self._look_at_new()
        if not (new_is_behind or behind):
            behind = await self._confirm_suspects()
        self._show_progress("reading dead letters")
        await self._excuse_withdrawals()
        await self._add_dead_letters()
        return behind

    def _add_suspects(self, holder: Pipeline, other: Pipeline, finding: Finding) -> None:
        for page in holder.spill.pages("documents", "NULL"):
            ids = {key for key, _ in page}
            ids -= {key for key, _ in other.spill.get("documents", "NULL", [*ids])}
            self._spill.put("findings", [(key, finding, None) for key in ids])

    async def _confirm_suspects(self) -> str | None:
        if self._spill.count("findings") and await self._wait_for_present():
            await self._look_at_present()
            if behind := await self._new.why_still_behind():
                return behind
            await self._look_at_new()
            if self._spill.count("findings") and await self._wait_for_present():
                await self._look_at_present(drop_changed=True)
        if self.present_is_behind:
            # The present collection has yet to apply the newest deletes, so we trust the new collection's.
            await self._drop(
                self._new, lambda finding, state, _: finding == Finding.MISSING and state.is_deleted
            )
        return None

    async def _wait_for_present(self) -> bool:
        self.present_is_behind = self.present_is_behind or bool(await self._present.why_still_behind())
        return not self.present_is_behind

    async def _look_at_present(self, *, drop_changed: bool = False) -> None:
        def is_harmless(finding: str, state: DocumentState, version: str) -> bool:
            if drop_changed and state.version != version:
                return True
            # The new collection may have documents that the present one never had, but none that it deleted.
            return state.is_deleted if finding == Finding.MISSING else not state.is_deleted

        await self._drop(self._present, is_harmless)

    async def _look_at_new(self) -> None:
        await self._drop(
            self._new,
            lambda finding, state, _: state.is_stored if finding == Finding.MISSING else state.is_deleted,
        )

    async def _drop(self, pipeline: Pipeline, is_harmless: Callable[[str, DocumentState, str], bool]) -> None:
        """Looks up every suspect in one collection, and drops the suspects that turn out to be harmless."""
        for page in self._spill.pages("findings", "finding, version"):
            states = await pipeline.states([key for key, *_ in page])
            if pipeline is self._present:
                self._spill.put("findings", [(key, finding, states[key].version) for key, finding, _ in page])
            harmless = [key for key, finding, version in page if is_harmless(finding, states[key], version)]
            self._spill.remove("findings", harmless)

    async def _excuse_withdrawals(self) -> None:
        """Drops the documents that the present collection deleted only because its model failed on them."""
        present, where = self._present, f"finding = '{Finding.NOT_DELETED}'"
        if not self._spill.count("findings", where):
            return
        await present.read_dead_letters()
        await present.drop_resolved_dead_letters()
        for page in self._spill.pages("findings", "NULL", where):
            failed = _first_sources(present, [key_of(key) for key, _ in page])
            self._spill.remove("findings", [key for key, _ in page if key_of(key) in failed])

    async def _add_dead_letters(self) -> None:
        """Adds the present collection's documents that have an unresolved dead letter under the new model."""
        present, new, spill = self._present, self._new, self._spill
        await new.read_dead_letters()
        for page in spill.pages("dead_letters", "NULL"):
            spill.remove("dead_letters", [key for key, _ in page if self._present_id(key) is None])
        if not spill.count("dead_letters"):
            return
        # If a message has failed in both pipelines, the present collection lacks that version too.
        await self._wait_for_present()
        await present.read_dead_letters()
        for page in spill.pages("dead_letters", "NULL"):
            ours, theirs = (_first_sources(each, [key for key, _ in page]) for each in (new, present))
            spill.remove("dead_letters", [key for key in ours if ours[key] == theirs.get(key)])
        await new.drop_resolved_dead_letters()
        for page in spill.pages("dead_letters", "NULL"):
            spill.put("findings", [(self._present_id(key), Finding.DEAD_LETTER, None) for key, _ in page])

    def _present_id(self, key: str) -> str | None:
        """Finds the present collection's document for a dead letter's key, which may be a shortened id."""
        found = self._present.spill.run("SELECT key FROM documents WHERE key >= ? ORDER BY key LIMIT 1", key)
        return next((each for (each,) in found if key_of(each) == key), None)


def _first_sources(pipeline: Pipeline, keys: list[str]) -> dict[str, str]:
    """Returns, for each key that has a dead letter, the input position of the message that failed."""
    found = pipeline.spill.get("dead_letters", "failure", keys)
    return {key: Failure(*json.loads(text)).first_source for key, text in found}
