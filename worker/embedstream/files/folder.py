"""Walks a folder, and decides from names and file types alone which files are documents.

The walk never follows a link to a folder, so it visits each folder once. It holds one folder's names at a
time, and the paths of the subfolders that it has yet to visit.
"""

import errno
import os
import stat
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from embedstream.files.left_out import Skip
from embedstream.files.reader import FORMAT_BY_SUFFIX, suffix_of
from embedstream.files.whole_file import WHOLE_FILE_MARKUP
from embedstream.messages.surrogates import SURROGATE

_FORMATS = {suffix: name for suffix, name in FORMAT_BY_SUFFIX.items() if name in WHOLE_FILE_MARKUP}
_FORMATS |= dict.fromkeys((".txt", ".text", ".rst", ".adoc"), "document")
_INSTALLED = ("node_modules", "bower_components", "site-packages", "dist-packages", "__pycache__", "__MACOSX")
_VIRTUAL_ENVIRONMENT_MARKER = "pyvenv.cfg"


class Entry(NamedTuple):
    """A document's file, or a file or folder that is left out."""

    path: str  # within the folder, as it appears in ids
    location: str  # the path to open
    skip: Skip | None = None
    detail: str = ""

    @property
    def format(self) -> str:
        return _FORMATS[suffix_of(self.path)]


def walk(root: str) -> Iterator[Entry]:
    """Yields the entries in a fixed order. `root` must be absolute, and must have no links in it."""
    folders = [("", root)]
    while folders:
        parent, location = folders.pop()
        try:
            names = dict.fromkeys(sorted(os.listdir(location)))
        except OSError as error:
            yield Entry(parent.removesuffix("/"), location, Skip.UNREADABLE, error.strerror or "")
            continue
        subfolders = []
        for name, id_name in _id_names(names):
            entry = Entry(parent + id_name, os.path.join(location, name))
            try:
                skip, is_folder = _classify(root, entry.location, name, names)
            except OSError as error:
                yield entry._replace(skip=Skip.UNREADABLE, detail=error.strerror or "")
                continue
            if is_folder and not skip:
                subfolders.append((f"{entry.path}/", entry.location))
            else:
                yield entry._replace(skip=skip)
        folders += reversed(subfolders)


def _id_names(names: dict[str, None]) -> Iterator[tuple[str, str]]:
    """Pairs each name with its spelling in ids.

    macOS may store "é" as two code points where Linux stores one. Ids use the composed form (NFC), so that
    both copies of a folder give the same ids. If another file has that form, the name stays as it is.
    """
    taken = set()
    for name in names:
        spelling = name if name.isascii() else _as_utf8(name)
        if SURROGATE.search(spelling):
            spelling = os.fsencode(name).decode(errors="backslashreplace")
        elif (
            (composed := unicodedata.normalize("NFC", spelling)) != spelling
            and composed not in taken
            and os.fsdecode(composed.encode()) not in names
        ):
            taken.add(spelling := composed)
        yield name, spelling


def _as_utf8(name: str) -> str:
    """Reads a name's bytes as UTF-8, whatever the locale. Each invalid byte becomes a lone surrogate."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _classify(root: str, location: str, name: str, siblings: dict[str, None]) -> tuple[Skip | None, bool]:
    """Returns why the entry is left out, or None, and whether the entry is a folder."""
    if skip := _skip_by_name(name):
        return skip, False
    if stat.S_ISLNK(mode := os.lstat(location).st_mode):
        if skip := _skip_link(root, location):
            return skip, False
        mode = os.stat(location).st_mode
    if stat.S_ISDIR(mode):
        if os.path.lexists(os.path.join(location, _VIRTUAL_ENVIRONMENT_MARKER)):
            return Skip.INSTALLED, True
    elif not stat.S_ISREG(mode):
        return Skip.SPECIAL, False
    elif suffix_of(name) not in _FORMATS:
        return Skip.OTHER_TYPE, False
    elif name.endswith(".gz") and name.removesuffix(".gz") in siblings:
        return Skip.DUPLICATE, False
    return Skip.NAME if SURROGATE.search(_as_utf8(name)) else None, stat.S_ISDIR(mode)


def _skip_by_name(name: str) -> Skip | None:
    if name.startswith("."):
        return Skip.HIDDEN
    return Skip.INSTALLED if name in _INSTALLED or name.endswith(".egg-info") else None


def _skip_link(root: str, location: str) -> Skip | None:
    """A link is read only if it leads to a file in a part of the folder that the walk visits too."""
    parts = os.path.relpath(os.path.realpath(location), root).split(os.sep)
    if parts[0] == os.pardir:
        return Skip.OUTSIDE
    try:
        if stat.S_ISDIR(os.stat(location).st_mode):
            return Skip.DUPLICATE
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return Skip.BROKEN_LINK
        raise
    return next(filter(None, map(_skip_by_name, parts)), None)
