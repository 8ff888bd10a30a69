"""Finds the documents that `send FOLDER --prune` may delete.

The candidates are the documents under the folder's prefix that are in the store, or are on their way to it. A
document moves from the input to the output and then to the store. We look in that order, so a document cannot
pass us unseen. All this happens before the folder is walked, so a file that another `send` adds meanwhile is
never taken for a deleted one.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson

from embedstream.brokers.session import AdminSession
from embedstream.config.parts import ConnectionSettings, InputSettings, broker_parts
from embedstream.config.settings import Settings, StoreSettings
from embedstream.errors import BadMessage, EmbedstreamError, SettingsError
from embedstream.files.folder import Entry
from embedstream.files.folder_messages import is_from_folder
from embedstream.files.left_out import FAILURES, Skip
from embedstream.messages.manifest import Manifest
from embedstream.messages.records import chunk_id
from embedstream.sink.service import consumer_group_of
from embedstream.stores import make_store
from embedstream.stores.base import Checkpoint, Store
from embedstream.stores.rows import read_row
from embedstream.stores.search import require_checkpoint
from embedstream.verify.clients import LogReader

# We cannot see what is at or below these entries, so we must not conclude that their files have gone.
_OPAQUE = (Skip.UNREADABLE, Skip.OUTSIDE)
# _ELSEWHERE marks a document that was sent from a folder with the same name at another location.
_OURS, _ELSEWHERE, _OTHER, _DELETED = range(4)
_STORE, _OUTPUT, _INPUT = range(3)  # A stage with a higher number holds newer versions.
_ADD = """
INSERT INTO documents VALUES (?, ?, ?) ON CONFLICT (path) DO UPDATE
SET state = excluded.state, stage = excluded.stage WHERE excluded.stage >= stage
"""


class Candidates:
    """The documents under a prefix, by path. A temporary database holds them, so that memory stays flat."""

    def __init__(self, prefix: str, location: str | None) -> None:
        self.prefix, self._location = prefix, location
        self._database = sqlite3.connect("")
        self._run(
            "CREATE TABLE documents (path TEXT PRIMARY KEY, state INTEGER, stage INTEGER) WITHOUT ROWID"
        )

    def add(self, stage: int, document_id: Any, metadata: Any, *, deleted: bool = False) -> None:
        if isinstance(document_id, str) and document_id.startswith(self.prefix):
            path = document_id.removeprefix(self.prefix)
            state = _DELETED if deleted else _OURS if is_from_folder(path, metadata) else _OTHER
            if state == _OURS and self._location and metadata.get("folder", self._location) != self._location:
                state = _ELSEWHERE
            self._run(_ADD, path, state, stage)

    def count(self, covered_by: Entry | None = None) -> tuple[int, int]:
        """Counts the documents that came from a folder, and those of them that came from another location.

        With `covered_by`, it counts only the documents that `keep` would keep for that entry.
        """
        condition, *values = _coverage(covered_by) if covered_by else ("1",)
        query = f"SELECT count(*), total(state = ?) FROM documents WHERE state <= ? AND ({condition})"
        count, elsewhere = self._run(query, _ELSEWHERE, _ELSEWHERE, *values).fetchone()
        return count, int(elsewhere)

    def count_others(self) -> int:
        return int(self._run("SELECT count(*) FROM documents WHERE state = ?", _OTHER).fetchone()[0])

    def keep(self, entry: Entry) -> None:
        condition, *values = _coverage(entry)
        self._run(f"DELETE FROM documents WHERE {condition}", *values)

    def gone(self) -> Iterator[str]:
        for (path,) in self._run("SELECT path FROM documents WHERE state <= ? ORDER BY path", _ELSEWHERE):
            yield self.prefix + path

    def close(self) -> None:
        self._database.close()

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise EmbedstreamError(
                f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room."
            ) from None


def _coverage(entry: Entry) -> tuple[str, ...]:
    """Returns an SQL condition, and its values, for the documents that must stay because of this entry."""
    if entry.skip in _OPAQUE:
        if not entry.path:
            return ("1",)
        # "0" is the character after "/", so the range holds exactly the paths below the entry.
        return "path = ? OR (path >= ? AND path < ?)", entry.path, f"{entry.path}/", f"{entry.path}0"
    return ("path = ?", entry.path) if entry.skip in (None, *FAILURES) else ("0",)


def find_candidates(settings: Settings, session: AdminSession, candidates: Candidates) -> None:
    """Checks that the input fills the store, and then fills `candidates`."""
    with contextlib.closing(make_store(settings.part(StoreSettings))) as store:
        settings = replace(settings, collection=store.alias_target() or settings.collection)
    with contextlib.closing(make_store(settings.part(StoreSettings))) as store:
        # A sink creates its collection with the first result, so until then the collection may be absent.
        if not store.checkpoint() and not any(session.read(settings.output, last=1)):
            _add_input_backlog(settings, candidates)
            return
        checkpoint = require_checkpoint(store)
        settings = _settings_of_worker(settings, store, checkpoint)
        _add_input_backlog(settings, candidates)
        session.run(_add_output_backlog(settings, checkpoint, candidates))
        for page in store.document_ids(candidates.prefix):
            # A document is stored either whole or as chunks, and each chunk has the document's metadata.
            for document_id, metadata in store.metadata([*page, *(chunk_id(each, 0) for each in page)]):
                candidates.add(_STORE, document_id, metadata)


def _settings_of_worker(settings: Settings, store: Store, checkpoint: Checkpoint) -> Settings:
    """Returns the settings with the output and group that fill the store, which may be new after a switch."""
    manifest = Manifest.decode(checkpoint.manifest) if checkpoint.manifest else None
    if manifest and manifest.input:
        kind, theirs, ours = "input", manifest.input, settings.input
    else:  # Earlier releases did not record the input.
        kind, theirs, ours = "output", checkpoint.output, settings.output
    if theirs != ours:
        raise SettingsError(
            f"The rows of {store.name} come from the {kind} {theirs}, not from {ours}, so deletes would not "
            f"reach that store. Nothing was sent.\nGive --{kind} {theirs}, or another --collection."
        )
    return replace(settings, output=checkpoint.output, group=(manifest and manifest.group) or settings.group)


def _add_input_backlog(settings: Settings, candidates: Candidates) -> None:
    """Adds the messages that no worker has finished. They are newer than what the output and store hold."""
    with AdminSession(*broker_parts(settings)) as session:
        for records in session.read(settings.input, after=session.run(session.admin.backlog_start())):
            for record in records:
                with contextlib.suppress(BadMessage, orjson.JSONDecodeError):
                    if isinstance(message := orjson.loads(record.payload(InputSettings())[1] or b""), dict):
                        deleted = message.get("deleted") is True
                        candidates.add(_INPUT, message.get("id"), message.get("metadata"), deleted=deleted)


async def _add_output_backlog(settings: Settings, checkpoint: Checkpoint, candidates: Candidates) -> None:
    """Adds the results that the sink has not stored."""
    groups = consumer_group_of(settings.part(StoreSettings)), settings.group
    async with LogReader(settings.part(ConnectionSettings), settings.output, *groups) as reader:
        reader.seek(checkpoint.position)
        async for page in reader.pages(await reader.end(), checkpoint.position):
            for record in page.records:
                row = None
                with contextlib.suppress(EmbedstreamError, UnicodeDecodeError, RecursionError):
                    _, row, _ = read_row(record)
                if row:
                    candidates.add(_OUTPUT, row.document_id, row.metadata)
