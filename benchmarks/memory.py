"""Checks that a worker's peak memory depends on its limits and not on its input. Needs Linux's /proc.

Each case runs with a small and a large input. The exit status is 1 if the peak grows too much, or is too
high. The forward pass returns a constant, so that the worker holds as many messages as it ever would.
"""

import argparse
import contextlib
import itertools
import json
import re
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.sink import draining, make_rows
from benchmarks.workers import CONSTANT_MODEL
from embedstream.config.settings import DEFAULT_MODEL
from embedstream.demo.server import PrivateRedis
from embedstream.messages.records import MAX_MESSAGE_BYTES
from tests.support.kafka_cluster import KafkaCluster
from tests.support.kafka_outside import KafkaOutside
from tests.support.outside import Message
from tests.support.postgres_server import PostgresServer
from tests.support.redis_server import RedisOutside
from tests.support.stores import PostgresOutside
from tests.support.worker import Worker

PARTITIONS = 4
MAX_MIB = 700
MAX_GROWTH = 1.1
# The number of 8 MiB messages held at the peak varies by a few, which is a tenth of the worker's memory.
MAX_GROWTH_WHEN_LARGE = 1.25
STALL_SECONDS = 15
TIMEOUT_SECONDS = 900
CHUNKED = ("--overlong", "chunk", "--vector-cache", "none")
SENTENCE = "The harbour master keeps a careful record of every ship that comes in. "  # 14 tokens


def message(number, headers=(), **fields):
    text = f"Message {number} is about as long as a question that someone might ask."
    return Message(b"%d" % number, json.dumps({"id": number, "text": text} | fields).encode(), headers)


def short(count):
    return map(message, range(count))


