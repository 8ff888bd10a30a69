"""Writes rows to the store together with the checkpoint. Every method blocks, so callers use a thread.

Each write is a compare-and-set on the checkpoint's version token, so the store refuses the write if anyone
else has written since we last saw the checkpoint. (Qdrant has no transactions, and stores/qdrant/store.py
explains what it does instead.) The same check makes it safe to read the rows' versions before the write.
"""

import itertools
import logging
import uuid
from dataclasses import replace

from embedstream.brokers.feed import Position
from embedstream.errors import EmbedstreamError, SettingsError
from embedstream.messages.manifest import Manifest
from embedstream.sink.order import Changes, RowChange, resolve
from embedstream.stores.aliases import refuse_alias
from embedstream.stores.base import Checkpoint, Store
from embedstream.stores.rows import Writes

log = logging.getLogger(__name__)


class CheckpointChanged(EmbedstreamError):
    """The store does not match what the sink has read, so the sink must load the checkpoint again."""

    def __init__(self) -> None:
        super().__init__("The store or the output changed while it was being read. Try again.")


def read_checkpoint(store: Store, output: str) -> Checkpoint | None:
    """Returns the saved checkpoint. Raises SettingsError if the collection belongs to another output."""
    saved = store.checkpoint()
    if saved and saved.output != output:
        raise SettingsError(
            f"The output {saved.output} fills {store.name}, but --output is {output}.\n"
            "Give each output its own --collection."
        )
    return saved


def restarted_if_emptied(store: Store, saved: Checkpoint) -> Checkpoint:
    """Returns `saved`, unless someone has deleted all of the collection's rows.

    In that case, returns a copy that starts from the beginning of the output, as for a new collection.
    """
    return replace(saved, position=Position(), filled=False) if saved.filled and store.is_empty() else saved


def versions_from(saved: Checkpoint) -> dict[str, list[int]]:
    """Returns the position before which rows may lack a version, because an earlier release wrote them."""
    position = saved.position
    if position.versions_from is None or not position.positions:
        return {name: at[:2] for name, at in position.positions.items()}
    return position.versions_from


class CheckpointWriter:
    def __init__(self, store: Store, output: str) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.saved: Checkpoint | None = None  # the checkpoint that we last read or wrote
        # The fingerprint and dimensions of the workers' model, if we know them before the first vector.
        self.model: tuple[str, int] | None = None
        self.new_rows = 0  # about how many rows the collection gains from the page that was planned last
        self._store, self._output = store, output
        self._write_numbers = itertools.count()
        self._has_dropped_deletes = False

    def load(self) -> None:
        refuse_alias(self._store)
        # We read the checkpoint twice. The first read raises if another output or another program has filled
        # the collection, so that `prepare` never changes a collection that is not ours.
        read_checkpoint(self._store, self._output)
        self._store.prepare()
        found = read_checkpoint(self._store, self._output)
        saved = found and restarted_if_emptied(self._store, found)
        if saved != found:
            log.warning("Something has emptied %s. It must be filled again from the start.", self._store.name)
        self.saved, self._has_dropped_deletes = saved, False

    def confirm(self) -> None:
        """Raises CheckpointChanged if the store's checkpoint is not the one that we last saw."""
        found = self._store.checkpoint()
        if (found and found.version_token) != (self.saved and self.saved.version_token):
            raise CheckpointChanged

    def plan(self, changes: Changes, position: Position) -> tuple[Writes, list[RowChange]]:
        """Plans one page (a batch of output records). Returns the writes that the caller must pass to `save`,
        and the changes that were skipped because a newer version exists.

        The first vector creates the collection, unless `model` is known. Until the collection exists, `saved`
        stays None, and there is nothing to save.
        """
        before = self.saved
        # We must notice if another sink has changed the checkpoint. `store.write` checks that for us, by
        # comparing version tokens. An ordinary page always leads to a call of `store.write`. A page is
        # ordinary if it advances the position and holds vectors, all from the collection's model. Any other
        # page, such as an empty page, may not lead to that call, so we compare the tokens here.
        is_ordinary = (
            before is not None
            and position.positions != before.position.positions
            and changes.fingerprints.keys() == {(before.fingerprint, before.dimensions)}
        )
        if not is_ordinary:
            self.confirm()
        if before is None and not (changes.fingerprints or self.model):
            # There is no collection, and no vector yet that would give its dimensions.
            self._has_dropped_deletes |= bool(changes.rows)
            return Writes(), []
        before = before or self._create(changes)
        self._refuse_other_fingerprint(before, changes)
        # If the checkpoint is at the start of the output, the write discards all saved versions. So we do not
        # read them in that case.
        stored = self._store.versions(changes.ids) if changes.rows and before.position.positions else {}
        writes, superseded = resolve(changes.rows, stored, is_exhaustive=not versions_from(before))
        self.new_rows = sum(row.id not in stored for row in writes.rows) - len(writes.deletes)
        return writes, superseded

    def save(self, writes: Writes, position: Position, manifest: Manifest | None = None) -> None:
        """Applies the writes and moves the checkpoint. Raises CheckpointChanged if the store refuses."""
        store, before = self._store, self.saved
        assert before
        after = replace(
            before,
            position=replace(position, versions_from=versions_from(before)),
            filled=bool(writes.rows) or not store.is_empty(ignoring=writes.deletes),
        )
        if manifest and manifest.fingerprint == before.fingerprint:
            after = replace(after, manifest=manifest.encode())
        if after != before or writes.rows or writes.deletes:
            self._write(writes, before, after)
        if writes.rows and all(row.refused for row in writes.rows) and store.is_empty():
            # We saved `filled=True`, but the store refused every row and is empty. We must correct the flag,
            # or it would look as if a user had emptied the collection.
            assert self.saved
            corrected = replace(self.saved, filled=False)
            self._write(Writes(), corrected, corrected)
        if (after.position.at_start(), after.manifest) != (before.position.at_start(), before.manifest):
            # PostgreSQL and Qdrant also keep the start position and the manifest in a label on the
            # collection. `prepare` updates that label.
            store.prepare()

    def _write(self, writes: Writes, before: Checkpoint, after: Checkpoint) -> None:
        after = replace(after, version_token=self._new_version_token())
        if not self._store.write(writes, before, after):
            raise CheckpointChanged
        self.saved = after

    def _create(self, changes: Changes) -> Checkpoint:
        model = self.model or next(iter(changes.fingerprints))
        created = Checkpoint(self._output, *model, self._new_version_token())
        self._refuse_other_fingerprint(created, changes)
        refuse_alias(self._store)  # An alias may have taken the name while we waited for the first vector.
        self._store.create(created)
        self.saved = created
        log.info("Set up %s, for %d dimensions.", self._store.name, created.dimensions)
        if self._has_dropped_deletes:
            # We skipped deletes while there was no collection, and must now read them again. The store needs
            # their versions, because an older version of a deleted document may come later in the output.
            raise CheckpointChanged
        return created

    def _refuse_other_fingerprint(self, saved: Checkpoint, changes: Changes) -> None:
        for (fingerprint, dimensions), source in changes.fingerprints.items():
            if (fingerprint, dimensions) != (saved.fingerprint, saved.dimensions):
                raise SettingsError(
                    f"The result at {source} has the fingerprint {fingerprint[:64]} and {dimensions} "
                    f"dimensions, but {self._store.name} has the fingerprint {saved.fingerprint} and "
                    f"{saved.dimensions} dimensions. Their vectors cannot be compared.\n"
                    "Give each model its own --output and --collection."
                )

    def _new_version_token(self) -> str:
        return f"{self.id}.{next(self._write_numbers)}"
