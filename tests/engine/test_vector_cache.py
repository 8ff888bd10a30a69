"""The vector cache within the engine. test_cache_stores.py covers the folder and Redis themselves."""

import copy
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedstream.config.settings import ModelSettings
from embedstream.engine.cache import external
from embedstream.engine.cache.entries import key_of, namespace_of, pack_entry, unpack_entries
from embedstream.engine.cache.external import ExternalCache
from embedstream.engine.cache.vectors import VectorCache
from embedstream.engine.client import BlockingClient
from embedstream.engine.core import Engine
from embedstream.errors import Reason
from embedstream.model import Tokens
from tests.support.engine import Faulty, numbered
from tests.support.worker import wait_until

KEY, VECTOR = b"k" * 32, np.array([0.6, 0, -0.8], np.float32)
CHUNKED = {"overlong": "chunk", "chunk_tokens": 24}


class FaultyStore:
    """A store in a dict. Before each call, `fault()` may raise or block."""

    name = "a dict"

    def __init__(self, fault=lambda: None):
        self.entries, self.fault, self.readers = {}, fault, []

    def get(self, keys):
        self.readers.append(threading.current_thread().name)
        self.fault()
        return {key: self.entries[key] for key in keys if key in self.entries}

    def put(self, entries):
        self.fault()
        self.entries |= entries

    def close(self):
        pass


def embedded(harness):
    return sum(len(lengths) for lengths, _ in harness.backend.passes)


def document(paragraphs, edited=None):
    return "\n\n".join(f"{number:07d} {9 if number == edited else 1}234567" for number in range(paragraphs))


@pytest.mark.parametrize("paragraphs", [5, 1000], ids=["cut at once", "cut in turns"])
def test_only_the_edited_chunk_goes_through_the_model(start_engine, paragraphs):
    harness = start_engine(cache=VectorCache(1 << 20), **CHUNKED)
    [before] = harness.run([document(paragraphs)])
    [same] = harness.run([document(paragraphs)])
    assert embedded(harness) == len(before) == paragraphs
    assert [each.vector.tobytes() for each in same] == [each.vector.tobytes() for each in before]

    [after] = harness.run([text := document(paragraphs, edited=3)])
    assert embedded(harness) == harness.counted("vector_cache_misses_total") == paragraphs + 1
    assert harness.counted("vector_cache_hits_total") == 2 * paragraphs - 1
    assert [each.is_cached for each in after] == [number != 3 for number in range(paragraphs)]
    harness.assert_right([text[each.start : each.end] for each in after[:6]], [[each] for each in after[:6]])


def test_a_hit_keeps_the_facts_of_its_own_text(start_engine):
    harness = start_engine(cache=VectorCache(1 << 20))
    [[fits]], [[longer]] = harness.run(["the " * 46]), harness.run(["the " * 60])
    assert (longer.is_cached, fits.truncated, longer.truncated, longer.end) == (True, False, True, 240)


def test_equal_texts_in_flight_share_one_forward_pass(start_engine):
    harness, running, release = start_engine(cache=VectorCache(1 << 20)), threading.Event(), threading.Event()
    harness.backend.fault = lambda *_: (running.set(), release.wait(60))
    jobs = harness.submit(["the fox"])
    assert running.wait(60)
    jobs += harness.submit(["the fox"] * 3)  # The second lane takes these during the first pass.
    wait_until(lambda: harness.counted("vector_cache_hits_total") == 3)
    release.set()
    harness.assert_right(["the fox"] * 4, harness.results(jobs))
    texts = numbered(20) * 5
    harness.assert_right(texts, harness.run(texts))
    assert embedded(harness) == 21


def test_a_discarded_job_does_not_take_an_equal_job_with_it(start_engine):
    harness = start_engine(cache=VectorCache(1 << 20))
    unwanted, wanted = set(harness.submit(numbered(200))), harness.submit(numbered(200))
    harness.engine.discard(unwanted.__contains__)
    harness.assert_right(numbered(200), harness.results(wanted))


def test_a_bad_vector_is_not_cached(start_engine):
    harness = start_engine(cache=VectorCache(1 << 20))
    bad = harness.tokens("the fox").ids

    def spoil(batch, vectors, _):
        vectors[[text.ids == bad for text in batch]] = np.nan

    harness.backend.fault = spoil
    assert [each.reason for each in harness.run(["the fox"] * 3)] == [Reason.BAD_VECTOR] * 3
    harness.backend.fault = None
    harness.assert_right(["the fox"], harness.run(["the fox"]))


def test_queries_are_never_cached(loaded, start_engine):
    store = FaultyStore()
    cache = VectorCache(1 << 20, ExternalCache(store))
    start_engine(cache=cache).run(["the fox"], "query")
    engine = Engine(ModelSettings(), *loaded)
    engine.use_cache(cache)
    with closing(BlockingClient(engine)) as client:
        assert len(list(client.as_completed(["the dog"]))) == 1
    cache.close()
    assert (store.entries, store.readers) == ({}, [])


