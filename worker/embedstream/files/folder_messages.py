"""Builds the message for each file of a folder, and recognizes such messages later by their metadata."""

import hashlib
import os
import unicodedata
from dataclasses import replace
from typing import Any

from embedstream.config.parts import FileSettings
from embedstream.errors import BadMessage, SettingsError
from embedstream.files.folder import Entry
from embedstream.files.left_out import Skip, UnusableFile
from embedstream.files.rows import FieldMapper, Row, fold, list_names
from embedstream.files.text import TextSource
from embedstream.files.titles import title_of
from embedstream.files.whole_file import WHOLE_FILE_MARKUP, read_content
from embedstream.messages.records import MAX_MESSAGE_BYTES

_TEXTS = ("id", "text", "title", "path", "metadata.path", "metadata.title")


def id_prefix(root: str, given: str | None) -> str:
    """Returns what each id starts with: --id-prefix or the folder's name, and then a slash."""
    try:
        name = os.fsencode(os.path.basename(root) if given is None else given).decode()
    except UnicodeError:
        raise SettingsError(
            "The ids would start with a name that is not UTF-8. Give another --id-prefix."
        ) from None
    if not name.strip("/ "):
        raise SettingsError("The ids need a name to start with. Give one, as in --id-prefix docs.")
    return f"{unicodedata.normalize('NFC', name) if given is None else name.removesuffix('/')}/"


def location_hash(root: str) -> str:
    """Tells apart folders that have the same name, without putting their paths in search results."""
    return hashlib.sha256(os.fsencode(root)).hexdigest()[:12]


def is_from_folder(path: str, metadata: Any) -> bool:
    """Returns whether `send FOLDER` made a document. `path` is the document's id without the prefix.

    Another producer's document has other metadata. A document that was sent with a longer prefix, such as
    docs/api, has a shorter path in its metadata.
    """
    is_ours = isinstance(metadata, dict) and metadata.keys() - {"folder"} == {"path", "title"}
    return is_ours and metadata["path"] == path


class FolderMessages:
    def __init__(
        self,
        settings: FileSettings,
        prefix: str,
        location: str | None,
        file_format: str,
        encoding: str | None,
    ) -> None:
        """`location` is the folder's `location_hash`, or None if --id-prefix identifies the folder."""
        if settings.no_header or file_format not in ("auto", *WHOLE_FILE_MARKUP):
            flag = "--no-header" if settings.no_header else f"--format {file_format}"
            raise SettingsError(f"Each file of a folder is one document, so {flag} does not apply.")
        if fold(settings.id_field) != "id":
            raise SettingsError(
                "A folder's documents are named by their paths. Give --id-prefix, not --id-field."
            )
        # The chunk prefix is the one field that a message carries under its own name. So by default we name
        # the title as that field, and a worker with --chunk-prefix-field title finds it.
        settings = replace(settings, chunk_prefix_field=settings.chunk_prefix_field or "title")
        unknown = [
            name for name in (*settings.text_field, settings.chunk_prefix_field) if fold(name) not in _TEXTS
        ]
        unknown += [name for name in settings.metadata_field if fold(name) not in (*_TEXTS, "metadata")]
        if unknown:
            raise SettingsError(
                f"A folder's documents have no field {list_names(unknown)}. Choose from text, title and path."
            )
        self._mappers = {name: FieldMapper(settings, markup) for name, markup in WHOLE_FILE_MARKUP.items()}
        self._prefix, self._format, self._encoding = prefix, file_format, encoding
        self._origin = {"folder": location} if location else {}

    def read(self, entry: Entry) -> Row:
        """Raises UnusableFile if the file cannot be a document."""
        source = TextSource(entry.location, self._encoding)
        with source.file:
            text = read_content(source)
        about = {"path": entry.path, "title": title_of(text, entry.format, entry.path)}
        fields = {"id": self._prefix + entry.path, "text": text, **about, "metadata": about | self._origin}
        try:
            return self._mappers[entry.format if self._format == "auto" else self._format].row(1, fields)
        except BadMessage as error:  # The content has been checked, so only the message's size can be wrong.
            raise UnusableFile(Skip.TOO_LARGE, error.detail, f"over {MAX_MESSAGE_BYTES >> 20} MiB") from None