def large(count):
    """Returns messages that alternate between a large text and large metadata, which makes a large result."""
    filling = "word " * ((MAX_MESSAGE_BYTES - 20_000) // 5)
    return (message(n, **{"text" if n % 2 else "metadata": filling}) for n in range(count))


def long_words(kilobytes):
    return (message(n, text="a" * 1000 * kilobytes) for n in range(4))


def anonymous(count):
    return (Message(None, b"Message %d has neither an id nor a key." % n) for n in range(count))


def heavy_documents(count):
    return (message(n, text=SENTENCE * 3600, metadata="m" * 100_000) for n in range(count))


def baggage(chunks):
    return [message(0, [(b"baggage", b"b" * 500_000)], text=SENTENCE * 18 * chunks)]


def padded(count, size):
    return (message(n, unused="p" * size) for n in range(count))


@dataclass(frozen=True)
class Case:
    """`messages` and `partitions` are functions of the size, which is tried small and then large."""

    messages: Callable | None  # None measures a sink instead of a worker
    sizes: tuple
    stalled: bool = False
    max_growth: float = MAX_GROWTH
    flags: tuple = ()
    partitions: Callable = lambda size: PARTITIONS
    producer: dict = field(default_factory=dict)  # a Kafka producer's options; Redis skips such a case


_ONE_BATCH = {
    "compression_type": "zstd",
    "batch_size": 10**9,
    "message_max_bytes": 10**9,
    "linger_ms": 60_000,
    "queue_buffering_max_messages": 0,
}
CASES = {
    "short messages": Case(short, (20_000, 200_000)),
    "short messages, output stalled": Case(short, (20_000, 200_000), stalled=True),
    "short messages with no id, chunked": Case(anonymous, (20_000, 200_000), flags=CHUNKED),
    "8 MiB messages": Case(large, (30, 120), max_growth=MAX_GROWTH_WHEN_LARGE),
    "8 MiB messages, output stalled": Case(large, (30, 120), True, MAX_GROWTH_WHEN_LARGE),
    # Even the larger input is within the limit on bytes in flight, so the worker holds all of it.
    "kB in a word": Case(long_words, (800, 8000), max_growth=1.6),
    "documents of 200 chunks and 100 kB of metadata, output stalled": Case(
        heavy_documents, (50, 500), True, MAX_GROWTH_WHEN_LARGE, CHUNKED
    ),
    "chunks of a document with a 500 kB header": Case(baggage, (200, 2000), flags=CHUNKED),
    "results for a sink into PostgreSQL": Case(None, (5000, 50_000)),
    "MB in one zstd batch": Case(
        lambda size: padded(size, 10**6),
        (90, 900),
        max_growth=MAX_GROWTH_WHEN_LARGE,
        partitions=lambda size: 1,
        producer=_ONE_BATCH,
    ),
    "partitions, each with a compressed batch of 1 MB": Case(
        lambda size: padded(size * 250, 4000),
        (50, 500),
        max_growth=MAX_GROWTH_WHEN_LARGE,
        partitions=lambda size: size,
        producer=_ONE_BATCH,
    ),
}


@contextlib.contextmanager
def redis_broker(stalled):
    with PrivateRedis() as server:
        outside = RedisOutside(server.url)
        yield outside, outside.create, lambda: stalled and outside.client.config_set("maxmemory", 1)


@contextlib.contextmanager
def kafka_broker(stalled):
    """Stalls the output by stopping one of the three replicas that `min.insync.replicas` requires."""
    nodes = 3 if stalled else 1
    limits = {"message.max.bytes": 2 * MAX_MESSAGE_BYTES, "replica.fetch.max.bytes": 2 * MAX_MESSAGE_BYTES}
    with tempfile.TemporaryDirectory() as folder, KafkaCluster(folder, nodes, properties=limits) as cluster:
        outside = KafkaOutside(cluster.servers)

        def create(name, partitions):
            strict = {"min.insync.replicas": str(nodes)} if name.startswith("vectors") else {}
            outside.create(name, partitions, strict)

        yield outside, create, lambda: stalled and cluster.stop(nodes - 1)


BROKERS = {"redis": redis_broker, "kafka": kafka_broker}


def send(outside, name, case, size):
    """Sends the case's messages, and returns their number."""
    messages = list(case.messages(size))
    if case.producer:
        outside.send(name, messages, outside.producer(**case.producer), flush_every=len(messages))
    else:
        step = max(1, len(messages) // 40)
        for start in range(0, len(messages), step):
            outside.send(name, messages[start : start + step])
    return len(messages)


def peak_mib(broker, model, case, size):
    texts, vectors = (f"{name}-{uuid.uuid4().hex[:8]}" for name in ("texts", "vectors"))
    if case.messages is None:
        return sink_peak_mib(broker, size)
    with broker(case.stalled) as (outside, create, stall):
        create(texts, case.partitions(size))
        create(vectors, PARTITIONS)
        flags = [
            "--broker",
            outside.url,
            "--input",
            texts,
            "--output",
            vectors,
            "--model",
            model,
            *case.flags,
        ]
        worker = Worker(*flags, "--session-timeout", TIMEOUT_SECONDS, launcher=CONSTANT_MODEL, metrics=True)
        try:
            worker.until(lambda: worker.get("/readyz")[0] == 200, TIMEOUT_SECONDS)
            worker.process.send_signal(signal.SIGSTOP)
            count = send(outside, texts, case, size)
            stall()
            worker.process.send_signal(signal.SIGCONT)

            def ended():
                return worker.metric("embedstream_messages_total")

            if case.stalled:
                time.sleep(STALL_SECONDS)
                assert (ended(), worker.process.poll()) == (0, None), (
                    f"the worker was not stalled:\n{worker.log}"
                )
                assert worker.metric("embedstream_in_flight_messages"), (
                    f"the worker fetched nothing:\n{worker.log}"
                )
            else:
                worker.until(lambda: time.sleep(0.5) or ended() >= count, TIMEOUT_SECONDS)
            return peak_of(worker)
        finally:
            worker.kill()


def sink_peak_mib(broker, size):
    with broker(False) as (outside, *_), PostgresServer() as server:
        rows = itertools.islice(make_rows([SENTENCE * 10]), size)
        with draining(outside, PostgresOutside(server.url, "rows"), rows) as (_, sink, _):
            return peak_of(sink)


def peak_of(worker):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.process.pid}/status").read_text())[1]) / 1024


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--brokers", nargs="+", choices=BROKERS, default=list(BROKERS))
    parser.add_argument("--cases", default="", help="run only the cases whose name contains this text")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that servers and workers are stopped

    print("| Broker | Case | Sizes | Peak, MiB | Ratio |\n|---|---|---|---|---|")
    missed = []
    for name in arguments.brokers:
        for title, case in CASES.items():
            if arguments.cases not in title or (case.producer and name != "kafka"):
                continue
            small, big = (peak_mib(BROKERS[name], arguments.model, case, size) for size in case.sizes)
            cells = [name.title(), title, "{:,} and {:,}".format(*case.sizes), f"{small:.0f} and {big:.0f}"]
            print("|", " | ".join([*cells, f"{big / small:.2f}"]), "|", flush=True)
            if big / small > case.max_growth:
                missed.append(f"{name}, {title}: the peak grew by more than {case.max_growth - 1:.0%}")
            if max(small, big) > MAX_MIB:
                missed.append(f"{name}, {title}: the peak is over {MAX_MIB} MiB")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
