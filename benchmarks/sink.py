"""Compares a sink's rate with the store's own bulk load of the same rows, until both have their index."""

import contextlib
import itertools
import json
import signal
import time
import uuid

import numpy as np
import psycopg
import redis
from pgvector.psycopg import register_vector

from benchmarks.links import PARTITIONS
from embedstream.config.settings import DEFAULT_MODEL
from embedstream.engine.jobs import Embedding
from embedstream.messages.encode import CONTENT_TYPES, Encoder
from embedstream.messages.types import Document
from embedstream.stores.base import Checkpoint
from tests.support.outside import Message
from tests.support.postgres_server import PostgresServer
from tests.support.results import FINGERPRINT
from tests.support.stores import PostgresOutside, VectorSetOutside, redis_8
from tests.support.worker import Worker

DIMENSIONS = 384
_ROWS = {"PostgreSQL": 20_000, "Redis": 4000}
# With the memory given, both builds of the index have the same settings.
_POSTGRES_SETTINGS = ("fsync=on", "maintenance_work_mem=64MB")
_ROUNDS = 3
_TOPICS = 50
_ENCODER = Encoder("json", DEFAULT_MODEL, FINGERPRINT, chunked=True)


def measure(bench):
    stores = {"PostgreSQL": (PostgresServer(*_POSTGRES_SETTINGS), PostgresOutside, _copy)}
    stores["Redis"] = (redis_8(), VectorSetOutside, _pipeline)
    counts, rates = {name: bench.scaled(count) for name, count in _ROWS.items()}, {}
    for name, (server, view, bulk_load) in stores.items():
        rows = list(itertools.islice(make_rows(bench.corpus["mixed"]), counts[name]))
        rates[name] = found = {kind: [] for kind in ("bulk", *(outside.kind for outside in bench.brokers))}
        with server:
            for _ in range(min(bench.rounds, _ROUNDS)):
                with fresh(view, server) as store:
                    started = time.perf_counter()
                    bulk_load(store, rows)
                    found["bulk"].append(len(rows) / (time.perf_counter() - started))
                for outside in bench.brokers:
                    with fresh(view, server) as store, draining(outside, store, rows) as (seconds, *_):
                        found[outside.kind].append(len(rows) / seconds)
                bench.say(f"Sink, {name}: { ({kind: round(each[-1]) for kind, each in found.items()}) }")
    return {"rows": counts, "rates": rates}


def make_rows(texts, dimensions=DIMENSIONS):
    """Yields an id, a text, metadata and a vector for each row. The vectors cluster, as real vectors do."""
    random = np.random.default_rng(0)
    topics = random.normal(size=(_TOPICS, dimensions))
    for number, text in enumerate(itertools.cycle(texts)):
        vector = topics[number % _TOPICS] + random.normal(size=dimensions)
        metadata = {"tenant": number % 7, "lang": "en"}
        yield f"doc-{number}", text, metadata, (vector / np.linalg.norm(vector)).astype(np.float32)


@contextlib.contextmanager
def draining(outside, store, rows):
    """Yields the seconds that a sink takes to store and index a backlog of rows, the sink, and the output."""
    outside.create(output := f"vectors-{uuid.uuid4().hex[:8]}", PARTITIONS)
    sink = Worker("--broker", outside.url, "--output", output, *store.flags, command="sink", metrics=True)
    try:
        sink.until(lambda: sink.get("/readyz")[0] == 200)
        sink.process.send_signal(signal.SIGSTOP)
        count, rows = 0, iter(rows)
        while batch := list(itertools.islice(rows, 2000)):
            outside.send(output, [_result(outside, *each) for each in enumerate(batch, count)])
            count += len(batch)
        started = time.perf_counter()
        sink.process.send_signal(signal.SIGCONT)

        def is_ready():
            return sink.get("/readyz")[0] == 200

        # Rendering the metrics takes the sink's time, so we ask for them only while the sink is ready.
        sink.until(
            lambda: is_ready() and sink.metric("embedstream_messages_total", outcome="stored") == count, 900
        )
        sink.until(is_ready, 900)
        yield time.perf_counter() - started, sink, output
    finally:
        sink.kill()
        outside.delete(output)


@contextlib.contextmanager
def fresh(view, server):
    yield (store := view(server.url, "rows"))
    store.remove()


def _result(outside, number, row):
    """Returns the record that a worker publishes for a document of one chunk."""
    name, text, metadata, vector = row
    now_ms = time.time_ns() // 1_000_000
    position = (
        f"{number % PARTITIONS}/{number // PARTITIONS}" if outside.kind == "kafka" else f"{now_ms}-{number}"
    )
    document, embedding = Document(name, text, metadata=metadata), Embedding(vector, 3, end=len(text))
    [(key, data)] = _ENCODER.encode(document, [embedding], f"texts/{position}", now_ms)
    return Message(
        key.encode(),
        data,
        [(b"content-type", CONTENT_TYPES["json"].encode())] if outside.kind == "kafka" else (),
    )


def _copy(store, rows):
    """Loads the rows with binary COPY, which cannot update or delete, and then builds the index."""
    with store.ours() as ours:
        ours.create(Checkpoint("bench", FINGERPRINT, DIMENSIONS, "bench.0"))
    with psycopg.connect(store.url) as connection:
        register_vector(connection)
        with connection.cursor().copy("COPY rows FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["text", "text", "int4", "text", "jsonb", "vector"])
            for name, text, metadata, vector in rows:
                copy.write_row([f"{name}#0", name, 0, text, metadata, vector])
        connection.execute("CREATE INDEX ON rows USING hnsw (embedding vector_cosine_ops)")


def _pipeline(store, rows):
    with redis.Redis.from_url(store.url, protocol=2, socket_timeout=600) as client:
        pipeline = client.pipeline(transaction=False)
        for name, text, metadata, vector in rows:
            payload = json.dumps({"document_id": name, "chunk": 0, "text": text, "metadata": metadata})
            pipeline.execute_command(
                "VADD", "rows", "FP32", vector.tobytes(), f"{name}#0", "NOQUANT", "SETATTR", payload
            )
            if len(pipeline) == 1000:
                pipeline.execute()
        pipeline.execute()
