"""The entry point of a worker under a fault test: it patches the worker, and then calls the real `main`.

The patches wrap the worker's methods, so the worker's own code needs no test hooks. They let the harness see
when a worker is busy, and keep it busy for long enough to be hit. Environment variables control them:

- `FAULT_GAUGE` (required): a file in which the worker keeps its counts of in-flight and committed messages.
  The file is memory-mapped, so it can be read even when the worker is frozen or has been killed.
- `FAULT_TEXT_SECONDS`: the time that a forward pass sleeps for each text.
- `FAULT_BATCH_SECONDS`: the longest that one forward pass sleeps, so that a large backlog drains quickly.
- `FAULT_POISON_TOKENS`: a text with at least this many tokens kills the process, as a poison message would.
- `FAULT_COMMIT_FIRST`: a broker URL and an output name, separated by a space. It injects a bug that loses
  results in a crash, to show that the checker notices the loss.
"""

import dataclasses
import logging
import mmap
import os
import signal
import struct
import threading
import time

from embedstream.brokers.in_flight import InFlight
from embedstream.cli.main import main
from embedstream.engine.core import Engine
from embedstream.telemetry import metrics
from embedstream.worker.pipeline import Pipeline

GAUGE = struct.Struct("qq")  # messages in flight, and committed so far
TEXT_SECONDS = float(os.environ.get("FAULT_TEXT_SECONDS", 0.0005))
BATCH_SECONDS = float(os.environ.get("FAULT_BATCH_SECONDS", "inf"))
UNPUBLISHED_RESULTS = 20


def after(owner, name, action):
    """Patches the method `name` of the class `owner`, so that `action` runs after each call."""
    original = getattr(owner, name)

    def both(self, *arguments, **named):
        original(self, *arguments, **named)
        action(self, *arguments)

    setattr(owner, name, both)


def report_progress(path):
    """Keeps the gauge file current, so that the harness can pick a worker that has messages in flight."""
    with open(path, "r+b") as file:
        gauge = mmap.mmap(file.fileno(), GAUGE.size)

    def show(count=None, committed=0):
        shown, total = GAUGE.unpack(gauge)
        GAUGE.pack_into(gauge, 0, shown if count is None else count, total + committed)

    after(InFlight, "take", lambda in_flight, _: show(in_flight.count))
    after(InFlight, "_release", lambda in_flight, _: show(in_flight.count))
    after(Pipeline, "committed", lambda _, outcomes: show(committed=len(outcomes)))


def report_cache_hits():
    """Logs the first hit of the vector cache, so that a test can tell that its faults met a cache in use."""
    count = metrics.CACHE_HITS.inc

    def count_and_log(hits):
        metrics.CACHE_HITS.inc = count
        count(hits)
        logging.getLogger("embedstream").info("A cache hit", extra={"fields": {"event": "cache_hit"}})

    metrics.CACHE_HITS.inc = count_and_log


def slow_the_model(poison_tokens):
    """Adds a sleep to each forward pass, since a fault would seldom hit the tiny model while it runs."""
    from embedstream import backends

    load_backend, serving = backends.load_backend, threading.Event()

    def load(settings):
        model, backend, fingerprint = load_backend(settings)
        forward = backend.forward

        def slow_forward(batch):
            if serving.is_set():
                if any(len(tokens.ids) >= poison_tokens for tokens in batch):
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(min(TEXT_SECONDS * len(batch), BATCH_SECONDS))
            return forward(batch)

        backend.forward = slow_forward
        return model, backend, fingerprint

    backends.load_backend = load
    after(Engine, "start", lambda *_: serving.set())


def commit_first(url, output):
    """Injects the bug that the checker must catch: the input is committed before its result is published."""
    from tests.support.kafka_outside import KafkaOutside
    from tests.support.outside import Message
    from tests.support.redis_server import RedisOutside

    outside = RedisOutside(url) if url.startswith("redis") else KafkaOutside(url.removeprefix("kafka://"))
    withheld, late = {}, []

    def withhold(pipeline, *_):
        complete = pipeline._broker.complete

        def complete_without_results(outcomes):
            withheld.update({outcome.record: outcome.outputs for outcome in outcomes})
            complete([dataclasses.replace(outcome, outputs=()) for outcome in outcomes])

        pipeline._broker.complete = complete_without_results

    def publish_later(_, outcomes):
        outputs = [output for outcome in outcomes for output in withheld.pop(outcome.record)]
        late.extend(Message(key.encode(), value) for key, value in outputs)
        if len(late) > 2 * UNPUBLISHED_RESULTS:
            outside.send(output, late[:-UNPUBLISHED_RESULTS])
            del late[:-UNPUBLISHED_RESULTS]

    def publish_the_rest(status, leave=os._exit):
        outside.send(output, late)
        leave(status)

    after(Pipeline, "__init__", withhold)
    after(Pipeline, "committed", publish_later)
    os._exit = publish_the_rest  # a clean exit publishes everything, so only a crash loses results


if __name__ == "__main__":
    report_progress(os.environ["FAULT_GAUGE"])
    report_cache_hits()
    slow_the_model(float(os.environ.get("FAULT_POISON_TOKENS", "inf")))
    if "FAULT_COMMIT_FIRST" in os.environ:
        commit_first(*os.environ["FAULT_COMMIT_FIRST"].split())
    main()
