"""Bytes as text with one kind of line end, in pieces or in lines, with a look at how it opens."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain

from embedstream.errors import InputFileError, SettingsError
from embedstream.files.rows import MAX_ROW_CHARACTERS, UNDECODABLE
from embedstream.files.source import Source

BOM = "\ufeff"
HEAD_CHARACTERS = 1 << 18
_PIPE_PATIENCE_SECONDS = 0.2
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")  # not white space, escape or DOS's end of file
_INVISIBLE = re.compile(rf"[\s{BOM}\u200b\u2060\x1a]*")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = (
    (rb"PK\x03\x04", "a zip archive or an Office file. Unpack it, or save it as CSV"),
    (rb"\xd0\xcf\x11\xe0", "an Office file. Save it as CSV"),
    (rb"%PDF-\d", "a PDF. Extract its text first"),
    (rb"PAR1[\x00-\x1f]", "a Parquet file. Export it as JSON Lines or CSV"),
    (
        rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
        "compressed, but not by gzip. Unpack it into a pipe, and give -",
    ),
    (rb"(?s).{257}ustar[\x00 ][0 ]", "a tar archive. Unpack it"),
)

# A fault leaves a mark in the text, so that it costs one row and not the file.
_MARK_FAULTS = "embedstream.mark"
codecs.register_error(_MARK_FAULTS, lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def is_blank(text: str) -> bool:
    return _INVISIBLE.fullmatch(text) is not None


def is_binary(text: str) -> bool:
    return _CONTROL.search(text) is not None


class Text:
    def __init__(self, source: Source, encoding: str | None = None) -> None:
        self.name = source.name
        self._source = source
        self._pieces = self._decode(encoding)
        self._ahead = ""
        self._fault: InputFileError | None = None

    def head(self, *, patient: bool = False) -> list[str]:
        """The first lines. Of a slow pipe, unless `patient`, only those that have come: at least one."""
        seen = self._ahead
        ended = False
        while len(seen) < HEAD_CHARACTERS and not ended:
            has_line = not is_blank(seen[: seen.rfind("\n") + 1])
            if has_line and not patient and not self._source.ready(_PIPE_PATIENCE_SECONDS):
                break
            try:
                piece = next(self._pieces, "")
            except InputFileError as fault:
                if not has_line:
                    raise
                piece, self._fault = "", fault  # the rows before it still count
            ended = not piece
            seen += piece
            self._ahead = seen
            patient = patient and "\n" not in piece
        if len(_CONTROL.findall(seen)) > max(4, len(seen) / 25):
            raise InputFileError(
                f"{self.name} holds binary data. Give plain lines, JSON, CSV or TSV, "
                "or name its encoding with --encoding."
            )
        lines = seen.split("\n")
        if ended and is_blank(seen) and not self._fault:
            return []
        if is_blank(lines[-1]) and len(lines) > 1:
            lines.pop()
        return [line.lstrip(BOM) for line in lines]

    def read(self) -> str:
        """The next piece, or nothing at the end."""
        if self._ahead:
            piece, self._ahead = self._ahead, ""
            return piece
        if self._fault:
            raise self._fault
        return next(self._pieces, "")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, without their ends. One that is too long for a row is cut just past the limit."""
        number = length = 0
        opened: list[str] = []
        while piece := self.read():
            *whole, rest = piece.split("\n")
            if whole:
                whole[0] = "".join([*opened, whole[0]])
                opened, length = [], 0
            for line in whole:
                number += 1
                yield number, line.lstrip(BOM)  # files that were joined keep their marks
            if length <= MAX_ROW_CHARACTERS:
                opened.append(rest)
                length += len(rest)
        if length:
            yield number + 1, "".join(opened).lstrip(BOM).removesuffix("\x1a")

    def _decode(self, encoding: str | None) -> Iterator[str]:
        blocks = self._source.blocks()
        first = b""
        for block in blocks:
            first += block
            if len(first) >= 4 or (first.endswith(b"\n") and first.isascii()):
                break
        for signature, what in _NOT_TEXT:
            if re.match(signature, first):
                raise InputFileError(f"{self.name} is {what}.")
        mark, encoding = next(
            ((mark, name) for mark, name in _MARKS if first.startswith(mark)),
            (b"", encoding or _unmarked_encoding(first)),
        )
        decoder = io.IncrementalNewlineDecoder(_decoder(encoding), translate=True)
        try:
            for block in chain([first.removeprefix(mark)], blocks):
                if piece := decoder.decode(block):
                    yield piece
            if piece := decoder.decode(b"", final=True):
                yield piece
        except UnicodeError as error:
            raise InputFileError(f"{self.name} is not {encoding}: {error}. Check --encoding.") from None


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "a".encode(encoding)  # refuses codecs that are not for text, such as base64
        return codecs.getincrementaldecoder(encoding)(_MARK_FAULTS)
    except (LookupError, UnicodeError):
        raise SettingsError(f"--encoding {encoding} is unknown. Try cp1252, utf-16 or shift_jis.") from None


def _unmarked_encoding(first: bytes) -> str:
    """UTF-16 shows by the zero half of its spaces and line ends, which UTF-8 text does not have."""
    for encoding, zeros, others in (
        ("utf-16-le", first[1::2], first[::2]),
        ("utf-16-be", first[::2], first[1::2]),
    ):
        if zeros.count(0) > max(1, len(zeros) / 20, 4 * others.count(0)):
            text = first.decode(encoding, _MARK_FAULTS)[:-1]
            if UNDECODABLE not in text and not is_binary(text):
                return encoding
    return "utf-8"
