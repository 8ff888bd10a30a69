"""CSV and TSV rows under a header. A row that is not as wide as the header is never guessed at."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from embedstream.errors import InputFileError
from embedstream.files.fields import Fields, fold, is_json_container, listing
from embedstream.files.headers import Header
from embedstream.files.json_rows import parse
from embedstream.files.rows import BINARY, MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Parsed, RowFault
from embedstream.files.text import Text, is_binary, is_blank

_BAD_QUOTES = 'a quote is not closed, or stands inside a quoted cell. Write each " in a cell as ""'


class Table:
    def __init__(self, text: Text, header: Header, fields: Fields) -> None:
        self._name = text.name
        self._header = header
        self._fields = fields
        self._lines = islice(text.lines(), header.end, None)
        self._again: deque[tuple[int, str]] = deque()  # lines that a broken quote had swallowed
        self._taken: list[tuple[int, str]] = []  # the lines of the row being read
        self._sorted_names = sorted(header.names)
        self._width = max(n for n, name in enumerate(header.names, 1) if name)
        self._usual_width = header.usual_width
        self._columns = self._bind(header.cells)

    def rows(self) -> Iterator[Parsed | BadRow]:
        while first := self._next_line():
            try:
                cells = self._cells(first)
                if is_blank("".join(cells)):
                    continue
                if self._repeats_header(cells):
                    self._columns = self._bind(cells)
                    continue
                yield first[0], self._row(cells)
            except RowFault as fault:
                yield BadRow(first[0], str(fault))

    def _bind(self, cells: list[str]) -> dict[str, int]:
        columns = {}
        for path in self._fields.wanted:
            like = [n for n, cell in enumerate(cells) if fold(cell) == fold(path)]
            matches = [n for n in like if cells[n].strip() == path] or like
            if len(matches) > 1:
                raise InputFileError(f"{self._name} has several columns named {path!r}. Rename all but one.")
            if matches:
                columns[path] = matches[0]
            elif path in self._fields.named or path in self._fields.text:
                raise InputFileError(f"{self._name} has no column {path!r}. It has: {listing(cells)}.")
        return columns

    def _repeats_header(self, cells: list[str]) -> bool:
        """As where files were joined. A lone word may be a text, so one column must be spelt the same."""
        if self._width == 1:
            return cells == self._header.cells
        return fold(cells[0]) in self._sorted_names and sorted(map(fold, cells)) == self._sorted_names

    def _next_line(self) -> tuple[int, str] | None:
        return self._again.popleft() if self._again else next(self._lines, None)

    def _cells(self, first: tuple[int, str]) -> list[str]:
        line, delimiter = first[1], self._header.delimiter
        if len(line) > MAX_ROW_CHARACTERS:
            raise RowFault(TOO_LONG)
        if len(self._header.cells) == 1 and not line.startswith('"'):
            return [line]
        self._taken = [first]
        reader = csv.reader(
            self._feed(), delimiter=delimiter, skipinitialspace=self._header.spaced, strict=True
        )
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        if cells is not None and not self._swallowed_rows():
            return cells
        self._again.extendleft(reversed(self._taken[1:]))
        if delimiter == "\t":  # most TSV has no quoting, so its quotes are part of the text
            return line.split(delimiter)
        raise RowFault(_BAD_QUOTES)

    def _feed(self) -> Iterator[str]:
        length = 0
        while length <= MAX_ROW_CHARACTERS:
            line = self._taken[-1][1]
            length += len(line) + 1
            yield line + "\n"
            if not (following := self._next_line()):
                return
            self._taken.append(following)

    def _swallowed_rows(self) -> bool:
        """In TSV, a quote that opens one text and another that closes a later one."""
        return (
            self._header.delimiter == "\t"
            and len(self._taken) > 1
            and self._width > 1
            and all(line.count("\t") + 1 == len(self._header.cells) for _, line in self._taken if line)
        )

    def _row(self, cells: list[str]) -> dict[str, Any]:
        self._check_width(cells)
        row: dict[str, Any] = {}
        for path, column in self._columns.items():
            cell = cells[column] if column < len(cells) else ""
            if is_binary(cell):
                raise RowFault(BINARY)
            row[path] = cell or None
            if path in self._fields.text:
                continue
            if path not in self._fields.metadata:
                row[path] = cell.strip() or None
            elif path != self._fields.id and is_json_container(cell):
                row[path] = parse(cell)
                if isinstance(row[path], RowFault):
                    raise row[path]
        return row

    def _check_width(self, cells: list[str]) -> None:
        """A stray delimiter or line break in a text shows only as a row of the wrong width."""
        width, header_width = len(cells), len(self._header.cells)
        if width > self._width:
            fits = width in (header_width, self._usual_width) and is_blank("".join(cells[self._width :]))
            fits = fits or (width == header_width and self._width < self._usual_width == width)
        else:
            last_text = max(self._columns[path] for path in self._fields.text)
            fits = width == self._width or last_text < width - 1
        if not fits:
            raise RowFault(
                f"the header has {self._width} columns, and this row {width}. "
                f"Quote a cell that holds {self._header.delimiter!r} or a line break"
            )
