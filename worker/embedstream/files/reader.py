"""Chooses a file's format, and yields its rows as input messages.

The format comes from --format, else from the suffix, else from the first lines (the "head"). If a file could
be in either of two formats, we raise an error. The format's module parses each row, and rows.py builds the
message.
"""

import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath

from embedstream.config.parts import FileSettings
from embedstream.errors import BadMessage, InputFileError, SettingsError
from embedstream.files.json_rows import BROKEN_JSON, is_json_container, parse, read_json
from embedstream.files.rows import BINARY, FieldMapper, ParsedRow, Row, fold, list_names
from embedstream.files.tables import Header, Table, find_header, numbered_header
from embedstream.files.text import CONTROL, HEAD_CHARACTERS, TextSource, is_blank
from embedstream.files.whole_file import WHOLE_FILE_MARKUP, read_whole_file
from embedstream.messages.parse import malformed

FORMAT_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
FORMAT_BY_SUFFIX |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
FORMAT_BY_SUFFIX |= dict.fromkeys((".parquet", ".parq", ".pq"), "parquet")
FORMAT_BY_SUFFIX |= dict.fromkeys((".md", ".markdown", ".mdown", ".mkd", ".mdx"), "markdown")
FORMAT_BY_SUFFIX |= dict.fromkeys((".html", ".htm", ".xhtml"), "html")
_DELIMITERS = {"auto": ",;\t|", "csv": ",;\t|", "tsv": "\t,;|"}
# The quantifiers are possessive, because backtracking over a long run of spaces would take minutes.
_OPENS_JSON = re.compile(r'\s*+(\x1e?\{|\[\s*+([{"]|\]?\s*+$))')
_OPENS_OBJECT = re.compile(r'\s*+\[?\s*+\{\s*+("|\'|$)')
_WITHIN_JSON = re.compile(r'\s*+("[^"]*"\s*+:|".*",\s*+$|[\[\]{}][\[\]{},\s]*$)')
_OPENS_A_WEB_PAGE = re.compile(r"\s*+<(?:!doctype\s++html|html[\s>])(?!.*</html>)", re.I)
_IF_PROSE = "If each line is a text, give --format lines."
_IF_NO_HEADER = "If it has no header, give --no-header and number its columns: --id-field 1 --text-field 2."
_SAMPLE_LINES = 20
_Note = Callable[[str], None]  # tells the user something that is not an error


