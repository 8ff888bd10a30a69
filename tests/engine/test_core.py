import copy
import os
import random
import threading
import time
from types import SimpleNamespace

import pytest

from embedstream import backends
from embedstream.backends import load_engine
from embedstream.config.settings import ModelSettings
from embedstream.engine.jobs import Job
from embedstream.errors import EngineError, Reason
from embedstream.model import Tokens
from tests.support.engine import numbered
from tests.support.worker import wait_until

LONG = "word " * 200


def with_encode(loaded, encode):
    model = copy.copy(loaded[0])
    model.tokenizer = SimpleNamespace(encode=encode)
    return (model, *loaded[1:])


def hold_passes(harness):
    release = threading.Event()
    harness.backend.fault = lambda *_: release.wait(120)
    return release


@pytest.mark.parametrize("pads", [True, False])
def test_each_job_gets_its_own_vector_from_batches_within_the_budget(start_engine, pads):
    harness = start_engine(max_batch_tokens=96, backend={"pads": pads})
    texts = numbered(150)
    results = harness.run(texts)
    harness.assert_right(texts, results)

    costs = [max(lengths) * len(lengths) if pads else sum(lengths) for lengths, _ in harness.backend.passes]
    tokens = sum(embedding.tokens for (embedding,) in results)
    assert max(costs) <= 96
    assert len(costs) < len(texts) / 2
    assert tokens == sum(len(harness.tokens(text).ids) for text in texts)
    assert harness.counted("computed_tokens_total") == harness.counted("batch_tokens_sum") == sum(costs)
    assert harness.counted("padding_tokens_total") == sum(costs) - tokens
    assert harness.counted("batch_texts_sum") == len(texts)
    wait_until(lambda: harness.counted("stage_seconds_count", "forward") == len(costs))
    wait_until(lambda: harness.counted("stage_seconds_count", "tokenize"))


