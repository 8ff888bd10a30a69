"""A file or standard input as bytes: unzipped, counted, and handed on as soon as they arrive."""

import os
import select
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import chain

from embedstream.errors import InputFileError

BLOCK_BYTES = 1 << 16
_GZIP = b"\x1f\x8b"
_GZIP_WINDOW = zlib.MAX_WBITS | 16


class Source:
    """While a pipe is empty `while_waiting` is called, until it says that it has nothing left to do."""

    def __init__(self, path: str, while_waiting: Callable[[], bool] = lambda: False) -> None:
        self.name = "stdin" if path == "-" else os.fsencode(path).decode(errors="replace")
        self.bytes_read = 0
        self._while_waiting = while_waiting
        if path == "-" and sys.stdin is None:
            raise InputFileError("Standard input is closed. Pipe the texts in, or give a file.")
        try:
            self._descriptor = os.dup(sys.stdin.fileno()) if path == "-" else os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputFileError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None
        details = os.fstat(self._descriptor)
        if stat.S_ISDIR(details.st_mode):
            self.close()
            raise InputFileError(f"{self.name} is a folder. Give one file, or - for standard input.")
        self.size = details.st_size if stat.S_ISREG(details.st_mode) else None

    def close(self) -> None:
        os.close(self._descriptor)

    def ready(self, timeout: float = 0) -> bool:
        return self.size is not None or bool(select.select([self._descriptor], [], [], timeout)[0])

    def blocks(self) -> Iterator[bytes]:
        blocks = iter(self._read, b"")
        first = next(blocks, b"")
        if first == _GZIP[:1]:
            first += next(blocks, b"")
        whole = chain([first], blocks)
        return self._unzip(whole) if first.startswith(_GZIP) else whole

    def _read(self) -> bytes:
        while not self.ready() and self._while_waiting():
            pass
        try:
            block = os.read(self._descriptor, BLOCK_BYTES)
        except OSError as error:
            raise InputFileError(f"Cannot read {self.name}: {error.strerror}.") from None
        self.bytes_read += len(block)
        return block

    def _unzip(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        # Not gzip.GzipFile, which waits for a full buffer and keeps back what came before a fault.
        member = zlib.decompressobj(_GZIP_WINDOW)
        for block in blocks:
            while True:
                if member.eof:
                    if not (block := block.lstrip(b"\0")):  # tapes and some tools pad with zeros
                        break
                    member = zlib.decompressobj(_GZIP_WINDOW)
                try:
                    plain = member.decompress(block, BLOCK_BYTES)
                except zlib.error:
                    raise InputFileError(f"{self.name} is a damaged gzip file. Copy it again.") from None
                block = member.unused_data if member.eof else member.unconsumed_tail
                if plain:
                    yield plain
                elif not block:
                    break
        if not member.eof:
            raise InputFileError(f"{self.name} is a gzip file that is cut short. Copy it again.")