def suffix_of(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read_rows(
    text: TextSource,
    settings: FileSettings,
    file_format: str,
    note: _Note,
    *,
    keep_markup: bool = False,
) -> Iterator[Row | tuple[int, str]]:
    """Yields a Row for a good row and (line, cause) for a bad row. A broken file raises InputFileError.

    The message for a Markdown or HTML file normally has the field `text_markup`, which tells the worker to
    extract the visible text. `keep_markup` leaves that field out. The caller sets it if the user has given
    `--markup none` explicitly.
    """
    if file_format == "auto":
        suffix = suffix_of(text.name)
        file_format = "parquet" if text.opens_as_parquet else FORMAT_BY_SUFFIX.get(suffix, "auto")
    fields = FieldMapper(settings, None if keep_markup else WHOLE_FILE_MARKUP.get(file_format))
    if settings.no_header and file_format != "lines":
        parsed = _read_headerless(text, fields, file_format)
    elif file_format in WHOLE_FILE_MARKUP:
        parsed = read_whole_file(text, fields)
    elif file_format == "parquet":
        parsed = _read_parquet(text, fields, note)
    else:
        parsed = _read_text(text, fields, file_format, note)
    any_good = False
    for line, found in parsed:
        try:
            if isinstance(found, BadMessage):
                raise found
            row = fields.row(line, found)
            if not any_good:
                _suggest_id_field(text, fields, found, note)
            yield row
            any_good = True
        except BadMessage as error:
            may_be_prose = file_format == "auto" and error.detail.startswith(BROKEN_JSON)
            yield line, f"{error.detail}. {_IF_PROSE}" if may_be_prose else error.detail
    if any_good and (unseen := [path for path in fields.unseen if path in fields.named]):
        raise InputFileError(f"No row of {text.name} has the field {list_names(unseen)}. Check the spelling.")
    if any_good and fields.unseen:
        note(f"No row of {text.name} has the field {list_names(fields.unseen)}, so its flag had no effect.")


def _read_parquet(text: TextSource, fields: FieldMapper, note: _Note) -> Iterator[ParsedRow]:
    name = text.name
    if text.size is None:
        raise InputFileError(f"{name} is a pipe, and Parquet is read from its end. Save it to a file first.")
    if name.lower().endswith(".gz") and not text.opens_as_parquet:
        raise InputFileError(f"{name} is gzipped, and Parquet is read from its end. Unpack it first.")
    if not importlib.util.find_spec("pyarrow"):
        raise InputFileError(f"{name} is Parquet, which needs pyarrow: pip install 'embedstream[parquet]'")
    from embedstream.files.parquet import ParquetTable

    table, text.unit = ParquetTable(text, fields), "row"
    _suggest_id_field(text, fields, table.names, note)
    return table.rows()


def _read_text(text: TextSource, fields: FieldMapper, file_format: str, note: _Note) -> Iterator[ParsedRow]:
    is_table, delimiters = file_format in ("csv", "tsv"), _DELIMITERS.get(file_format, "")
    # A table may have a title above its header, and a slow pipe may so far have delivered only the title. So
    # for CSV and TSV we keep waiting until we have seen a header or more than 60 lines.
    head = text.head(lambda seen: not is_table or len(seen) > 60 or find_header(seen, fields, delimiters)[0])
    first_line = next((line for line in head if not is_blank(line)), "")
    if file_format in ("json", "jsonl") or (file_format == "auto" and _OPENS_JSON.match(first_line)):
        return read_json(text, head, fields.text[0])

    header, other = find_header(head, fields, delimiters) if delimiters else (None, None)
    if is_table and not header and not _is_empty(head):
        cause = f"{text.name} has no header with a column {list_names(fields.text)}"
        has = f"Its columns are: {list_names(other.cells)}" if other else f"It opens with {first_line[:60]!r}"
        fix = f"Name the column with --text-field, or add a header. {_IF_NO_HEADER} {_IF_PROSE}"
        raise InputFileError(f"{cause}. {has}. {fix}")
    if not header or not (is_table or _is_surely_a_table(header, fields)):
        if file_format == "auto" and (ambiguity := _ambiguity(text.name, head, header, other, fields)):
            raise InputFileError(f"{ambiguity} {_IF_PROSE}")
        return _read_lines(text, fields, auto_detected=file_format != "lines")
    if not header.is_first:
        note(f"{text.name}: the header is on line {header.start + 1}; what is above it was left out.")
    _suggest_id_field(text, fields, header.cells, note)
    return Table(text, header, fields).rows()


def _read_headerless(text: TextSource, fields: FieldMapper, file_format: str) -> Iterator[ParsedRow]:
    if file_format not in _DELIMITERS:
        kind = {"json": "JSON", "jsonl": "JSON", "parquet": "Parquet"}.get(file_format, "one document")
        raise SettingsError(f"--no-header is for CSV and TSV, and {text.name} is {kind}.")
    paths = (*fields.text, *fields.named, *fields.optional)
    if wrong := [path for path in paths if not re.fullmatch(r"[1-9][0-9]{0,5}", path)]:
        fix = "With --no-header, fields are column numbers, from 1: --id-field 1 --text-field 2."
        raise SettingsError(f"{wrong[0]!r} is not a column number. {fix}")
    if not _is_empty(head := text.head()):
        delimiters = "\t" if file_format == "tsv" else _DELIMITERS[file_format]
        yield from Table(text, numbered_header(text.name, head, delimiters), fields).rows()


def _is_empty(head: list[str]) -> bool:
    return all(map(is_blank, head)) and len("\n".join(head)) < HEAD_CHARACTERS - 1


def _suggest_id_field(text: TextSource, fields: FieldMapper, names: Iterable[str], note: _Note) -> None:
    if advice := fields.id_advice(list(names)):
        effect = "rows are named by their content, and identical rows share an id"
        note(f"{text.name} has no field {fields.id}, so {effect}. {advice}")


def _is_surely_a_table(header: Header, fields: FieldMapper) -> bool:
    has_columns = header.has(fields.id) or (header.fits_rows and not header.has_spaces)
    return (header.name_count > 1 and has_columns) or (header.is_first and bool(fields.named))


def _ambiguity(
    name: str, head: list[str], header: Header | None, other: Header | None, fields: FieldMapper
) -> str:
    """Returns why a file with no known suffix may be something other than plain lines, or else ""."""
    lines = [line for line in head if not is_blank(line)][:_SAMPLE_LINES]
    if lines and _OPENS_A_WEB_PAGE.match(lines[0]):
        return f"{name} starts like a web page. If it is one document, give --format html."
    if 2 * sum(bool(_OPENS_OBJECT.match(line) or _WITHIN_JSON.match(line)) for line in lines) > len(lines):
        cause = f"{name} is mostly JSON, but line {head.index(lines[0]) + 1} does not open a map or an array"
        return f"{cause}. Remove that line, or give --format json."
    if header and header.is_first and (header.name_count == 1 or not header.has_spaces or header.fits_rows):
        return f"Line {header.start + 1} of {name} could be a header. If it is, give --format csv."
    if other and (other.has(fields.id) or other.fits_every_row):
        columns = f"Its columns are: {list_names(other.cells)}. Choose one with --text-field. {_IF_NO_HEADER}"
        return f"{name} looks like a table with no column {list_names(fields.text)}. {columns}"
    if len(lines) > 1 and all(line.startswith('"') and isinstance(parse(line), str) for line in lines):
        return f"Each line of {name} is in quotes. If it is JSON, give --format json."
    tabs = {line.strip().count("\t") for line in lines}
    like_tsv = len(lines) > 1 and len(tabs) == 1 and tabs != {0}
    return f"{name} looks like TSV with no header. {_IF_NO_HEADER}" if like_tsv else ""


def _read_lines(text: TextSource, fields: FieldMapper, auto_detected: bool) -> Iterator[ParsedRow]:
    header_names = {fold(fields.id), fold(fields.text[0])}
    for number, line in (numbered for numbered in text.lines() if not is_blank(numbered[1])):
        if fields.named:
            cause = f"{text.name} reads as plain lines, which have no field {list_names(fields.named)}"
            raise InputFileError(f"{cause}. Leave the field out, or give --format.")
        if CONTROL.search(line):
            yield number, malformed(BINARY)
        elif auto_detected and (_OPENS_OBJECT.match(line) or is_json_container(line)):
            yield number, malformed("the line is JSON among plain lines. Give --format json or lines")
        elif auto_detected and len(line) < 200 and header_names <= set(map(fold, re.split('[,;\t|"]', line))):
            cause = f"Line {number} of {text.name} is a header, but the lines above it were read as texts"
            raise InputFileError(f"{cause}. If it is a table, give --format csv. {_IF_PROSE}")
        else:
            yield number, {fields.text[0]: line}
