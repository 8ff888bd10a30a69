"""Finding a table's header and its delimiter in the first lines of a file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from embedstream.files.fields import Fields, fold
from embedstream.files.rows import MAX_ROW_CHARACTERS
from embedstream.files.text import is_blank

DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_SAMPLE_ROWS = 20
_COLUMN_NAME = re.compile(r"[^\W\d][\w.\-/()#%]*( [\w.\-/()#%]+){0,2}|")

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


@dataclass(frozen=True)
class Header:
    start: int  # lines above it
    end: int  # lines above the first row
    delimiter: str
    cells: list[str]
    widths: list[int]  # of the rows that follow

    @property
    def names(self) -> list[str]:
        return [fold(cell) for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(not is_blank(cell) for cell in self.cells)

    @property
    def spaced(self) -> bool:
        """Whether a space follows each delimiter, as in prose."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)

    @property
    def usual_width(self) -> int:
        return Counter(self.widths or [len(self.cells)]).most_common(1)[0][0]

    @property
    def fits_rows(self) -> bool:
        return self.filled > 1 and self.filled <= self.usual_width <= len(self.cells) + 1

    def has(self, path: str) -> bool:
        return fold(path) in self.names


def find_header(head: Sequence[str], fields: Fields, delimiters: str) -> Header | None:
    """The first row that names the text's column, and is not itself data under another header."""
    found = []
    above: list[Header] = []
    for header in _candidates(head, delimiters):
        if any(header.has(path) for path in fields.text):
            is_data = any(
                other.delimiter == header.delimiter and other.fits_rows and other.filled >= header.filled
                for other in above
            )
            if header.has(fields.id) or not is_data:
                found.append(header)
        above.append(header)
    return min(found, key=lambda header: (not header.fits_rows, header.start, -header.filled), default=None)


def find_unknown_header(head: Sequence[str], delimiters: str) -> Header | None:
    """A row that reads as column names, with rows of its width below it."""
    for header in _candidates(head, delimiters):
        named = all(_COLUMN_NAME.fullmatch(cell) for cell in header.cells)
        if named and header.filled > 1 and header.widths and header.usual_width == len(header.cells):
            return header
    return None


def _candidates(head: Sequence[str], delimiters: str) -> Iterator[Header]:
    for start, line in enumerate(head[:_MOST_TITLE_LINES]):
        if is_blank(line):
            continue
        for delimiter in [d for d in delimiters if d in line] or delimiters[0]:
            reader = csv.reader((f"{line}\n" for line in head[start:]), delimiter=delimiter)
            try:
                cells = next(reader)
                end = start + reader.line_num
                widths = [len(row) for row in islice(reader, _SAMPLE_ROWS) if not is_blank("".join(row))]
            except csv.Error:
                continue
            cells[0] = cells[0].removeprefix("#") or cells[0]  # as NumPy and others write a header
            yield Header(start, end, delimiter, [re.sub(r'^( +)"(.*)"$', r"\1\2", c) for c in cells], widths)
