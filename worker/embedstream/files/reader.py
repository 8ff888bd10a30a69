"""A file's rows, in whichever format it has. What could be two formats is an error, not a guess."""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

from embedstream.errors import InputFileError
from embedstream.files.fields import Fields, fold, is_json_container, listing
from embedstream.files.headers import DELIMITERS, Header, find_header, find_unknown_header
from embedstream.files.json_rows import BROKEN, parse, read_json
from embedstream.files.rows import BINARY, BadRow, Parsed, Row, RowFault, make_row
from embedstream.files.source import Source
from embedstream.files.tables import Table
from embedstream.files.text import Text, is_binary, is_blank
from embedstream.settings import FieldSettings

_BY_SUFFIX = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}
# Possessive, or a long run of spaces would take minutes.
_OPENS_JSON = re.compile(r'\s*+(\x1e?\{|\[\s*+([{"]|\]?\s*+$))')
_OPENS_MAP = re.compile(r'\s*+\[?\s*+\{\s*+("|\'|$)')
_WITHIN_JSON = re.compile(r'\s*+("[^"]*"\s*+:|".*",\s*+$|[\[\]{}][\[\]{},\s]*$)')
_IF_PROSE = "If each line is a text, give --format lines."
_LOOK_LINES = 20


def read_rows(
    source: Source,
    settings: FieldSettings,
    *,
    file_format: str = "auto",
    encoding: str | None = None,
    note: Callable[[str], None] = lambda _: None,
) -> Iterator[Row | BadRow]:
    """Raises InputFileError for a fault of the whole file. `note` hears of what was passed over."""
    fields = Fields(settings)
    rows = 0
    for parsed in _parse(Text(source, encoding), fields, file_format, note):
        if isinstance(parsed, BadRow):
            yield parsed
            continue
        line, mapping = parsed
        try:
            row = make_row(line, fields.message(mapping))
        except RowFault as fault:
            yield BadRow(line, str(fault))
        else:
            rows += 1
            yield row
    if rows and (unseen := [path for path in fields.named if path not in fields.found]):
        raise InputFileError(f"No row of {source.name} has the field {listing(unseen)}. Check the spelling.")


def _parse(
    text: Text, fields: Fields, file_format: str, note: Callable[[str], None]
) -> Iterator[Parsed | BadRow]:
    head = text.head()
    if not head:
        return iter(())
    if file_format == "auto":
        suffix = PurePath(text.name.lower().removesuffix(".gz")).suffix
        file_format = _BY_SUFFIX.get(suffix, "auto")
    if file_format == "auto" and _looks_like_json(head):
        return map(_offer_lines, read_json(text, fields.text[0]))
    if file_format == "json":
        return read_json(text, fields.text[0])

    header = None
    if file_format in ("csv", "tsv"):
        header = _expect_header(text, fields, "\t,;|" if file_format == "tsv" else DELIMITERS)
    elif file_format == "auto":
        header = _guess_header(text.name, head, fields)
    if header is None:
        if fields.named:
            raise InputFileError(
                f"{text.name} reads as plain lines, which have no field {listing(fields.named)}. "
                "Leave the field out, or give --format."
            )
        return _read_lines(text, fields, guessed=file_format == "auto")
    if any(not is_blank(line) for line in text.head()[: header.start]):
        note(f"{text.name}: the header is on line {header.start + 1}; what is above it was left out.")
    return Table(text, header, fields).rows()


def _looks_like_json(head: list[str]) -> bool:
    lines = [line for line in head if not is_blank(line)][:_LOOK_LINES]
    like_json = sum(bool(_OPENS_MAP.match(line) or _WITHIN_JSON.match(line)) for line in lines)
    return bool(lines and _OPENS_JSON.match(lines[0])) or like_json * 2 > len(lines)


def _offer_lines(parsed: Parsed | BadRow) -> Parsed | BadRow:
    if isinstance(parsed, BadRow) and parsed.cause.startswith(BROKEN):
        return BadRow(parsed.line, f"{parsed.cause}. {_IF_PROSE[:-1]}")
    return parsed


def _expect_header(text: Text, fields: Fields, delimiters: str) -> Header:
    head = text.head()
    while not (header := find_header(head, fields, delimiters)):
        # On a slow pipe the title may have come, and the header not yet.
        seen, head = head, text.head(patient=True)
        if head == seen or len(seen) > _LOOK_LINES * 3:
            other = find_unknown_header(head, delimiters)
            first = next((line for line in head if not is_blank(line)), "")
            has = f"Its columns are: {listing(other.cells)}" if other else f"It opens with {first[:60]!r}"
            raise InputFileError(
                f"{text.name} has no header with a column {listing(fields.text)}. {has}. "
                f"Name the column with --text-field, or add a header. {_IF_PROSE}"
            )
    return header


def _guess_header(name: str, head: list[str], fields: Fields) -> Header | None:
    """With no suffix to go by: a table only on good evidence, and prose only when there is none."""
    lines = [line for line in head if not is_blank(line)][:_LOOK_LINES]
    if header := find_header(head, fields, DELIMITERS):
        on_top = all(map(is_blank, head[: header.start]))
        if header.filled > 1 and (header.has(fields.id) or (header.fits_rows and not header.spaced)):
            return header
        if on_top and fields.named:
            return header
        if on_top and (header.filled == 1 or not header.spaced or header.fits_rows):
            raise InputFileError(
                f"Line {header.start + 1} of {name} could be a header or a text. "
                f"If it is a header, give --format csv. {_IF_PROSE}"
            )
    other = find_unknown_header(head, DELIMITERS)
    if other and (other.has(fields.id) or set(other.widths) == {len(other.cells)}):
        # Prose may hold a few like lines by chance, but not from its top to its end.
        on_top = all(map(is_blank, head[: other.start]))
        if on_top or other.has(fields.id) or len(other.widths) > other.start:
            raise InputFileError(
                f"{name} looks like a table with no column {listing(fields.text)}. Its columns are: "
                f"{listing(other.cells)}. Choose one with --text-field. {_IF_PROSE}"
            )
    if len(lines) > 1 and all(line.startswith('"') and isinstance(parse(line), str) for line in lines):
        raise InputFileError(
            f"Each line of {name} is in quotes. If it is JSON, give --format json. {_IF_PROSE}"
        )
    tabs = {line.strip().count("\t") for line in lines}
    if len(lines) > 1 and len(tabs) == 1 and tabs != {0}:
        raise InputFileError(
            f"{name} looks like TSV with no header. Add one that names a column. {_IF_PROSE}"
        )
    return None


def _read_lines(text: Text, fields: Fields, *, guessed: bool) -> Iterator[Parsed | BadRow]:
    header_names = {fold(fields.id), fold(fields.text[0])}
    for number, line in text.lines():
        if is_blank(line):
            continue
        if is_binary(line):
            yield BadRow(number, BINARY)
        elif guessed and (_OPENS_MAP.match(line) or is_json_container(line)):
            yield BadRow(number, "the line is JSON among plain lines. Give --format json or --format lines")
        elif guessed and len(line) < 200 and header_names <= set(map(fold, re.split('[,;\t|"]', line))):
            raise InputFileError(
                f"Line {number} of {text.name} is a header, but the lines above it were read as texts. "
                f"If it is a table, give --format csv. {_IF_PROSE}"
            )
        else:
            yield number, {fields.text[0]: line}