def test_the_engine_loads_through_load_backend_and_sizes_the_tokenizers_pool(loaded, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(backends, "load_backend", lambda _: loaded)
    info = load_engine(ModelSettings(cores=3)).info
    assert (info.fingerprint, info.max_tokens, info.backend) == (loaded[2], 48, "torch")
    assert info.max_batch_tokens == loaded[1].default_batch_tokens
    assert os.environ["RAYON_NUM_THREADS"] == "3"


def test_two_texts_on_an_idle_engine_run_at_once_on_a_lane_each(start_engine):
    harness = start_engine()
    both_running = threading.Barrier(2, timeout=120)
    harness.backend.fault = lambda *_: both_running.wait()
    harness.assert_right(["one", "one"], harness.run(["one", "one"]))
    assert len(harness.backend.passes) == 2


def test_a_lone_text_on_an_idle_engine_is_tokenized_by_the_lane_that_runs_it(start_engine, loaded):
    threads = []

    def encode(texts, *before):
        threads.extend([threading.current_thread().name] * texts.count("alone"))
        return loaded[0].tokenizer.encode(texts, *before)

    harness = start_engine(with_encode(loaded, encode))
    harness.backend.fault = lambda *_: threads.append(threading.current_thread().name)
    wait_until(
        lambda: (
            len(harness.engine._lanes._can_tokenize[False]._waiters)
            + len(harness.engine._lanes._has_batch._waiters)
            == 3
        )
    )
    harness.run(["alone"])
    assert threads in (["lane-0"] * 2, ["lane-1"] * 2)


def test_texts_that_trickle_in_at_any_rate_all_finish(start_engine):
    harness, chance, texts, jobs = start_engine(), random.Random(0), numbered(300), []
    for text in texts:
        jobs += harness.submit([text])
        time.sleep(chance.choice([0, 0, 0.0002, 0.001, 0.005]))
    harness.assert_right(texts, harness.results(jobs))


def test_a_long_text_is_truncated_and_says_so(start_engine):
    (long,), (short,) = start_engine().run([LONG, "short"])
    assert (long.tokens, long.truncated, short.truncated) == (48, True, False)


def test_reject_refuses_only_what_is_past_the_limit(start_engine):
    harness = start_engine(overlong="reject")
    at_limit = next(text for n in range(48) if len(harness.tokens(text := "a " * n).ids) == 48)
    fits, past = harness.run([at_limit, at_limit + "a"])
    assert fits[0].tokens == 48
    assert past.reason is Reason.TOO_LONG


def test_an_unknown_prompt_fails_only_its_own_text(start_engine):
    harness = start_engine()
    jobs = [Job("first"), Job("second", "no such prompt"), Job("third")]
    harness.engine.submit(jobs)
    first, second, third = harness.results(jobs)
    assert second.reason is Reason.UNKNOWN_PROMPT
    harness.assert_right(["first", "third"], [first, third])


@pytest.mark.parametrize("error", [ValueError, BaseException], ids=["exception", "panic"])
def test_a_text_that_breaks_the_tokenizer_or_has_no_tokens_fails_alone(start_engine, loaded, error):
    def encode(texts, *before):
        if "secret" in texts:
            raise error("secret")
        encoded = loaded[0].tokenizer.encode(texts, *before)
        return [Tokens([]) if text == "void" else tokens for text, tokens in zip(texts, encoded, strict=True)]

    harness, texts = start_engine(with_encode(loaded, encode)), numbered(9)
    results = harness.run([*texts[:4], "secret", *texts[4:], "void"])
    broke, void = results.pop(4), results.pop()
    assert (broke.reason, void.reason) == (Reason.MALFORMED, Reason.EMPTY_TEXT)
    assert "secret" not in broke.detail
    harness.assert_right(texts, results)


def test_a_tokenizer_that_fails_on_everything_stops_the_engine_and_dead_letters_no_text(start_engine, loaded):
    harness = start_engine(with_encode(loaded, loaded[0].tokenizer.encode))
    harness.model.tokenizer.encode = None
    harness.submit(numbered(3))
    harness.until(lambda: harness.failures)
    assert isinstance(harness.failures[0], EngineError)
    assert harness.finished == []


def test_a_lane_that_dies_is_reported_once_and_stops_the_rest(start_engine):
    def die(*_):
        raise SystemExit

    harness = start_engine()
    harness.backend.fault = die
    harness.submit(numbered(50))
    wait_until(lambda: not any(thread.is_alive() for thread in harness.engine._lanes._threads.values()))
    assert [type(error) for error in harness.failures] == [SystemExit]
    assert harness.finished == []


def test_discarded_jobs_are_not_run(start_engine):
    harness = start_engine(max_batch_tokens=1, backend={"lanes": 1})
    release = hold_passes(harness)
    harness.submit(["running"])
    wait_until(lambda: harness.backend.running)
    jobs = harness.submit(numbered(200))
    wait_until(
        lambda: not harness.engine._caller.backlog.batcher.free_tokens
    )  # some are tokenized by now, and some are not
    unwanted = set(jobs[::2])
    harness.engine.discard(unwanted.__contains__)
    release.set()
    harness.results(jobs[1::2])
    assert len(harness.backend.passes) == 101


def test_a_hung_pass_shows_in_busy_seconds_and_does_not_hold_up_close(start_engine, monkeypatch):
    monkeypatch.setattr("embedstream.engine.lanes.CLOSE_SECONDS", 0.1)
    harness = start_engine()
    assert harness.engine.busy_seconds() == 0
    release = hold_passes(harness)
    harness.submit(["stuck"])
    wait_until(lambda: harness.engine.busy_seconds() > 0.05)
    harness.engine.close()
    assert harness.engine.busy_seconds() > 0
    release.set()
    wait_until(lambda: not any(thread.is_alive() for thread in harness.engine._lanes._threads.values()))
    assert (harness.finished, harness.failures, harness.engine.busy_seconds()) == ([], [], 0)
