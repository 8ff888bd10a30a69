"""Tracing, with the real OTLP exporters and a collector on loopback."""

import contextlib
import socket
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from embedstream.messages.records import Record
from embedstream.telemetry.spans import split_batch
from embedstream.telemetry.tracing import exporter_names
from tests.support.outside import Message

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
# Runs embedstream as if the extra were not installed.
WITHOUT_EXTRA = (
    *(sys.executable, "-c"),
    "import sys; sys.modules['opentelemetry'] = None; from embedstream.cli.main import main; main()",
)


def traceparent(number, sampled=True):
    return b"00-%032x-%016x-%02x" % (number, number, sampled)


class Collector:
    def __init__(self):
        self.requests = []

    def Export(self, request, context=None):
        self.requests.append(request)
        return otlp.ExportTraceServiceResponse()

    def by_name(self):
        spans = defaultdict(list)
        for resource in (each for request in self.requests for each in request.resource_spans):
            for span in (each for scope in resource.scope_spans for each in scope.spans):
                spans[span.name].append(span)
        return spans


@contextlib.contextmanager
def collecting(protocol):
    """Yields a collector, and the variables that send spans to it."""
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with contextlib.ExitStack() as stack:
        if protocol == "grpc":
            server = grpc.server(stack.enter_context(ThreadPoolExecutor(1)))
            otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            stack.callback(server.stop, 0)
        else:
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            stack.callback(server.shutdown)
            port = server.server_port
        yield collector, {ENDPOINT: f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}


def message_count(span):
    return next(
        each.value.int_value for each in span.attributes if each.key == "messaging.batch.message_count"
    )


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, []),
        ({"OTEL_SERVICE_NAME": "a", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "x", ENDPOINT: ""}, []),
        ({ENDPOINT: "x"}, ["otlp"]),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "x"}, ["otlp"]),
        ({"OTEL_TRACES_EXPORTER": "console, OTLP"}, ["console", "otlp"]),
        ({ENDPOINT: "x", "OTEL_TRACES_EXPORTER": "none"}, []),
        ({ENDPOINT: "x", "OTEL_SDK_DISABLED": "True"}, []),
    ],
)
def test_the_variables_that_turn_tracing_on(variables, expected):
    assert exporter_names(variables) == expected


@given(
    st.lists(st.tuples(st.integers(1, 30), st.booleans())),
    st.lists(
        st.none() | st.binary(max_size=60) | st.sampled_from([traceparent(0), traceparent(1) + b"-x" * 400])
    ),
    st.integers(1, 8),
)
def test_each_valid_header_gets_one_link_and_each_message_is_counted_once(valid, malformed, max_links):
    headers = [*malformed, *(traceparent(*each) for each in valid)]
    records = [Record("t/0/0", None, b"", [(b"traceparent", each)], 0, 0) for each in headers]
    spans = list(split_batch(records, max_links))
    linked = [[(each.trace_id, each.trace_flags.sampled) for each in contexts] for contexts, _ in spans]
    assert sorted(each for links in linked for each in links) == sorted(set(valid))
    assert all(len(links) <= max_links and len({sampled for _, sampled in links}) <= 1 for links in linked)
    assert sum(count for _, count in spans) == len(records)
    assert sum(count for contexts, count in spans if not contexts) == len(malformed)


@pytest.mark.parametrize(
    ("outside", "protocol", "processes"),
    [
        ("redis", "http/protobuf", 1),
        pytest.param("kafka", "grpc", 2, marks=pytest.mark.long),
    ],
    indirect=["outside"],
)
def test_each_stage_links_to_each_sampled_message_and_reveals_nothing(
    outside, protocol, processes, names, tiny_model, postgres_store, start_worker
):
    sampled = list(range(1, 301))  # more than one span may link to
    headers = [*map(traceparent, sampled), traceparent(400, sampled=False), b"\xff private"]
    messages = [
        Message(b"private-%d" % n, b"private text", [(b"traceparent", header), (b"tracestate", b"a=private")])
        for n, header in enumerate(headers)
    ]
    outside.create(names.input, partitions=2)
    outside.send(names.input, [*messages, Message(b"private", b"{", [(b"traceparent", traceparent(500))])])
    with collecting(protocol) as (collector, env):
        flags = ["--broker", outside.url, "--output", names.output, "--drain"]
        worker_flags = [
            "--input",
            names.input,
            "--model",
            tiny_model,
            "--include-text",
            "--processes",
            processes,
        ]
        worker = start_worker(*flags, *worker_flags, env=env)
        assert worker.wait() == 0, worker.log
        sink = start_worker(*flags, *postgres_store.flags, command="sink", env=env)
        assert sink.wait() == 0, sink.log

    found = {
        name: (
            sorted(int.from_bytes(link.trace_id) for span in spans for link in span.links),
            sum(map(message_count, spans)),
        )
        for name, spans in collector.by_name().items()
    }
    assert found == {
        f"receive {names.input}": ([*sampled, 500], 302),
        f"embed {names.input}": (sampled, 301),
        f"publish {names.output}": (sampled, 301),
        f"publish {names.dead_letter}": ([500], 1),
        f"store {names.output}": (sampled, 301),
    }
    assert not any(b"private" in request.SerializeToString() for request in collector.requests)
    assert 'string_value: "embedstream"' in str(collector.requests[0].resource_spans[0].resource)


@pytest.fixture
def drain(redis_outside, names, tiny_model, start_worker):
    def run(env, **options):
        redis_outside.send(names.input, [Message(b"%d" % n, b"a text") for n in range(20)])
        flags = ["--broker", redis_outside.url, *names.flags, "--model", tiny_model, "--drain"]
        worker = start_worker(*flags, env=env, **options)
        assert (worker.wait(), len(redis_outside.read(names.output))) == (0, 20), worker.log
        return worker.log

    return run


def test_a_collector_that_never_answers_holds_nothing_up_and_its_secrets_stay_hidden(drain):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        log = drain(
            {
                ENDPOINT: f"http://127.0.0.1:{silent.getsockname()[1]}",
                "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",  # longer than the test may take
                "OTEL_EXPORTER_OTLP_HEADERS": "Bearer hunter2",  # malformed, so the library quotes it
                "OTEL_BSP_SCHEDULE_DELAY": "1",
            }
        )
    assert (log.count("Spans may be lost"), "hunter2" in log) == (1, False)


def test_a_missing_extra_is_only_a_warning(drain):
    assert "pip install 'embedstream[otel]'" in drain(
        {"OTEL_TRACES_EXPORTER": "console"}, launcher=WITHOUT_EXTRA
    )


@pytest.mark.long
def test_a_wrong_variable_is_only_a_warning(drain):
    assert "No exporter named 'typo'" in drain({"OTEL_TRACES_EXPORTER": "typo"})


def test_nothing_is_imported_while_tracing_is_off(drain):
    log = drain({"PYTHONPROFILEIMPORTTIME": "1"})
    assert "embedstream.telemetry.tracing" in log
    # redis-py imports OpenTelemetry's metrics for itself, if they are installed.
    assert not any(
        name in log for name in ("telemetry.span", "opentelemetry.sdk.trace", "opentelemetry.exporter")
    )
