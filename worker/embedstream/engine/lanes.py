"""The engine's threads, and how they share out the work.

A job is a text to embed, and waits in a `Backlog`. Tokenizer threads tokenize jobs ahead of time, and add
them to the backlog's `Batcher`, which forms batches. Lanes are the inference threads: each lane takes a
batch, has the guard run the model and check the vectors, and delivers the results to the caller.

Several callers, such as the streams of one worker, can share the threads. Each caller has its own backlog. A
free lane picks the caller that has gone longest without a lane. Likewise, a tokenizer thread picks the caller
that has gone longest without a tokenizer thread. So a new job waits for the forward passes that are running,
but not for another caller's backlog.

An urgent caller, such as the server under `up`, does not take turns with the others. Urgent callers have a
tokenizer thread of their own, and get the next free lane. A flood of urgent work must not starve the other
callers. So each time the urgent callers have run as many tokens as `URGENT_BATCHES` full batches hold, one
of the other callers gets a lane for one batch.
On a CPU, a forward pass of a large model can take seconds. So if the backend allows it, a spare lane runs
urgent batches while all the other lanes are busy, and the operating system shares the cores among the lanes.

If a single job arrives while a lane is idle, the lane tokenizes the job itself. A lone query, such as a
search, then does not wait for one thread to wake up and pass the job to another.

If a caller has a vector cache, a tokenizer thread delivers the cached vectors itself, and only the other
pieces join the batcher.

One lock protects all backlogs. The lock is never held during tokenizing, a cache lookup, a forward pass or a
delivery. An exception in any thread stops all the threads, and is delivered once to every caller.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from embedstream.engine.backlog import Backlog
from embedstream.engine.batcher import Batcher, cost
from embedstream.engine.cache.pieces import PieceCache, Results
from embedstream.engine.guard import Guard
from embedstream.engine.jobs import Embedding, Finished, Job
from embedstream.engine.pieces import ChunkedJob, Piece
from embedstream.engine.preprocessor import Preprocessor
from embedstream.errors import BadMessage
from embedstream.telemetry import metrics

# If Python exits while a thread is running the backend's native code, the process can abort. So `close` waits
# up to this long for the threads to end.
CLOSE_SECONDS = 2.0
URGENT_BATCHES = 3

_TOKENIZE_SECONDS = metrics.STAGE_SECONDS.labels("tokenize")
_FORWARD_SECONDS = metrics.STAGE_SECONDS.labels("forward")


@dataclass(eq=False)
class Caller:
    """The state of one `Engine`. Several engines can share the same lanes (see `Engine.sibling`)."""

    preprocessor: Preprocessor
    backlog: Backlog
    tokenizers: int  # how many tokenizer threads this caller can keep busy
    urgent: bool = False
    cache: PieceCache | None = None
    # `print` is a placeholder that is never called. `start` replaces it.
    deliver: Callable[[Any], None] = print
    # Each time a thread serves this caller, the thread records the next number from `Lanes._turns` in one of
    # these two fields. The caller with the lowest number has waited longest, and is served next.
    last_tokenizer_turn: int = -1
    last_lane_turn: int = -1


class Lanes:
    def __init__(self, guard: Guard, count: int, allows_spare: bool) -> None:
        self.guard = guard
        self._count, self._allows_spare = count, allows_spare
        self._lock = threading.Lock()  # guards the callers, their backlogs and the fields below
        self._callers: list[Caller] = []  # the callers that have started
        self._turns = itertools.count()
        self._idle_lanes = count
        self._urgent_tokens = 0  # tokens that urgent callers have run since another caller last had a lane
        self._stopped = False
        self._failure: BaseException | None = None
        self._can_tokenize = {urgent: threading.Condition(self._lock) for urgent in (False, True)}
        self._has_batch = threading.Condition(self._lock)
        self._needs_spare = threading.Condition(self._lock)
        self._threads: dict[str, threading.Thread] = {}

    def new_caller(self, preprocessor: Preprocessor, tokenizers: int, urgent: bool = False) -> Caller:
        batcher: Batcher[Piece] = Batcher(self.guard.budget, self.guard.pads, self._count)
        backlog = Backlog(batcher, self._count, preprocessor.max_piece_tokens, tokenizers)
        return Caller(preprocessor, backlog, tokenizers, urgent)

    def start(self, caller: Caller, deliver: Callable[[Any], None]) -> None:
        with self.changing_backlog():
            caller.deliver, failure = deliver, self._failure
            self._callers.append(caller)
        if failure:
            deliver(failure)
        kind, tokenize = "urgent-" * caller.urgent, partial(self._run_tokenizer, caller.urgent)
        loops: dict[str, Callable[[], None]] = {
            f"{kind}tokenizer-{n}": tokenize for n in range(caller.tokenizers)
        }
        loops |= {f"lane-{n}": self._run_lane for n in range(self._count)}
        if caller.urgent and self._allows_spare:
            loops["spare-lane"] = self._run_spare_lane
        for name, loop in loops.items():
            if name not in self._threads:
                self._threads[name] = threading.Thread(None, self._run_thread, name, (loop,), daemon=True)
                self._threads[name].start()

    @contextlib.contextmanager
    def changing_backlog(self) -> Iterator[None]:
        """Holds the lock while a backlog is changed, and then wakes a thread for any new work."""
        with self._lock:
            yield
            self._wake()

    def close(self) -> None:
        self._stop()
        deadline = time.monotonic() + CLOSE_SECONDS - self.guard.busy_seconds()
        for thread in self._threads.values():
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _run_tokenizer(self, urgent: bool) -> None:
        """Tokenizes for the urgent callers, or for the others."""

        def waiting() -> list[Caller]:
            return [caller for caller in self._needing_tokenizer() if caller.urgent == urgent]

        while True:
            with self.changing_backlog():
                self._can_tokenize[urgent].wait_for(lambda: self._stopped or waiting())
                if self._stopped:
                    return
                caller = min(waiting(), key=attrgetter("last_tokenizer_turn"))
                caller.last_tokenizer_turn = next(self._turns)
                jobs, turn = caller.backlog.next_group(), caller.backlog.next_turn()
            with _TOKENIZE_SECONDS.time():
                if jobs:
                    self._tokenize(caller, jobs)
                if turn:
                    self._cut(caller, *turn)
            # Free the jobs now, while their memory is still in the CPU's cache. Otherwise this variable would
            # keep them alive until the thread next has work.
            del jobs

    def _tokenize(self, caller: Caller, jobs: list[Job], lanes_awake: int = 0) -> None:
        prepared = caller.preprocessor.prepare(jobs)
        hits = caller.cache.look_up(prepared.pieces) if caller.cache else []
        with self.changing_backlog():
            caller.backlog.add(prepared.pieces, prepared.long_documents)
            self._has_batch.notify(len(prepared.pieces) - len(hits) - lanes_awake)
        self._deliver(caller, prepared.rejected + self._collect_results(caller, hits))

    def _cut(self, caller: Caller, document: ChunkedJob, tokens: int) -> None:
        pieces = caller.preprocessor.cut(document, tokens)
        hits = caller.cache.look_up(pieces) if caller.cache and isinstance(pieces, list) else []
        with self.changing_backlog():
            failed = caller.backlog.end_turn(document, pieces)
            if caller.backlog.batcher:
                self._has_batch.notify_all()
        self._deliver(caller, failed + self._collect_results(caller, hits))

    def _run_lane(self) -> None:
        while taken := self._next_batch():
            caller, batch = taken
            if caller.cache:
                batch, hits = caller.cache.claim(batch)
                self._deliver(caller, self._collect_results(caller, hits))
                del hits
            if batch:
                self._embed(caller, batch)
            # Free these before waiting for the next batch, as `_run_tokenizer` does.
            del taken, batch
            with self._lock:
                self._idle_lanes += 1

    def _run_spare_lane(self) -> None:
        while True:
            with self._lock:
                self._needs_spare.wait_for(lambda: self._stopped or self._needing_spare_lane())
                if self._stopped:
                    return
                caller = min(self._needing_spare_lane(), key=attrgetter("last_lane_turn"))
                batch = self._take_batch(caller)
                self._wake()
            self._embed(caller, batch)
            del batch

    def _embed(self, caller: Caller, batch: list[Piece]) -> None:
        lengths = [piece.length for piece in batch]
        computed = cost(lengths, self.guard.pads)
        metrics.BATCH_TEXTS.observe(len(batch))
        metrics.BATCH_TOKENS.observe(computed)
        metrics.COMPUTED_TOKENS.inc(computed)
        metrics.PADDING_TOKENS.inc(computed - sum(lengths))
        started = time.perf_counter()
        for verdicts in self.guard.embed([piece.tokens for piece in batch]):
            seconds = time.perf_counter() - started
            results = [(batch[index], verdict) for index, verdict in verdicts]
            if caller.cache:
                results += caller.cache.finish(results)
            self._deliver(caller, self._collect_results(caller, results))
        _FORWARD_SECONDS.observe(seconds)

    def _next_batch(self) -> tuple[Caller, list[Piece]] | None:
        """Waits for a batch and returns it with its caller. Returns None once the engine has stopped."""
        while True:
            with self._lock:
                self._has_batch.wait_for(lambda: self._stopped or self._needing_lane())
                if self._stopped:
                    return None
                urgent_first = self._is_urgent_first
                caller = min(
                    self._needing_lane(), key=lambda each: (each.urgent != urgent_first, each.last_lane_turn)
                )
                if caller.backlog.batcher:
                    batch = self._take_batch(caller)
                    self._idle_lanes -= 1
                    self._wake()
                    return caller, batch
                lone = caller.backlog.next_group()
                if len(self._callers) > 1:
                    # This lane is about to tokenize a lone job, but it may have been woken to run another
                    # caller's batch. Wake a second lane, so that the batch does not wait.
                    self._has_batch.notify()
            with _TOKENIZE_SECONDS.time():
                self._tokenize(caller, lone, lanes_awake=1)

    def _take_batch(self, caller: Caller) -> list[Piece]:
        batcher = caller.backlog.batcher
        batcher.budget, batcher.pads = self.guard.budget, self.guard.pads
        batch = batcher.take(self._idle_lanes)
        caller.last_lane_turn = next(self._turns)
        self._urgent_tokens = self._urgent_tokens + sum(each.length for each in batch) if caller.urgent else 0
        return batch

    @property
    def _is_urgent_first(self) -> bool:
        return self._urgent_tokens < URGENT_BATCHES * self.guard.budget

    def _collect_results(self, caller: Caller, results: Results) -> list[Finished]:
        """Turns vectors into embeddings. Returns the jobs that are now finished."""
        finished: list[Finished] = []
        for piece, verdict in results:
            result: Embedding | BadMessage
            if isinstance(verdict, BadMessage):
                result = verdict
            else:
                result = Embedding(verdict, piece.length, piece.tokens.truncated, piece.start, piece.end)
                result.is_cached = piece.is_cached
                if extracted := piece.extracted:
                    result.extracted_text = extracted.text
                    result.headings = extracted.outline.headings_of(piece.start, piece.end)
            if piece.document is None:
                finished.append((piece.job, result if isinstance(result, BadMessage) else [result]))
            else:
                with self.changing_backlog():
                    finished += caller.backlog.record_chunk(piece.document, result)
        return finished

    def _needing_tokenizer(self) -> list[Caller]:
        return [caller for caller in self._callers if caller.backlog.can_tokenize]

    def _needing_lane(self) -> list[Caller]:
        return [caller for caller in self._callers if caller.backlog.batcher or caller.backlog.holds_lone_job]

    def _needing_spare_lane(self) -> list[Caller]:
        if self._idle_lanes or not self._is_urgent_first:
            return []
        return [caller for caller in self._callers if caller.urgent and caller.backlog.batcher]

    def _wake(self) -> None:
        if self._needing_spare_lane():
            self._needs_spare.notify()
        for caller in self._needing_tokenizer():
            if self._idle_lanes and caller.backlog.holds_lone_job:
                # A lane tokenizes the job itself, since waking a second thread would take as long as
                # tokenizing the job.
                self._has_batch.notify()
            else:
                self._can_tokenize[caller.urgent].notify()

    def _deliver(self, caller: Caller, finished: list[Finished]) -> None:
        if finished and not self._stopped:
            caller.deliver(finished)

    def _run_thread(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except BaseException as error:
            for caller in self._stop(error):
                caller.deliver(error)

    def _stop(self, failure: BaseException | None = None) -> list[Caller]:
        """Tells all threads to stop. The first call returns the callers to notify; later calls return []."""
        with self._lock:
            if self._stopped:
                return []
            self._stopped, self._failure = True, failure
            for condition in (*self._can_tokenize.values(), self._has_batch, self._needs_spare):
                condition.notify_all()
            return list(self._callers)
