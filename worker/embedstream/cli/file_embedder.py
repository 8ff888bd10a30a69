"""Rows through the engine and out in their own order, with a bounded number under way."""

import queue
import sys
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from embedstream.cli.display import write_json
from embedstream.cli.input_file import InputFile
from embedstream.engine.jobs import Finished, Job
from embedstream.errors import BadMessage
from embedstream.files.rows import Row
from embedstream.messages.decode import Decoder
from embedstream.messages.encode import Encoder, encode_delete
from embedstream.messages.parse import parse_json
from embedstream.messages.types import Document
from embedstream.settings import Settings

if TYPE_CHECKING:
    from embedstream.engine.core import Engine

_SUBMIT_ROWS = 256
_GLANCE_SECONDS = 0.01


@dataclass(slots=True)
class _Slot:
    line: int
    size: int
    results: list[bytes] | None = None
    fault: BadMessage | None = None


class FileEmbedder:
    """The model loads when it is first needed, so that a wrong file is refused at once."""

    def __init__(self, settings: Settings, file: InputFile) -> None:
        self.truncated = 0
        self._settings = settings
        self._file = file
        self._decoder = Decoder(Settings())  # a row's fields have their standard names by now
        self._engine: Engine | None = None
        self._from_engine: queue.SimpleQueue[list[Finished] | BaseException] = queue.SimpleQueue()
        self._unsubmitted: list[Job] = []
        self._window: deque[_Slot] = deque()
        self._bytes = self._written = 0

    def add(self, row: Row) -> None:
        self._load()
        slot = _Slot(row.line, len(row.data))
        self._window.append(slot)
        self._bytes += slot.size
        try:
            message = self._decoder.read_map(parse_json(row.data), row.id)
            if isinstance(message, Document):
                self._encoder.seal(message)
                self._unsubmitted.append(Job(message.text, message.prompt_name, (slot, message)))
            else:
                slot.results = [encode_delete(message.id, "json")]
        except BadMessage as fault:
            slot.results, slot.fault = [], fault
        if len(self._unsubmitted) >= _SUBMIT_ROWS:
            self._work(wait=0)
        if self._is_over(1):
            # Making room for many rows at once lets the engine tokenize and group them together.
            while self._is_over(7 / 8):
                self._work(wait=_GLANCE_SECONDS)

    def work_briefly(self) -> bool:
        """Whether rows are still under way."""
        self._load()
        if self._window:
            self._work(wait=_GLANCE_SECONDS)
        return bool(self._window)

    def finish(self) -> None:
        while self._window:
            self._work(wait=_GLANCE_SECONDS)

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def _is_over(self, share: float) -> bool:
        limits = self._settings
        return (
            len(self._window) > share * limits.max_in_flight
            or self._bytes > share * limits.max_in_flight_bytes
        )

    def _load(self) -> "Engine":
        if self._engine is None:
            from embedstream.engine.core import Engine

            self._engine = Engine(self._settings)
            info, chunked = self._engine.info, self._settings.overlong == "chunk"
            self._encoder = Encoder("json", info.model, info.fingerprint, chunked)
            self._engine.start(self._from_engine.put, self._from_engine.put)
            if not sys.stdout.isatty():
                self._file.start_bar("Embedding")
        return self._engine

    def _work(self, wait: float) -> None:
        if self._unsubmitted:
            self._load().submit(self._unsubmitted)
            self._unsubmitted = []
        try:
            while True:
                item = self._from_engine.get(timeout=wait)
                if isinstance(item, BaseException):
                    raise item
                for finished in item:
                    self._encode(finished)
                wait = 0
        except queue.Empty:
            self._write_finished()

    def _encode(self, finished: Finished) -> None:
        job, embeddings = finished
        slot, document = job.tag
        try:
            if isinstance(embeddings, BadMessage):
                raise embeddings
            source = f"{self._file.name}/0/{slot.line}"  # the form that readers know: one partition
            outputs = self._encoder.encode(document, embeddings, source)
        except BadMessage as fault:
            slot.results, slot.fault = [], fault
        else:
            slot.results = [data for _, data in outputs if data]
            self.truncated += embeddings[0].truncated

    def _write_finished(self) -> None:
        lines: list[bytes] = []
        while self._window and (results := self._window[0].results) is not None:
            slot = self._window.popleft()
            lines += results
            self._bytes -= slot.size
            self._written += 1
            if slot.fault:
                self._file.refuse(slot.line, str(slot.fault))
        if lines:
            write_json(lines)
            share = self._written / (self._written + len(self._window))  # of the rows read so far
            self._file.show_progress(self._written, int(share * self._file.position))
