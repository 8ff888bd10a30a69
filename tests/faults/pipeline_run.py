"""The fault harness for a whole pipeline: a source, workers, a broker, sinks and a store.

`PipelineRun` adds sinks to `FaultRun`, with faults on the sinks and their store, and Kafka topics that grow.
`forgetful_run.py` adds the faults that destroy data. The oracle is the source (see `source.py`).

`compare` pauses the source, and waits until the workers and the sinks have caught up. The store must then
hold exactly the source's documents. So must a reader that applies the output by key, unless the output is an
untracked Kafka topic, whose versions only the sink puts in order.
"""

import contextlib
import json
import signal
import threading
import time
import uuid
from collections import Counter

from tests.faults import commands
from tests.faults.harness import ROUND_LIMITS, FaultRun
from tests.faults.sink_pool import SESSION_TIMEOUT, SINKS, SinkPool
from tests.faults.source import FAILURES, TRACKING, Oracle, Source, apply_by_key

SINK_FAULTS = ("kill_sink", "terminate_sink", "freeze_sink", "cut_store", "stall_store", "hang_store")
GROWTH_FAULTS = ("grow_input", "grow_output")
# A few messages keep the slowed model busy. So the store stays small, and comparing it stays cheap.
SLOW_MODEL = {"FAULT_TEXT_SECONDS": "0.01", "FAULT_BATCH_SECONDS": "0.06"}
FEED_SECONDS, FEED_MESSAGES, BURST_MESSAGES = 0.1, 6, 150
MESSAGES_PER_FAULT = 80
CONVERGE_SECONDS = 60


