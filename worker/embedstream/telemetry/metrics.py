"""Declares every metric. Each label takes its values from a fixed list, which bounds the number of series."""

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from embedstream.errors import Reason
from embedstream.messages.records import Kind
from embedstream.telemetry.histogram import WeightedHistogram
from embedstream.telemetry.streams import ROLE, STREAM, PerRole, PerStream, labelled

M = TypeVar("M")
LABEL_NAMES: dict[object, tuple[str, ...]] = {}  # docs/metrics.md is generated from this.
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

STAGES = ("decode", "tokenize", "forward", "encode", "publish")
RUNGS = ("alone", "safe_path", "reload")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


def _declare(kind: Callable[..., M], name: str, meaning: str, labels: tuple[str, ...], **options: Any) -> M:
    metric = kind(f"embedstream_{name}", meaning, labels, registry=REGISTRY, **options)
    LABEL_NAMES[metric] = labels
    return metric


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return _declare(Counter, f"{name}_total", meaning, labels)


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return _declare(Gauge, name, meaning, labels)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return _declare(Histogram, name, meaning, labels, buckets=buckets)


def _timing(name: str, meaning: str, *labels: str) -> Histogram:
    return _histogram(name, meaning, _SECONDS, *labels)


def _weighted_timing(name: str, meaning: str, *labels: str) -> WeightedHistogram:
    return _declare(WeightedHistogram, name, meaning, labels, buckets=_SECONDS)


MESSAGES = PerStream(
    _counter,
    "messages",
    "Messages committed, by outcome. In a sink, the outcome 'stored' takes the place of 'embedded'",
    "outcome",
)
DEAD_LETTERS = PerStream(_counter, "dead_letters", "Dead letters committed, by reason", "reason")
TOKENS = PerStream(_counter, "tokens", "Tokens in the committed texts, including prompts and special tokens")
TRUNCATIONS = PerStream(_counter, "truncations", "Texts that were truncated to the maximum number of tokens")
COMPUTED_TOKENS = _counter("computed_tokens", "Tokens that went through the model, padding included")
PADDING_TOKENS = _counter("padding_tokens", "Padding tokens that went through the model")
CACHE_HITS = _counter("vector_cache_hits", "Texts and chunks whose vector came from the vector cache")
CACHE_MISSES = _counter("vector_cache_misses", "Texts and chunks that the vector cache did not hold")
CACHE_ERRORS = _counter(
    "vector_cache_errors", "Damaged entries, and reads or writes of the vector cache that failed or timed out"
)
GUARD_RESCUES = _counter(
    "guard_rescues",
    "Bad vectors that a retry fixed, by the kind of retry: the text in a batch of its own (alone), on "
    "the slower and more precise path (safe_path), or after reloading the model (reload)",
    "rung",
)
REBALANCES = PerStream(
    _counter,
    "rebalances",
    "Kafka partition assignments, and takeovers from an unresponsive Redis worker or sink",
)
LOST_INPUT = PerStream(
    _counter,
    "lost_input",
    "Input messages that retention or trimming removed before they were committed; for a sink, results "
    "that were removed before it read them",
)
KEY_ID_MISMATCHES = PerStream(
    _counter,
    "untied_keys",
    "Messages whose key is unreadable or does not match their document id, so that a tombstone with the "
    "same key would not delete the document",
)
SUPERSEDED = PerStream(
    _counter,
    "superseded",
    "Updates and deletes that were skipped because a newer version of their document had arrived first",
)
FORWARDED = PerStream(
    _counter, "forwarded", "Kafka: input messages that were forwarded to their document's home partition"
)
WITHDRAWN = PerStream(
    _counter,
    "withdrawn",
    "Tracked documents that were deleted from the output because their new version became a dead letter",
)
BROKER_ERRORS = PerStream(_counter, "broker_errors", "Broker errors that were retried")
THROTTLED_SECONDS = PerStream(
    _counter,
    "throttled_seconds",
    "Kafka: seconds spent waiting because a broker quota throttled the client, by kind of quota",
    "quota",
)
REGISTRY_ERRORS = PerStream(_counter, "registry_errors", "Schema Registry errors that were retried")
STORE_ERRORS = PerStream(_counter, "store_errors", "Sink: store errors that were retried")
ALTERED_ROWS = PerStream(
    _counter, "altered_rows", "Sink: rows that had to be altered before the store would accept them"
)
REFUSED_ROWS = PerStream(
    _counter,
    "refused_rows",
    "Sink: rows that were left out because a column or constraint of the table refused them",
)
REQUESTS = _counter("requests", "Server: HTTP requests answered, by route and status", "route", "status")

