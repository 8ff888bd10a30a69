"""Where the broker and the engine meet.

fetch -> decode -> (engine: tokenize -> batch -> forward -> guard) -> encode -> (broker: publish -> commit)

Every fetched record is settled with exactly one outcome, unless the broker drops it first.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from embedstream.brokers import make_broker
from embedstream.brokers.documents import Forecast
from embedstream.brokers.in_flight import InFlight
from embedstream.engine.jobs import Finished, Job
from embedstream.errors import BadMessage, Reason
from embedstream.messages.debezium import unavailable_column
from embedstream.messages.decode import Decoder
from embedstream.messages.digests import Digester
from embedstream.messages.encode import Encoder
from embedstream.messages.records import REPLAY_GROUP, Change, Headers, Kind, Outcome, Record
from embedstream.messages.types import Delete, Document
from embedstream.settings import Settings
from embedstream.telemetry import metrics
from embedstream.telemetry.tally import Tally

if TYPE_CHECKING:
    from embedstream.engine.core import Engine

# Under a backlog, results wait for company, since each publish costs the worker and the broker alike.
# A share of the backlog adds that share to the latency at most, and nothing when there is none.
GATHER_SHARE = 1 / 6
GATHER_SECONDS = 0.25
_OUR_HEADERS = {b"id", b"data", b"content-type"}
_DECODE_SECONDS = metrics.STAGE_SECONDS.labels("decode")
_ENCODE_SECONDS = metrics.STAGE_SECONDS.labels("encode")


class Pipeline:
    def __init__(self, settings: Settings) -> None:
        self.in_flight = InFlight(settings.max_in_flight, settings.max_in_flight_bytes)
        self.broker = make_broker(settings, self.in_flight, self)
        self.tally = Tally()
        self.with_engine: set[Record] = set()
        self._settings = settings
        self._decoder = Decoder(settings)
        self._chunked = settings.overlong == "chunk"
        self._group = settings.group.encode()
        self._passed_headers = {name.encode() for name in settings.pass_header} - _OUR_HEADERS
        self._forecast = Forecast()

    async def run(self, engine: "Engine") -> None:
        """Runs until cancelled, or until a stage fails."""
        loop = asyncio.get_running_loop()
        info = engine.info
        self._engine = engine
        self._encoder = Encoder(self._settings.output_format, info.model, info.fingerprint, self._chunked)
        self._digester = Digester(self._settings, info.fingerprint, info.max_tokens)
        from_engine: asyncio.Queue[list[Finished] | BaseException] = asyncio.Queue()

        def hand_over(item: list[Finished] | BaseException) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(from_engine.put_nowait, item)

        engine.start(hand_over, hand_over)
        async with asyncio.TaskGroup() as stages:
            stages.create_task(self.broker.run())
            stages.create_task(self._feed())
            stages.create_task(self._collect(from_engine))

    async def _feed(self) -> None:
        while True:
            records = await self.broker.fetch()
            if records:
                with _DECODE_SECONDS.time():
                    steps = [self._decode(record) for record in records]
                if self._settings.skip_unchanged:
                    steps = await self._skip_unchanged(steps)
                self._dispatch(steps)
            await asyncio.sleep(0)  # a fetch from a buffer need not yield

    def _decode(self, record: Record, *, may_skip: bool = True) -> Job | Outcome:
        """A job for the engine, or the outcome of a message that needs none."""
        if record.headers and record.header(REPLAY_GROUP) not in (None, self._group):
            return Outcome(record, Kind.SKIPPED)
        try:
            message = self._decoder.decode(record)
            if isinstance(message, Document):
                return self._job(record, message, may_skip)
        except Exception as error:
            return _dead_letter(record, error)
        if not isinstance(message, Delete):
            return Outcome(record, Kind.SKIPPED)
        # The broker names a tracked document's dead chunks, since only it knows them.
        outputs = () if self._chunked else [(message.id, None)]
        change = Change(message.id, self._chunked) if self._settings.track_documents else None
        return Outcome(record, Kind.DELETED, outputs, self._headers(record), change=change)

    def _job(self, record: Record, document: Document, may_skip: bool) -> Job | Outcome:
        metadata = self._encoder.seal(document)
        change = None
        if self._settings.track_documents:
            digest = self._digester.digest(document, self._engine.prompt_for(document.prompt_name), metadata)
            change = Change(document.id, self._chunked, digest)
            if document.partial:
                if not may_skip:
                    raise unavailable_column()
                return Outcome(record, Kind.SKIPPED, change=change)
        return Job(document.text, document.prompt_name, (record, document, change))

    async def _skip_unchanged(self, steps: list[Job | Outcome]) -> list[Job | Outcome]:
        """Only a guess, which spares the model: the broker verifies each skip as it commits."""
        records = [step.tag[0] for step in steps if isinstance(step, Job)]
        stored = iter(await self.broker.digests(records) if records else ())
        for index, step in enumerate(steps):
            if isinstance(step, Job):
                record, _, change = step.tag
                if self._forecast.is_unchanged(record, change, next(stored)):
                    steps[index] = Outcome(record, Kind.SKIPPED, change=change)
            elif step.kind is Kind.DELETED and step.change:
                self._forecast.expect(step.record, step.change)
        return steps

    def _dispatch(self, steps: Sequence[Job | Outcome]) -> None:
        if jobs := [step for step in steps if isinstance(step, Job) and not step.tag[0].dropped]:
            self._engine.submit(jobs)
            self.with_engine.update([job.tag[0] for job in jobs])
        if outcomes := [step for step in steps if isinstance(step, Outcome)]:
            self.broker.settle(outcomes)

    async def _collect(self, from_engine: asyncio.Queue[list[Finished] | BaseException]) -> None:
        while True:
            results = await self._gather(from_engine)
            with _ENCODE_SECONDS.time():
                outcomes = [self._encode(finished) for finished in results if not finished[0].tag[0].dropped]
            self.with_engine.difference_update([outcome.record for outcome in outcomes])
            self.broker.settle(outcomes)

    async def _gather(self, from_engine: asyncio.Queue[list[Finished] | BaseException]) -> list[Finished]:
        results: list[Finished] = []
        item = await from_engine.get()
        if isinstance(item, list) and len(item) == len(self.with_engine) and from_engine.empty():
            return item  # there is no company to wait for
        wanted = len(self.with_engine) * GATHER_SHARE
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GATHER_SECONDS):
                while not isinstance(item, BaseException):
                    results += item
                    if len(results) >= wanted and from_engine.empty():
                        break
                    item = await from_engine.get()
        if isinstance(item, BaseException):
            raise item
        return results

    def _encode(self, finished: Finished) -> Outcome:
        job, embeddings = finished
        record, document, change = job.tag
        if isinstance(embeddings, BadMessage):
            return Outcome.dead_letter(record, embeddings)
        try:
            outputs = self._encoder.encode(document, embeddings, record.source)
        except Exception as error:
            return _dead_letter(record, error)
        tokens = sum([embedding.tokens for embedding in embeddings])
        headers = self._headers(record)
        return Outcome(record, Kind.EMBEDDED, outputs, headers, None, change, tokens, embeddings[0].truncated)

    def _headers(self, record: Record) -> Headers:
        return [header for header in record.headers if header[0] in self._passed_headers]

    # What the broker reports back.

    def committed(self, outcomes: Sequence[Outcome]) -> None:
        self.tally.count(outcomes)
        if self._settings.skip_unchanged:
            self._forecast.forget([outcome.record for outcome in outcomes])

    def dropped(self, records: Sequence[Record]) -> None:
        self._forecast.forget(records)
        self.with_engine.difference_update(records)
        self._engine.discard(lambda job: job.tag[0].dropped)

    def skip_refused(self, records: Sequence[Record]) -> None:
        self._dispatch([self._decode(record, may_skip=False) for record in records])


def _dead_letter(record: Record, error: Exception) -> Outcome:
    """No message may stop the worker, not even one that finds a fault in our own decoding."""
    if isinstance(error, MemoryError):  # the machine's fault: the next message would meet it too
        raise error
    if not isinstance(error, BadMessage):
        error = BadMessage(Reason.MALFORMED, f"The message could not be handled ({type(error).__name__}).")
    return Outcome.dead_letter(record, error)
