"""Several callers on one model."""

import queue
import threading

import pytest

from embedstream.config.settings import ModelSettings
from embedstream.engine.jobs import Job
from embedstream.engine.lanes import URGENT_BATCHES
from tests.support.engine import numbered
from tests.support.worker import wait_until


def sibling_of(harness, urgent=False, **settings):
    engine, delivered = harness.engine.sibling(ModelSettings(**settings), urgent=urgent), queue.Queue()
    engine.start(delivered.put)
    return engine, delivered


def finished(delivered, count):
    results = {}
    while len(results) < count:
        results.update(delivered.get(timeout=60))
    return results


@pytest.mark.parametrize("fresh", [1, 3])
def test_fresh_jobs_run_in_the_next_pass_whatever_a_sibling_has_waiting(start_engine, fresh):
    harness, release = start_engine(max_batch_tokens=128, backend={"lanes": 1}), threading.Event()
    other, delivered = sibling_of(harness)
    harness.backend.fault = lambda *_: release.wait(60)
    backlog = harness.submit(numbered(3000))
    wait_until(lambda: harness.backend.running)
    other.submit(jobs := [Job("a") for _ in range(fresh)])
    wait_until(lambda: len(other._caller.backlog.batcher) == fresh)
    release.set()
    results = finished(delivered, fresh)
    harness.assert_right(["a"] * fresh, [results[job] for job in jobs])
    assert harness.backend.passes[1][0] == [len(harness.tokens("a").ids)] * fresh
    assert len(harness.results(backlog)) == 3000


def test_an_urgent_sibling_goes_ahead_of_every_backlog_but_does_not_starve_them(start_engine):
    harness, release = start_engine(max_batch_tokens=128, backend={"lanes": 1}), threading.Event()
    (queries, answers), streams = sibling_of(harness, urgent=True), [sibling_of(harness)[0] for _ in range(3)]
    harness.backend.fault = lambda *_: release.wait(60)
    streams[0].submit([Job("a")])
    wait_until(lambda: harness.backend.running)
    for engine in streams:
        engine.submit([Job("a") for _ in range(500)])
    queries.submit([Job("a a a") for _ in range(400)])
    wait_until(lambda: [len(e._caller.backlog.batcher) for e in (*streams, queries)] == [500, 500, 500, 400])
    release.set()
    finished(answers, 400)
    query_length = len(harness.tokens("a a a").ids)
    order = "".join("q" if lengths[0] == query_length else "s" for lengths, *_ in harness.backend.passes[1:])
    runs = order.rstrip("s").split("s")
    assert len(runs) > 2
    assert {len(run) for run in runs[:-1]} <= {URGENT_BATCHES, URGENT_BATCHES + 1}


def test_on_the_native_backend_an_urgent_job_does_not_wait_for_a_running_pass(start_engine):
    harness = start_engine(max_batch_tokens=128, backend={"lanes": 1, "name": "native"})
    (queries, answers), release = sibling_of(harness, urgent=True), threading.Event()
    harness.backend.fault = lambda *_: threading.current_thread().name == "spare-lane" or release.wait(120)
    backlog = harness.submit(numbered(100))
    wait_until(lambda: harness.backend.running)
    queries.submit([query := Job("a a")])
    harness.assert_right(["a a"], [finished(answers, 1)[query]])
    release.set()
    assert len(harness.results(backlog)) == 100


def test_an_urgent_job_is_tokenized_while_the_other_tokenizer_is_busy(start_engine, monkeypatch):
    harness, is_busy, release = start_engine(), threading.Event(), threading.Event()
    queries, answers = sibling_of(harness, urgent=True)
    preprocessor = harness.engine._caller.preprocessor

    def slowly(jobs, prepare=preprocessor.prepare):
        is_busy.set()
        release.wait(120)
        return prepare(jobs)

    monkeypatch.setattr(preprocessor, "prepare", slowly)
    backlog = harness.submit(numbered(10))
    assert is_busy.wait(60)
    queries.submit([Job("a"), Job("b")])
    assert len(finished(answers, 2)) == 2
    release.set()
    assert len(harness.results(backlog)) == 10


def test_each_sibling_gets_its_own_results_cut_in_its_own_way(start_engine):
    harness, texts = start_engine(), [*numbered(200), "word " * 600]
    other, delivered = sibling_of(harness, overlong="chunk", chunk_tokens=32)
    other.submit(theirs := [Job(text) for text in texts])
    ours = harness.run(texts)
    results = finished(delivered, len(theirs))
    assert results.keys() == set(theirs)
    assert (len(ours[-1]), ours[-1][0].truncated) == (1, True)
    assert len(results[theirs[-1]]) > 5
    harness.assert_right(texts[:-1], [results[job] for job in theirs[:-1]])


def test_a_failure_reaches_each_sibling_even_one_that_starts_later(start_engine):
    def die(*_):
        raise SystemExit

    harness = start_engine()
    _, early = sibling_of(harness)
    harness.backend.fault = die
    harness.submit(["a"])
    assert isinstance(early.get(timeout=60), SystemExit)
    assert isinstance(sibling_of(harness)[1].get(timeout=60), SystemExit)
