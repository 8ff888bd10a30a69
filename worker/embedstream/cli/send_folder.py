"""`embedstream send FOLDER`: sends each file as a document, and with --prune deletes those that have gone."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Callable

from embedstream.brokers.session import AdminSession
from embedstream.cli.prune import Candidates, find_candidates
from embedstream.cli.sender import Sender
from embedstream.config.parts import FileSettings
from embedstream.config.settings import Settings
from embedstream.errors import InputFileError, SettingsError
from embedstream.files.folder import Entry, walk
from embedstream.files.folder_messages import FolderMessages, id_prefix, location_hash
from embedstream.files.left_out import LeftOutReport, Skip, UnusableFile
from embedstream.files.rows import Row, fold
from embedstream.messages.encode import pack
from embedstream.terminal import counted, progress_bar, say, say_on_stderr

_LISTED_DELETES = 20


class FolderSend:
    def __init__(self, settings: Settings, arguments: argparse.Namespace) -> None:
        """Checks the flags and the folder, without connecting to anything."""
        self._settings, self._arguments, self._name = settings, arguments, arguments.file
        self._root = os.path.realpath(self._name)
        self._prefix = id_prefix(self._root, arguments.id_prefix)
        self._location = location_hash(self._root) if arguments.id_prefix is None else None
        fields = settings.part(FileSettings)
        self._messages = FolderMessages(
            fields, self._prefix, self._location, arguments.format, arguments.encoding
        )
        self._left_out = LeftOutReport()
        if arguments.prune and not settings.store:
            raise SettingsError("--prune asks the store which documents it holds, so give --store too.")
        if arguments.prune and [*map(fold, fields.metadata_field)] != ["metadata"]:
            raise SettingsError(
                "--prune recognizes a folder's documents by their metadata, so leave --metadata-field out."
            )
        try:
            os.scandir(self._root).close()
        except OSError as error:
            raise InputFileError(f"Cannot read {self._name}: {error.strerror}.") from None

    def run(self, session: AdminSession) -> None:
        with contextlib.closing(Candidates(self._prefix, self._location)) as candidates:
            if self._arguments.prune:
                find_candidates(self._settings, session, candidates)
                self._refuse_another_folder(candidates)
            sent = self._send(session, candidates.keep if self._arguments.prune else id)
            for line in self._left_out.lines():
                say_on_stderr(line)
            if not sent:
                fix = " Nothing was deleted. Is the folder mounted?" if self._arguments.prune else ""
                raise InputFileError(f"{self._name} has no text, Markdown or HTML file to send.{fix}")
            say(f"Sent {counted(sent, 'document')} to {self._settings.input}, with ids under {self._prefix}.")
            if self._arguments.prune:
                self._delete(session, candidates)
        if failures := self._left_out.failures:
            raise InputFileError(f"Could not send {failures:,} of the files or folders, as listed above.")

    def _refuse_another_folder(self, candidates: Candidates) -> None:
        """Raises if the folder looks unlike the one that the known documents came from.

        Two folders can have the same name, so we never delete a document that was sent from another location.
        Two folders can also have the same location, as in containers, so we compare the paths too. We check
        before sending, which would overwrite the other folder's documents.
        """
        known, elsewhere = candidates.count()
        if not (self._location and known):
            return
        kept = new = 0
        for entry in walk(self._root):
            covered, moved = candidates.count(covered_by=entry)
            kept, elsewhere = kept + covered, elsewhere - moved
            new += not (covered or entry.skip)
        gone = known - kept
        # If nothing is new, the user may simply have removed most of a handful of files.
        if elsewhere > 0 or (gone > kept and (new or (kept and gone >= 10))):
            name = shlex.quote(self._prefix[:-1])
            origin = f"and {elsewhere:,} of those came" if elsewhere > 0 else "so those may have come"
            raise SettingsError(
                f"{self._name} lacks {gone:,} of the {counted(known, 'document')} under {self._prefix}, "
                f"{origin} from another folder with the same name. Nothing was sent or deleted.\n"
                f"If this is the right folder, confirm that with --id-prefix {name}. "
                "Otherwise give this folder another --id-prefix."
            )

    def _send(self, session: AdminSession, keep: Callable[[Entry], object]) -> int:
        def on_refused(row: Row, cause: str) -> None:
            self._left_out.add(row.id.removeprefix(self._prefix), Skip.TOO_LARGE, cause)

        with progress_bar("Sending", None) as update:
            sender = Sender(session, on_refused, lambda sent: update(0, counted(sent, "document")))
            try:
                for entry in walk(self._root):
                    try:
                        if not entry.skip:
                            sender.add(self._messages.read(entry))
                    except UnusableFile as error:
                        entry = entry._replace(skip=error.reason, detail=error.detail)
                    if entry.skip:
                        self._left_out.add(entry.path or self._name, entry.skip, entry.detail)
                    keep(entry)
                sender.flush()
            except BaseException:
                if sender.sent:
                    say_on_stderr(f"Stopped after sending {counted(sender.sent, 'document')}.")
                raise
        return sender.sent

    def _delete(self, session: AdminSession, candidates: Candidates) -> None:
        sender = Sender(session, lambda row, cause: say_on_stderr(f"Cannot delete {row.id}: {cause}."), int)
        listed: list[str] = []
        for document_id in candidates.gone():
            sender.add(Row(0, document_id, pack({"id": document_id, "deleted": True}, "json"), deleted=True))
            if len(listed) < _LISTED_DELETES:
                listed.append(f"  {document_id}")
        sender.flush()
        if (more := sender.sent - len(listed)) > 0:
            listed.append(f"  and {more:,} more")
        summary = f"Deleted {counted(sender.sent, 'document')}, for files that have gone or are empty:"
        say(summary if listed else "There was nothing to delete.", *listed)
        if others := candidates.count_others():
            say(
                f"Kept {counted(others, 'document')} under {self._prefix} that did not come from this folder."
            )