class PipelineRun(FaultRun):
    """`store` comes from `stores.py`. An untracked run uses the default settings, apart from timeouts."""

    solo_faults = GROWTH_FAULTS
    round_limits = (*ROUND_LIMITS, ((*SINK_FAULTS, "restart_store"), 2))
    commits_per_round = 30

    def __init__(self, broker, store, names, model, embed, *, tracked, seed):
        super().__init__(broker, names, model, *TRACKING * tracked, seed=seed, env=SLOW_MODEL)
        self.store, self.tracked = store, tracked
        self.source, self.oracle = Source(seed, tracked=tracked), Oracle(embed, chunked=tracked)
        self.comparisons, self.refusals = 0, Counter()
        self.output_is_complete = True
        self._sink_fault = threading.Lock()

    @contextlib.contextmanager
    def running(self, fault_mix, faults):
        """Injects the faults, and compares the store with the source. The pipeline runs during the block."""
        with SinkPool(self.store) as self.sinks:
            self._start_new_collection()
            with self._running(self.source.changes(), fault_mix, faults, min_commits=0):
                self.compare()
                yield
            self.sinks.stop()

    def __str__(self):
        return (
            f"{'tracked' if self.tracked else 'untracked'}, into {self.store.name}, on {super().__str__()}\n"
            f"changes: {dict(self.source.counts)}; {len(self.source.documents)} documents at the end; "
            f"{self.comparisons} comparisons with the source; refusals: {dict(self.refusals)}"
        )

    @property
    def verify_flags(self):
        return ["--broker", self.broker.outside.url, *self.names.flags, *self.view.flags]

    @property
    def used_the_cache(self):
        return any(worker.events("cache_hit") for worker in [*self.pool.ended, *self.pool.workers])

    def compare(self):
        with self._sending:
            self._wait_until_all_is_committed(by_sinks=True)
            outside, documents = self.broker.outside, self.source.documents
            reasons = {each.header(b"dlq.reason").decode() for each in outside.read(self.names.dead_letter)}
            assert reasons <= {"malformed", *FAILURES}, self._explain()
            if self.tracked or outside.kind == "redis":
                found = self.oracle.differences(documents, apply_by_key(outside.read(self.names.output)))
                if not self.output_is_complete:
                    found.pop("missing", None)
                assert not found, f"The output is wrong by key: {self._describe(found)}"
            # The reported lag does not yet show that the store has just been emptied or restored.
            deadline = time.monotonic() + CONVERGE_SECONDS
            while found := self.oracle.differences(documents, self.view.rows()):
                assert time.monotonic() < deadline, f"The store is wrong: {self._describe(found)}"
                self._check_exits()
                time.sleep(0.5)
            self.comparisons += 1

    def _describe(self, differences):
        """Shows the first wrong rows, with the history of one of them in the input and in the output."""
        name = next(iter(differences.values()))[0].partition("#")[0]
        lines = [f"{kind}: {len(ids)}, such as {ids[:5]}" for kind, ids in differences.items()]
        lines += [f"sent: {message}"[:300] for message in self.source.history[name]]
        for message in self.broker.outside.read(self.names.output):
            if message.key.decode().partition("#")[0] == name:
                result = json.loads(message.value or "{}") | {"vector": None, "model": None}
                lines.append(f"published: {message.key}, {message.partition}, {result}, {message.headers}")
        return "\n".join([*lines, self._explain()])

    def _start_new_collection(self):
        self.view = self.store.view(f"rows_{uuid.uuid4().hex[:8]}")
        where = ["--output", self.names.output, "--collection", self.view.collection]
        self.sinks.flags = ["--broker", self.broker.url, *where]
        self.sinks.start()

    def _wait_until_all_is_committed(self, *, by_sinks=False):
        def has_no_lag():
            time.sleep(0.6)  # The sinks report their lag only once a second.
            status = commands.status("--broker", self.broker.outside.url, *self.names.flags)
            time.sleep(min(status["lag"] / 1000, 3))  # Each reading takes CPU time from the workers.
            ours = [sink for sink in status["sinks"] if sink["name"].endswith(self.view.collection)]
            return not status["lag"] and not (by_sinks and any(sink["lag"] for sink in ours))

        self._wait(has_no_lag)  # The lag that `status` shows includes the forwarded records.

    def _check_exits(self):
        super()._check_exits()
        self.sinks.supervise()

    def _explain(self):
        return f"{super()._explain()}\n{self.sinks.logs()}"

    def _feed(self):
        while not self._faults_over.wait(FEED_SECONDS):
            with self._sending:
                # On a slow machine, a steady rate would make each backfill longer and the run slower still.
                is_ahead = self.sent > MESSAGES_PER_FAULT * (self.faults.total() + 5)
                self._send(1 if is_ahead or self.sinks.may_refuse else FEED_MESSAGES)

    def _let_work_flow(self):
        self._wait_for_commits(self.pool.committed + self.commits_per_round)

    def _writer(self, besides=None):
        """Waits until a sink writes, and returns its index."""
        before = {index: self.sinks.written(index) for index in range(SINKS) if index != besides}
        return self._wait(lambda: [each for each in before if self.sinks.written(each) > before[each]])[0]

    @contextlib.contextmanager
    def _on_writer(self, fault):
        with self._sink_fault:
            index = self._writer()
            self._count(fault)
            yield index

    def _kill_sink(self, random):
        with self._on_writer("kill_sink") as index:
            self.sinks.stop(signal.SIGKILL, index)
            self.sinks.start()

    def _terminate_sink(self, random):
        with self._on_writer("terminate_sink") as index:
            self.sinks.stop(signal.SIGTERM, index)
            self.sinks.start()

    def _freeze_sink(self, random):
        with self._on_writer("freeze_sink") as index:
            self.sinks.sinks[index].process.send_signal(signal.SIGSTOP)
            self._writer(besides=index)
            self.sinks.sinks[index].process.send_signal(signal.SIGCONT)

    def _stall_store(self, random):
        with self._on_writer("stall_store") as index:
            self.sinks.proxies[index].stall("requests")
            self._writer(besides=index)
            self.sinks.proxies[index].resume()

    def _cut_store(self, random):
        with self._on_writer("cut_store") as index:
            self.sinks.proxies[index].cut(deaf_for=random.uniform(0, 0.15))

    def _hang_store(self, random):
        with self._on_writer("hang_store"), self.store.frozen():
            time.sleep(random.uniform(0.5, SESSION_TIMEOUT + 0.5))

    def _restart_store(self, random):
        with self._on_writer("restart_store"):
            self.store.restart()

    @contextlib.contextmanager
    def _under_backlog(self):
        """Stalls the workers, so that the input holds a backlog from both before and after the block."""
        with self._sending:
            self.broker.proxies[0].stall("replies")
            try:
                self._send(BURST_MESSAGES)
                yield
                self._send(BURST_MESSAGES)
            finally:
                self.broker.proxies[0].resume()

    def _grow_input(self, random):
        self._count("grow_input")
        with self._under_backlog():
            self.source.partitions = self.broker.add_partitions(self.names.input, random.randint(1, 2))

    def _grow_output(self, random):
        self._count("grow_output")
        with self._under_backlog():
            self.broker.add_partitions(self.names.output, random.randint(1, 2))
