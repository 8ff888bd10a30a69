"""Reads a whole file as one document, such as a Markdown or HTML page."""

import os
from collections.abc import Iterator

from embedstream.errors import InputFileError
from embedstream.files.left_out import Skip, UnusableFile
from embedstream.files.rows import FieldMapper, ParsedRow, list_names
from embedstream.files.text import BOM, TextSource, is_blank
from embedstream.messages.records import MAX_MESSAGE_BYTES
from embedstream.messages.surrogates import SURROGATE

# The formats in which a whole file is one document. Each maps to the `text_markup` of the file's message.
WHOLE_FILE_MARKUP = {"markdown": "markdown", "html": "html", "document": None}


def read_whole_file(text: TextSource, fields: FieldMapper) -> Iterator[ParsedRow]:
    """Yields one row, whose id is the file's path as given. A row from standard input has no id."""
    if fields.named:
        cause = f"{text.name} is one document, which has no field {list_names(fields.named)}"
        raise InputFileError(f"{cause}. Leave the field out, or give another --format.")
    row = {fields.text[0]: read_content(text)}
    if text.path != "-":
        # Escaping keeps the ids distinct when two paths differ only in bytes that are not UTF-8.
        row[fields.id] = os.fsencode(text.path).decode(errors="backslashreplace")
    yield 1, row


def read_content(text: TextSource) -> str:
    text.head()  # refuses binary data
    blocks, length = [], 0
    while block := text.read_block():
        blocks.append(block)
        if (length := length + len(block)) > MAX_MESSAGE_BYTES:
            over = f"over the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
            fix = "Split it. If each line is a text, give --format lines"
            raise UnusableFile(Skip.TOO_LARGE, f"{text.name} is one document, and is {over}. {fix}.", over)
    content = "".join(blocks).lstrip(BOM).removesuffix("\x1a")
    if is_blank(content):
        raise UnusableFile(Skip.EMPTY, f"{text.name} is empty, so it has no text to embed.")
    if undecodable := SURROGATE.search(content):
        line = content.count("\n", 0, undecodable.start()) + 1
        fix = "If the file is not UTF-8, give --encoding, such as cp1252"
        message = f"{text.name} is not valid Unicode, at line {line}. {fix}."
        raise UnusableFile(Skip.ENCODING, message, f"line {line}")
    return content
