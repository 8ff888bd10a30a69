"""The FILE argument of send, embed and demo."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from embedstream.cli.display import counted, note, progress_bar
from embedstream.errors import InputFileError
from embedstream.settings import Settings

if TYPE_CHECKING:
    from embedstream.files.rows import Row


def add_file_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        nargs="?" if optional else None,
        help="Plain lines, JSON Lines, a JSON array, CSV or TSV, gzipped or not; - is standard input",
    )
    parser.add_argument(
        "--format",
        choices=("auto", "lines", "json", "jsonl", "csv", "tsv"),
        default="auto",
        type=str.lower,
        help="The file's format (default: by its suffix, else by its first lines)",
    )
    parser.add_argument(
        "--encoding", metavar="NAME", help="The file's encoding, such as cp1252 (default: UTF-8 or UTF-16)"
    )


class InputFile:
    """Gives the good rows and reports the bad. `while_waiting` is as in `Source`."""

    def __init__(self, settings: Settings, arguments: argparse.Namespace) -> None:
        self.while_waiting: Callable[[], bool] = lambda: False
        self.bad_rows = 0
        self._settings = settings
        self._arguments = arguments
        self._stack = ExitStack()
        self._update: Callable[[int, str], None] = lambda done, words: None
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        from embedstream.files.source import Source

        self._source = Source(self._arguments.file, lambda: self.while_waiting())
        self._stack.callback(self._source.close)
        self.name = self._source.name
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def position(self) -> int:
        return self._source.bytes_read

    def rows(self) -> Iterator["Row"]:
        from embedstream.files.reader import read_rows
        from embedstream.files.rows import BadRow

        file_format = "json" if self._arguments.format == "jsonl" else self._arguments.format
        encoding, empty = self._arguments.encoding, True
        for row in read_rows(
            self._source, self._settings, file_format=file_format, encoding=encoding, note=note
        ):
            empty = False
            if isinstance(row, BadRow):
                self.refuse(row.line, row.cause)
            else:
                yield row
        if empty:
            note(f"{self.name} has no rows.")

    def refuse(self, line: int, cause: str) -> None:
        self.bad_rows += 1
        note(f"{self.name}, line {line}: {cause.removesuffix('.')}.")

    def start_bar(self, label: str) -> None:
        typed = self._arguments.file == "-" and sys.stdin.isatty()
        self._update = self._stack.enter_context(progress_bar(label, self._source.size, wanted=not typed))
        self._started = time.monotonic()

    def show_progress(self, rows: int, position: int) -> None:
        rate = rows / max(time.monotonic() - self._started, 1e-3)
        self._update(position, f"{counted(rows, 'row')}, {rate:,.0f} a second")

    def fail_if_any_were_bad(self) -> None:
        if self.bad_rows:
            raise InputFileError(
                f"Left out {counted(self.bad_rows, 'bad row')} of {self.name}, listed above."
            )
