"""Messages a second for all but the forward pass: short texts in, MessagePack out."""

import contextlib
import itertools

from benchmarks.workers import CONSTANT_MODEL, WholeWorker

_MESSAGES = 40_000
_ROUNDS = 3


def measure(bench):
    queries = (f"{query} {lap}" for lap in itertools.count() for query in bench.corpus["queries"])
    count = bench.scaled(_MESSAGES)
    rates = {outside.kind: [] for outside in bench.brokers}
    with contextlib.ExitStack() as stack:
        workers = {}
        for outside in bench.brokers:
            flags = ["--output-format", "msgpack"]
            worker = WholeWorker(outside, bench.models[0], *flags, launcher=CONSTANT_MODEL)
            workers[outside.kind] = stack.enter_context(contextlib.closing(worker))
            worker.embed(list(itertools.islice(queries, count // 2)))  # warms the broker's code up
        for _ in range(min(bench.rounds, _ROUNDS)):
            texts = list(itertools.islice(queries, count))
            for kind, worker in workers.items():
                rates[kind].append(count / worker.embed(texts)[0])
                bench.say(f"Constant model, {kind}: {rates[kind][-1]:.0f}")
    return {"messages": count, "rates": rates}