LAG = PerStream(
    _gauge,
    "lag_messages",
    "Input messages that the consumer group has not committed. Every worker reports the whole group's "
    "lag, so do not sum over workers",
)
FRESHNESS = PerStream(
    _gauge,
    "freshness_seconds",
    "Age of the oldest change that is in the input and not yet in the store, or 0 if none is waiting. "
    "Workers and sinks all report it, so take the maximum",
)
IN_FLIGHT_MESSAGES = PerStream(
    _gauge, "in_flight_messages", "Messages that are fetched but not yet committed"
)
IN_FLIGHT_BYTES = PerStream(
    _gauge, "in_flight_bytes", "Size of the messages in flight and of their expected results, in bytes"
)
READY = PerRole(
    _gauge,
    "ready",
    "1 while the process is ready, and 0 while it is starting, stopping, or waiting for the broker, the "
    "Schema Registry or the store. A sink that lacks only its index reports 1",
)
INDEX_MISSING = PerStream(
    _gauge,
    "index_missing",
    "Sink: 1 while the vector index waits for the first fill, is being built, or has failed to build",
)
ROLES = _gauge("role_info", "1 for each role that the process runs: worker, sink or server", "role")
SWITCH_FAILING = _gauge(
    "switch_failing",
    "Server: 1 while it cannot change to the collection or the model that --collection now stands for",
)
SAFE_PATH = _gauge(
    "safe_path",
    "1 while the worker runs every batch on its slower and more precise path, because the fast path "
    "gave too many bad vectors",
)
BATCH_BUDGET = _gauge(
    "batch_budget_tokens",
    "Current limit on the tokens in a forward pass. The worker lowers it after running out of memory",
)
MODEL = _gauge(
    "model_info",
    "Always 1. The labels describe the model in use",
    "model",
    "fingerprint",
    "backend",
    "device",
    "dtype",
)

BATCH_TEXTS = _histogram("batch_texts", "Texts in each forward pass", tuple(2.0**n for n in range(13)))
BATCH_TOKENS = _histogram("batch_tokens", "Tokens in each forward pass", tuple(2.0**n for n in range(4, 18)))
STAGE_SECONDS = _timing(
    "stage_seconds", "Seconds that a stage of the pipeline takes for one batch of messages", "stage"
)
LATENCY_SECONDS = PerStream(
    _weighted_timing,
    "latency_seconds",
    "Seconds from when a message was produced until its result was published",
)
END_TO_END_SECONDS = PerStream(
    _weighted_timing,
    "end_to_end_seconds",
    "Sink: seconds from an input message's timestamp until its row was stored or deleted",
)
REQUEST_SECONDS = _timing("request_seconds", "Server: seconds taken to answer a request, by route", "route")


def split_by_stream(streams: list[str]) -> None:
    """Adds the label `stream` to each per-stream metric. Call this before anything is counted."""
    _split([STREAM], [("", stream) for stream in streams])


def split_by_role(streams: list[str]) -> None:
    """Adds the label `role` for `up`, and `stream` too if there are several streams.

    Each role then has the series that it would have as a separate process. The server belongs to no stream.
    """
    owners = [*itertools.product(("worker", "sink"), streams), ("server", "")]
    _split([ROLE, STREAM] if len(streams) > 1 else [ROLE], owners)


def _split(variables: list[ContextVar[str]], owners: list[tuple[str, str]]) -> None:
    """`owners` holds the role and the stream of each part of the process that has series of its own."""
    for metric in _splittable():
        metric.split(REGISTRY.unregister, variables)
    for role, stream in owners:
        with labelled(ROLE, role), labelled(STREAM, stream):
            _start_at_zero()


def _splittable() -> list[PerRole]:
    return [metric for metric in globals().values() if isinstance(metric, PerRole)]


def _start_at_zero() -> None:
    """Creates the labelled series in advance, with the value 0.

    Otherwise a series would first appear with the value 1, and Prometheus's increase() would miss that first
    event.
    """
    for metric in _splittable():
        if not metric.has_labels:
            metric.labels()
    for kind in Kind:
        MESSAGES.labels(kind)
    for reason in Reason:
        DEAD_LETTERS.labels(reason)
    for rung in RUNGS:
        GUARD_RESCUES.labels(rung)
    for stage in STAGES:
        STAGE_SECONDS.labels(stage)


_start_at_zero()