def test_everything_that_decides_a_vector_changes_its_key(loaded):
    model, backend, fingerprint = loaded
    tokens, other_config = Tokens([2, 7, 9, 3]), copy.copy(model)
    other_config.config = model.config | {"a_setting_that_we_do_not_know": 1}
    own_code = Faulty(backend, fault=lambda batch, vectors, safe: vectors.__imul__(-1))
    runtimes = [Faulty(backend, **each) for each in ({"dtype": "int8"}, {"name": "onnx"}, {"device": "cuda"})]
    namespaces = [
        ours := namespace_of(model, backend, fingerprint, None),
        namespace_of(model, backend, "another", None),
        namespace_of(other_config, backend, fingerprint, None),
        *(namespace_of(model, each, fingerprint, None) for each in runtimes),
        *(namespace_of(model, each, fingerprint, tokens) for each in (backend, own_code)),
    ]
    changes = [{"ids": [2, 9, 7, 3]}, {"ids": [2, 7, 9]}, {"prompt_tokens": 2}, {"has_special_token": True}]
    keys = [key_of(each, tokens) for each in namespaces]
    keys += [key_of(ours, replace(tokens, **each)) for each in changes]
    assert len(set(keys)) == len(keys)
    assert namespace_of(model, Faulty(backend, lanes=7), fingerprint, None) == ours


@given(st.integers(0, 27), st.integers(1, 255), st.integers(0, 27))
def test_an_entry_is_valid_only_if_it_is_intact_and_under_its_own_key(at, flip, length):
    entry = pack_entry(KEY, VECTOR)
    assert unpack_entries({KEY: entry}, 3)[KEY].tolist() == VECTOR.tolist()
    flipped = entry[:at] + bytes([entry[at] ^ flip]) + entry[at + 1 :]
    for key, damaged in ((KEY, flipped), (KEY, entry[:length]), (KEY, entry + b"1234"), (b"x" * 32, entry)):
        assert unpack_entries({key: damaged}, 3) == {}


@pytest.mark.parametrize("vector", [[0, 0, 0], [1, np.nan, 0], [np.inf, 1, 1], [1, 1]])
def test_an_intact_entry_must_still_pass_the_guard(vector):
    assert unpack_entries({KEY: pack_entry(KEY, np.array(vector, np.float32))}, 3) == {}


def test_memory_keeps_the_most_recently_used_entries_within_its_limit():
    cache, keys = VectorCache(100_000), [b"%32d" % number for number in range(1000)]
    for key in keys:
        cache.put({key: np.ones(250, np.float32)})
        assert cache.get(keys[:1], 250, may_wait=False)
    held = list(cache.get(keys, 250, may_wait=False))
    assert 70 < len(held) < 100
    assert held == [keys[0], *keys[1 - len(held) :]]


def test_damaged_entries_are_computed_again_and_replaced(start_engine, monkeypatch):
    monkeypatch.setattr(external, "LOOKUP_TIMEOUT", 60)
    store, texts = FaultyStore(), numbered(4)
    with closing(VectorCache(1 << 20, ExternalCache(store))) as cache:
        start_engine(cache=cache).run(texts)
    good, (first, second, third, _) = dict(store.entries), store.entries
    store.entries |= {first: good[second], second: b"", third: good[third][:-1] + b"?"}
    with closing(VectorCache(1 << 20, ExternalCache(store))) as cache:
        harness = start_engine(cache=cache)
        harness.assert_right(texts, harness.run(texts))
    assert embedded(harness) == harness.counted("vector_cache_errors_total") == 3
    assert len(unpack_entries(store.entries, harness.engine.info.dimensions)) == 4


@pytest.mark.parametrize("fault", ["hangs", "raises", "is slow"])
def test_a_broken_store_is_left_alone_and_costs_no_result(start_engine, monkeypatch, caplog, fault):
    monkeypatch.setattr(external, "FIRST_PAUSE_SECONDS", 3600)
    monkeypatch.setattr(external, "LOOKUP_TIMEOUT", 0.05 if fault == "hangs" else 60)
    monkeypatch.setattr(external, "SLOW_SECONDS", -1 if fault == "is slow" else 60)
    over = threading.Event()
    store = FaultyStore({"hangs": over.wait, "raises": lambda: 1 / 0, "is slow": int}[fault])
    with closing(VectorCache(1 << 20, ExternalCache(store))) as cache:
        harness = start_engine(cache=cache)
        for text in numbered(20) * 2:
            harness.assert_right([text], harness.run([text]))
        over.set()
    assert embedded(harness) == 20  # Memory still serves the second half.
    assert len(store.readers) <= (external.MAX_SLOW_LOOKUPS if fault == "is slow" else 1)
    assert harness.counted("vector_cache_errors_total")
    assert caplog.text.count("Cannot read the vector cache at a dict") == 1


def test_the_store_is_used_again_once_it_works(monkeypatch):
    monkeypatch.setattr(external, "FIRST_PAUSE_SECONDS", 0.01)
    store = FaultyStore(lambda: 1 / 0)
    store.entries[KEY] = b"entry"
    with closing(ExternalCache(store)) as cache:
        assert cache.get([KEY]) == {}
        store.fault = int
        wait_until(lambda: cache.get([KEY]))


def test_a_lane_never_waits_for_the_store(start_engine):
    with closing(ExternalCache(FaultyStore())) as outside:
        threads, get = set(), outside.get
        outside.get = lambda keys: threads.add(threading.current_thread().name) or get(keys)
        harness = start_engine(cache=VectorCache(1 << 20, outside))
        for text in numbered(5):
            harness.run([text])
    assert threads == {"tokenizer-0"}


def test_entries_that_wait_for_a_hung_store_are_bounded(monkeypatch):
    monkeypatch.setattr(external, "MAX_UNWRITTEN_BYTES", 1000)
    monkeypatch.setattr(external, "CLOSE_SECONDS", 60)
    over = threading.Event()
    store = FaultyStore(over.wait)
    with closing(ExternalCache(store)) as cache:
        for number in range(100):
            cache.put({b"%d" % number: bytes(100)})
        over.set()
    assert 10 <= len(store.entries) <= 20
