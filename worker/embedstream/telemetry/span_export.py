"""Sets up OpenTelemetry's SDK from the OTEL_ variables. The SDK exports spans from a thread of its own."""

import logging
import os
import re
from importlib.metadata import entry_points, version
from urllib.parse import unquote

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from embedstream.retry import WarningLimiter
from embedstream.telemetry.logs import hide_secrets

log = logging.getLogger(__name__)

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
# Each of our spans can have 128 links. With the SDK's default sizes, which are four times these, the queue
# could take over 100 MB while the collector is away.
_QUEUE_SPANS, _EXPORT_SPANS = 512, 128
_WARN_EVERY_SECONDS = 60


def make_provider(exporter_names: list[str]) -> TracerProvider:
    library_log = logging.getLogger("opentelemetry")
    library_log.handlers, library_log.propagate = [_LibraryWarnings(logging.WARNING)], False
    resource = Resource({"service.version": version("embedstream")}).merge(Resource.create())
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "embedstream"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    is_sized = any(os.environ.get(f"OTEL_BSP_MAX_{each}_SIZE") for each in ("QUEUE", "EXPORT_BATCH"))
    queue, batch = (None, None) if is_sized else (_QUEUE_SPANS, _EXPORT_SPANS)
    for exporter in [_make_exporter(name) for name in exporter_names]:
        provider.add_span_processor(BatchSpanProcessor(exporter, queue, max_export_batch_size=batch))
    return provider


def _make_exporter(name: str) -> SpanExporter:
    if name == "otlp":
        variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf").strip()
        if protocol not in _OTLP_EXPORTERS:
            raise ValueError(f"The OTLP protocol is {protocol!r}, but must be http/protobuf or grpc.")
        name = _OTLP_EXPORTERS[protocol]
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = found.load()()
        return exporter
    raise ValueError(f"No exporter named {name!r} is installed.")


class _LibraryWarnings(logging.Handler):
    """Passes OpenTelemetry's warnings on to our log, at most one a minute.

    The library warns of each retry and of each dropped span. It also quotes its endpoint, and any header that
    it cannot parse, and either can hold a secret.
    """

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._limiter = WarningLimiter(_WARN_EVERY_SECONDS)
        self._secrets: list[str] = []
        for prefix in ("OTEL_EXPORTER_OTLP_", "OTEL_EXPORTER_OTLP_TRACES_"):
            headers = os.environ.get(f"{prefix}HEADERS", "").split(",")
            found = [header.split("=", 1)[-1].strip() for header in headers]
            for login, query in re.findall(r"//(.*)@|\?(.*)", os.environ.get(f"{prefix}ENDPOINT", "")):
                found += [login, query]
            self._secrets += [*found, *map(unquote, found)]

    def emit(self, record: logging.LogRecord) -> None:
        if self._limiter.should_warn():
            log.warning("Spans may be lost: %s", hide_secrets(record.getMessage(), self._secrets))
