"""Streams a file or standard input as text, decompressed if it is gzip, with every line ending as LF."""

import codecs
import gzip
import io
import json
import os
import re
import select
import sys
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from embedstream.errors import InputFileError, SettingsError
from embedstream.files.left_out import Skip, UnusableFile

BOM = "\ufeff"
BLOCK_BYTES = 1 << 16
HEAD_CHARACTERS = 1 << 18
# This limit is higher than the limit for a message, since a row may have fields that are not sent.
MAX_ROW_CHARACTERS = 64 << 20
CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")  # excludes white space, ESC and DOS's Ctrl-Z
is_blank = re.compile(rf"[\s{BOM}\u200b\u2060\x1a]*").fullmatch
_PIPE_IDLE_SECONDS = 0.2
_BOM_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # A byte-order mark overrides --encoding.
_PARQUET_MAGIC = rb"PAR1[\x00-\x08\x0e-\x1f]"
_BINARY_FORMATS = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    rb"%PDF-\d": "a PDF. Extract its text first",
    _PARQUET_MAGIC: "Parquet, which is not read from a pipe, from gzip or as text. Give the file itself",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, but not by gzip. Unpack it into a pipe, and give -",
    rb"(?s).{257}ustar[\x00 ][0 ]": "a tar archive. Unpack it",
}
# Undecodable bytes become a lone surrogate, so that only the row that holds them is rejected, and not the
# whole file.
codecs.register_error("embedstream", lambda error: ("\udcff", getattr(error, "end", 0)))


class TextSource(io.RawIOBase):
    """An open input file, or standard input.

    The caller can set `while_waiting` to do other work while a pipe has no data, such as sending the rows
    read so far. We call `while_waiting` repeatedly until data arrives or the function returns False, and then
    do a blocking read.
    """

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.name = "stdin" if path == "-" else os.fsencode(path).decode(errors="replace")
        self.path = path
        self.bytes_read = 0
        self.unit = "line"  # what row numbers count in reports: "line", or "row" for Parquet
        self.while_waiting: Callable[[], bool] = lambda: False
        try:
            self.file = io.FileIO(os.dup(sys.stdin.fileno() if sys.stdin else -1) if path == "-" else path)
            "a".encode(encoding or "utf-8")  # also refuses codecs that are not for text, such as base64
        except OSError as error:
            is_folder = isinstance(error, IsADirectoryError)
            fix = (
                " Only `send` takes a folder."
                if is_folder
                else " Check the path, or give - for standard input."
            )
            raise self._unreadable(error, fix) from None
        except (LookupError, UnicodeError):
            raise SettingsError(f"--encoding {encoding} is unknown. Try cp1252 or shift_jis.") from None
        self.size = os.fstat(self.file.fileno()).st_size if os.path.isfile(self.file.fileno()) else None
        self._blocks = self._decode(encoding)
        self._lookahead = ""
        self._error: InputFileError | None = None

    @property
    def opens_as_parquet(self) -> bool:
        """Whether the file starts with Parquet's magic bytes.

        This is always False for a pipe, whose first bytes cannot be inspected without consuming them.
        """
        return bool(self.size and re.match(_PARQUET_MAGIC, os.pread(self.file.fileno(), 5, 0)))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._is_ready(0) and self.while_waiting():
            pass
        try:
            self.bytes_read += (count := os.readv(self.file.fileno(), [buffer]))
        except OSError as error:
            raise self._unreadable(error) from None
        return count

    def head(self, is_enough: Callable[[list[str]], object] = bool) -> list[str]:
        """Returns the file's first lines without consuming them.

        We normally read about HEAD_CHARACTERS. If a pipe goes idle before that, we return the lines so far,
        provided that `is_enough(lines)` is true.
        """
        try:
            while len(self._lookahead) < HEAD_CHARACTERS:
                *lines, _ = self._lookahead.split("\n")
                is_idle = not (all(map(is_blank, lines)) or self._is_ready(_PIPE_IDLE_SECONDS))
                if (is_idle and is_enough(lines)) or not (block := next(self._blocks, "")):
                    break
                self._lookahead += block
        except InputFileError as error:
            if "\n" not in self._lookahead:
                raise
            self._error = error  # read_block first returns the text before the damage, then raises this.
        if len(CONTROL.findall(self._lookahead)) > max(4, len(self._lookahead) / 25):
            fix = "Give plain lines, JSON, CSV or TSV, or name its encoding with --encoding"
            raise UnusableFile(Skip.BINARY, f"{self.name} holds binary data. {fix}.")
        return [line.lstrip(BOM) for line in self._lookahead.removesuffix("\n").split("\n")]

    def read_block(self) -> str:
        """Returns the next block of text, or "" at the end of the file."""
        block, self._lookahead = self._lookahead, ""
        if self._error and not block:
            raise self._error
        return block or next(self._blocks, "")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number.

        To bound memory, we drop part of a line that is longer than MAX_ROW_CHARACTERS. What remains is still
        longer than that limit, so the caller can detect the line and reject it.
        """
        number, partial = 0, io.StringIO()
        while block := self.read_block():
            *complete, rest = block.split("\n")
            if complete and partial.tell():
                complete[0], partial = partial.getvalue() + complete[0], io.StringIO()
            for line in complete:
                yield (number := number + 1), line.lstrip(BOM)  # Concatenated files have a BOM each.
            partial.write(rest if partial.tell() <= MAX_ROW_CHARACTERS else "")
        if partial.tell():
            yield number + 1, partial.getvalue().lstrip(BOM).removesuffix("\x1a")

    def _unreadable(self, error: OSError, fix: str = "") -> UnusableFile:
        cause = error.strerror or ""
        return UnusableFile(Skip.UNREADABLE, f"Cannot read {self.name}: {cause}.{fix}", cause)

    def _is_ready(self, timeout: float) -> bool:
        return self.size is not None or bool(select.select([self.file], [], [], timeout)[0])

    def _decode(self, encoding: str | None) -> Iterator[str]:
        try:
            raw = io.BufferedReader(self, BLOCK_BYTES)
            # gzip reads its input in large blocks, and on a slow pipe would hold back rows until a whole
            # block has arrived. So a large read returns whatever is available. Only small reads, as for
            # gzip's header, wait for all of their bytes.
            unbuffered: Any = SimpleNamespace(
                read=lambda size: raw.read1(size) if size > 64 else raw.read(size)
            )
            stream = gzip.GzipFile(fileobj=unbuffered) if raw.peek(2)[:2] in (b"\x1f", b"\x1f\x8b") else raw
            block = stream.read1(BLOCK_BYTES)
            while len(block) < 4 and not block.endswith(b"\n") and (more := stream.read1(BLOCK_BYTES)):
                block += more
            for magic, description in _BINARY_FORMATS.items():
                if re.match(magic, block):
                    raise UnusableFile(Skip.BINARY, f"{self.name} is {description}.")
            detected = json.detect_encoding(block)
            encoding = detected if detected in _BOM_ENCODINGS else encoding or detected
            characters = codecs.getincrementaldecoder(encoding)("embedstream")
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
            while block:
                yield from filter(None, [decoder.decode(block)])
                block = stream.read1(BLOCK_BYTES)
            yield decoder.decode(b"", final=True)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = "cut short" if isinstance(error, EOFError) else "damaged"
            detail = f"a gzip file that is {cause}"
            raise UnusableFile(Skip.UNREADABLE, f"{self.name} is {detail}. Copy it again.", detail) from None
        except UnicodeError as error:
            message = f"{self.name} is not {encoding}: {error}. Check --encoding."
            raise UnusableFile(Skip.ENCODING, message) from None
