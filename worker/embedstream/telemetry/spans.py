"""The spans receive, embed, publish and store, which follow OpenTelemetry's conventions for messaging.

A span covers a batch, whose messages belong to many traces. So a span has no parent, and has a link to the
`traceparent` of each message instead. A span holds names of topics, counts and times. It never holds anything
else from a message, not even `tracestate`, or the text of an error.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.sampling import Sampler, SamplingResult
from opentelemetry.trace import Link, SpanContext, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from embedstream.messages.records import Outcome, Record

# The conventions give each type of operation a kind of span. `send` is not PRODUCER, because a result carries
# its input's `traceparent`, and not the context of our span.
_OPERATIONS = {
    "receive": ("receive", SpanKind.CLIENT),
    "embed": ("process", SpanKind.CONSUMER),
    "publish": ("send", SpanKind.CLIENT),
    "store": ("process", SpanKind.CONSUMER),
}
_MAX_HEADER_BYTES = 256
_PROPAGATOR = TraceContextTextMapPropagator()


class Destination(NamedTuple):
    system: str  # kafka or redis
    name: str  # the topic or stream
    group: str = ""


@functools.lru_cache(1 << 14)  # A worker links to the same message from three spans.
def _context_of(traceparent: bytes) -> SpanContext | None:
    extracted = _PROPAGATOR.extract({"traceparent": traceparent.decode(errors="replace")})
    context = trace.get_current_span(extracted).get_span_context()
    return context if context.is_valid else None


def split_batch(records: Iterable[Record], max_links: int) -> Iterator[tuple[list[SpanContext], int]]:
    """Yields the contexts that each of a batch's spans links to, and the number of messages in that span.

    The SDK drops links beyond `max_links`, so a large batch gets several spans. Sampled messages, unsampled
    messages and messages without a valid header never share a span, so the sampler can judge each kind.
    """
    headers = Counter(record.header(b"traceparent") for record in records)
    by_sampling: defaultdict[bool, list[tuple[SpanContext, int]]] = defaultdict(list)
    unlinked = 0
    for header, count in headers.items():
        if header and len(header) <= _MAX_HEADER_BYTES and (context := _context_of(header)):
            by_sampling[context.trace_flags.sampled].append((context, count))
        else:
            unlinked += count
    for linked in by_sampling.values():
        for start in range(0, len(linked), max_links):
            contexts, counts = zip(*linked[start : start + max_links], strict=True)
            yield list(contexts), sum(counts)
    if unlinked:
        yield [], unlinked


class _LinkSampler(Sampler):
    """Lets the configured sampler decide as if the span's first link were its parent.

    Otherwise the default sampler would record every batch, even if the producers sample few of their traces.
    """

    def __init__(self, configured: Sampler) -> None:
        self._configured = configured

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: SpanKind | None = None,
        attributes: Any = None,
        links: Sequence[Link] | None = None,
        trace_state: Any = None,
    ) -> SamplingResult:
        parent = trace.set_span_in_context(trace.NonRecordingSpan(links[0].context)) if links else Context()
        return self._configured.should_sample(parent, trace_id, name, kind, attributes, links)

    def get_description(self) -> str:
        return f"FirstLinkAsParent{{{self._configured.get_description()}}}"


class Tracer:
    def __init__(self, provider: TracerProvider) -> None:
        provider.sampler = _LinkSampler(provider.sampler)
        self._provider, self._tracer = provider, provider.get_tracer("embedstream")
        self._max_links = SpanLimits().max_links or 128

    def record(
        self, operation: str, at: Destination, records: Sequence[Record], start_ns: int, error: str = ""
    ) -> None:
        """Records an operation that began at `start_ns`, and has just ended. `error` names a type."""
        end_ns, (operation_type, kind) = time.time_ns(), _OPERATIONS[operation]
        attributes: dict[str, str | int] = {
            "messaging.system": at.system,
            "messaging.operation.name": operation,
            "messaging.operation.type": operation_type,
            "messaging.destination.name": at.name,
            **({"messaging.consumer.group.name": at.group} if at.group else {}),
            **({"error.type": error} if error else {}),
        }
        for contexts, count in split_batch(records, self._max_links):
            counted = {**attributes, "messaging.batch.message_count": count}
            first = [Link(context) for context in contexts[:1]]
            span = self._tracer.start_span(
                f"{operation} {at.name}", Context(), kind, counted, first, start_ns
            )
            if span.is_recording():
                for context in contexts[1:]:
                    span.add_link(context)
                if error:
                    span.set_status(StatusCode.ERROR)
            span.end(end_ns)

    @contextlib.contextmanager
    def storing(self, system: str, output: str, group: str, records: Sequence[Record]) -> Iterator[None]:
        """Records the `with` block as the span `store`."""
        at, start_ns = Destination(system, output, group), time.time_ns()
        try:
            yield
        except Exception as error:
            self.record("store", at, records, start_ns, type(error).__name__)
            raise
        self.record("store", at, records, start_ns)

    def for_worker(
        self, system: str, source: str, group: str, output: str, dead_letter: str
    ) -> "WorkerSpans":
        places = (
            Destination(system, source, group),
            Destination(system, output),
            Destination(system, dead_letter),
        )
        return WorkerSpans(self, *places)

    def shut_down(self, seconds: float) -> None:
        """Exports the last spans, and waits at most `seconds` for the collector."""
        thread = threading.Thread(target=self._provider.shutdown, name="last spans", daemon=True)
        thread.start()
        thread.join(seconds)


class WorkerSpans:
    """Times the stages of one pipeline.

    Records are regrouped between the stages, so a span starts when its earliest record entered the stage.
    """

    def __init__(
        self, tracer: Tracer, source: Destination, output: Destination, dead_letter: Destination
    ) -> None:
        self._tracer, self._input, self._output, self._dead_letter = tracer, source, output, dead_letter
        self._entered_ns: dict[Record, int] = {}

    def received(self, records: Sequence[Record], start_ns: int) -> None:
        self._tracer.record("receive", self._input, records, start_ns)

    def enter(self, records: Iterable[Record]) -> None:
        """Notes that the records have been handed to the engine, or to the broker."""
        now = time.time_ns()
        self._entered_ns.update((record, now) for record in records if not record.dropped)

    def embedded(self, records: Sequence[Record]) -> None:
        self._record("embed", self._input, records)
        self.enter(records)

    def committed(self, outcomes: Sequence[Outcome]) -> None:
        self._record("publish", self._output, [each.record for each in outcomes if each.outputs])
        self._record("publish", self._dead_letter, [each.record for each in outcomes if each.error])
        self.forget(each.record for each in outcomes)

    def forget(self, records: Iterable[Record]) -> None:
        for record in records:
            self._entered_ns.pop(record, None)

    def _record(self, operation: str, at: Destination, records: Sequence[Record]) -> None:
        if records:
            start_ns = min(map(self._entered_ns.get, records, itertools.repeat(time.time_ns())))
            self._tracer.record(operation, at, records, start_ns)
