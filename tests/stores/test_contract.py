"""What every store must do. Set TEST_QDRANT=qdrant://host:port to run it on a Qdrant server too."""

import itertools
import json
import time
import tracemalloc
from dataclasses import replace
from decimal import Decimal

import msgpack
import numpy as np
import pytest

from embedstream.brokers.feed import Position
from embedstream.errors import SettingsError, StoreError
from embedstream.messages.parse import LongNumber
from embedstream.messages.records import Record
from embedstream.sink.order import changes_of, resolve
from embedstream.stores.base import Checkpoint, IndexState, ResultTooLarge
from embedstream.stores.conditions import MAX_TERMS, MetadataFilter
from tests.support.results import FINGERPRINT, deletion, result, vector_of
from tests.support.stores import KINDS

pytestmark = pytest.mark.xdist_group("stores")
NUMBERS = itertools.count(1)
AWKWARD = "x'); DROP TABLE embedstream_bookmarks; --\"\\ %s $1 {0} ]] .terms or 1 \n\t\u2028 \U0001f600"
FORMAT_1_JSON = (
    '{"v":1,"output":"out","fingerprint":"f","dimensions":8,"stamp":"sink.7",'
    '"place":{"origin":"o","positions":{"0":[40]}},"filled":true}'
)


@pytest.fixture(params=[*KINDS, "qdrant_cluster"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


def writes(messages):
    records = [Record(f"out/0/{n}", each.key, each.value, (), 0, 0) for n, each in enumerate(messages)]
    return resolve(changes_of(records).rows, {})[0]


def later(checkpoint):
    return replace(
        checkpoint, version_token=f"test.{(number := next(NUMBERS))}", position=Position("o", {"0": [number]})
    )


def apply(ours, page):
    """Writes as a sink would."""
    if ours.checkpoint() is None:
        ours.create(Checkpoint("out", FINGERPRINT, len(page.rows[0].vector), "test.0"))
    ours.prepare()
    before = ours.checkpoint()
    if ours.index_state(before.dimensions) is not IndexState.READY:
        while ours.build_index(before.dimensions) is not IndexState.READY:
            time.sleep(0.01)
    if before.filled and ours.is_empty():
        before = replace(before, position=Position(), filled=False)
    assert ours.write(page, before, later(before))
    return page


def put(ours, *messages):
    """Writes the messages, and returns the rows that were altered."""
    return [row for row in apply(ours, writes(messages)).rows if row.altered]


def found(ours, *where, top=100, fields=()):
    return {
        hit.id
        for hit in ours.search(vector_of("q"), top, [MetadataFilter.parse(each, fields) for each in where])
    }


@pytest.mark.parametrize("form", ["json", "msgpack"])
def test_a_store_holds_the_last_version_of_each_id_and_its_checkpoint(store, form):
    with store.ours() as ours:
        assert ours.checkpoint() is None
        put(ours, *(result(name, "old", form=form) for name in "abc"))
        new = result("d", "Tides.", {"n": 7, "tags": ["sea", None, 0.1]}, form=form, chunked=True)
        put(
            ours,
            result("a", "new", form=form),
            deletion("b"),
            deletion("c"),
            result("c", "back"),
            new,
            deletion("z"),
        )
        saved = ours.checkpoint()
    with store.ours() as again:
        assert (again.checkpoint(), again.is_empty()) == (saved, False)
    rows = store.rows()
    for name, text in {"a": "new", "c": "back", "d#0": "Tides."}.items():
        np.testing.assert_allclose(rows[name].pop("vector"), vector_of(text), atol=1e-6)
    whole = {"chunk": None, "text": None, "metadata": None}
    chunk = {
        "document_id": "d",
        "chunk": 0,
        "text": "Tides.",
        "metadata": {"n": 7, "tags": ["sea", None, Decimal("0.1")]},
    }
    assert rows == {"a": {"document_id": "a", **whole}, "c": {"document_id": "c", **whole}, "d#0": chunk}


def test_a_write_that_follows_an_old_checkpoint_changes_nothing(store):
    with store.ours() as ours:
        put(ours, result("a", "old"), result("b"))
        stale = ours.checkpoint()
        put(ours, result("a", "new"), deletion("b"), result("c"))
        current = ours.checkpoint()
        assert not ours.write(writes([result("a", "old"), result("b"), deletion("c")]), stale, later(stale))
        ours.create(replace(stale, fingerprint="another"))
        assert ours.checkpoint() == current
    assert store.rows().keys() == {"a", "c"}
    np.testing.assert_allclose(store.rows()["a"]["vector"], vector_of("new"), atol=1e-6)


def test_a_write_is_refused_once_a_filled_collection_has_been_emptied(store):
    with store.ours() as ours:
        put(ours, result("a"), result("b"))
        assert [ours.is_empty(ignoring=list(ids)) for ids in ("", "a", "az", "ab", "abz")] == [0, 0, 0, 1, 1]
        filled = replace(ours.checkpoint(), filled=True)
    store.empty()
    with store.ours() as ours:
        assert not ours.write(writes([result("c")]), filled, later(filled))
    assert store.rows() == {}


def test_the_checkpoint_outlasts_the_last_row(store):
    with store.ours() as ours:
        put(ours, result("a"))
        put(ours, deletion("a"))
        assert (ours.is_empty(), ours.checkpoint().fingerprint, found(ours)) == (True, FINGERPRINT, set())
        put(ours, result("b"))
        assert found(ours) == {"b"}


def test_a_collection_that_is_removed_takes_its_checkpoint_with_it(store):
    with store.ours() as ours:
        put(ours, result("a"))
    store.remove()
    with store.ours() as ours:
        assert ours.checkpoint() is None
        put(ours, result("b", vector=vector_of("b", 5)))
    assert store.rows().keys() == {"b"}


@pytest.mark.parametrize("make", ["fill_by_hand", "make_another_shape"])
def test_someone_else_s_collection_is_refused_by_name(store, make):
    getattr(store, make)()
    with store.ours() as ours, pytest.raises(SettingsError, match=f"(?s){store.collection}.*--collection"):
        ours.checkpoint()


def test_awkward_ids_texts_and_metadata_stay_data(store):
    names = [AWKWARD, " ", "ä", "a\u0308", "A", "a", "7", "07", "a#0", "é" * 900]
    with store.ours() as ours:
        assert not put(ours, *(result(name, AWKWARD, {AWKWARD: name}, chunked=True) for name in names))
        for name in names:
            [hit] = ours.search(vector_of("q"), 5, [MetadataFilter.of(AWKWARD, name)])
            assert (hit.id, hit.text, hit.metadata) == (f"{name}#0", AWKWARD, {AWKWARD: name})
        put(ours, *(deletion(f"{name}#0") for name in names[1:]))
    assert store.rows().keys() == {f"{AWKWARD}#0"}


def test_long_ids_and_ids_with_nul_stay_apart_and_can_be_deleted(store):
    long = np.random.default_rng(0).bytes(20_000).hex()
    names = [f"{long}a", f"{long}b", "x\0", "x\ufffd", "x"]
    with store.ours() as ours:
        altered = put(ours, *map(result, names))
        assert len(altered) == (3 if store.kind == "postgres" else 0)
        assert {f"{long}a", f"{long}b", "x"} < found(ours)
    hashed_ids = [name for name in store.rows() if name not in names]
    with store.ours() as ours:
        put(ours, result("y"), *map(result, hashed_ids))  # users' ids that look like hashed ids
        put(ours, *map(deletion, names[1:3] + hashed_ids))
    assert {row["document_id"] for row in store.rows().values()} == {f"{long}a", "x\ufffd", "x", "y"}


def test_nul_is_kept_or_replaced_and_reported(store):
    with store.ours() as ours:
        altered = put(ours, result("a", "x\0y", {"k\0": ["v\0", "\\u0000"]}, chunked=True))
        assert found(ours, 'k\0="v\\u0000"') == {"a#0"}
    nul, row = "\ufffd" if store.kind == "postgres" else "\0", store.rows()["a#0"]
    assert (row["text"], row["metadata"]) == (f"x{nul}y", {f"k{nul}": [f"v{nul}", "\\u0000"]})
    assert bool(altered) == (nul != "\0")


def test_metadata_that_json_cannot_hold_is_converted_and_reported(store):
    metadata = {
        7: b"\xff",
        b"k": [float("nan"), msgpack.ExtType(5, b"ab"), msgpack.Timestamp(9)],
        None: 2**64 - 1,
    }
    with store.ours() as ours:
        assert put(ours, result("a", metadata=metadata, form="msgpack"))
    assert store.rows()["a"]["metadata"] == {"7": "/w==", "aw==": [None, "YWI=", 9], "None": 2**64 - 1}


@pytest.mark.parametrize(
    "digits", ["123456789012345678901234567890", "0.1234567890123456789012345", "1e-99999"]
)
def test_a_long_number_keeps_its_digits(store, digits):
    with store.ours() as ours:
        altered = put(ours, result("a", metadata={"n": LongNumber(digits), "long": 10**18}), result("b"))
        assert found(ours, f"n={digits}") == {"a"}
    assert store.rows()["a"]["metadata"]["n"] == (digits if altered else Decimal(digits))


def test_deep_and_large_metadata_is_stored_whole(store):
    deep = "bottom"
    for _ in range(64):
        deep = {"d": deep}
    large = {"first": 1, "numbers": list(range(2 * MAX_TERMS)), "words": "w" * 4_000_000, "last": 2}
    with store.ours() as ours:
        altered = put(ours, result("deep", metadata=deep), result("large", metadata=large))
        assert found(ours, "first=1", "last=2", "numbers=7") == {"large"}
    assert [row.id for row in altered] == ([] if store.kind == "postgres" else ["large"])
    assert {name: row["metadata"] for name, row in store.rows().items()} == {"deep": deep, "large": large}


@pytest.mark.parametrize("dimensions", [1, 2001, 4096])
def test_any_number_of_dimensions_is_stored_and_searched(store, dimensions):
    vectors = {name: vector_of(name, dimensions) * 1e7 for name in "abc"}
    with store.ours() as ours:
        put(ours, *(result(name, vector=vector) for name, vector in vectors.items()))
        [hit] = ours.search(vectors["b"], 1, [])
    assert hit.score == pytest.approx(1, abs=1e-5)
    assert dimensions == 1 or hit.id == "b"


def test_a_search_gives_the_nearest_first_with_their_cosines(store):
    texts = [f"text {n}" for n in range(60)]
    cosines = {text: float(vector_of(text) @ vector_of("q")) for text in texts}
    with store.ours() as ours:
        put(ours, *(result(text, text) for text in texts))
        for top in (1, 50, 1000):
            hits = ours.search(vector_of("q"), top, [])
            assert [hit.id for hit in hits] == sorted(texts, key=cosines.get, reverse=True)[:top]
            assert [hit.score for hit in hits] == pytest.approx([cosines[hit.id] for hit in hits], abs=1e-5)


def test_filters_mean_the_same_everywhere(store):
    rows = {
        "int": {"n": 7, "doc": {"lang": "en"}},
        "float": {"n": 7.0, "doc.lang": "en"},
        "string": {"n": "7", "doc": {"lang": "de"}},
        "true": {"n": True, "tags": ["sea", "moon"]},
        "one": {"n": 1, "tags": "sea", "parts": [{"kind": "a"}, {"kind": "b"}]},
        "null": {"n": None, "empty": ""},
        "bare": "ann",
        "none": None,
    }
    expected = {
        ("n=7",): "int float",
        ("n=7.00",): "int float",
        ('n="7"',): "string",
        ("n=true",): "true",
        ("n=1",): "one",
        ("n=null",): "null",
        ("n=NaN",): "",
        ("empty=",): "null",
        ("doc.lang=en",): "int float",
        ("lang=en",): "",
        ("tags=sea",): "true one",
        ("tags=sea", "tags=moon"): "true",
        ("parts.kind=b",): "one",
        ("=ann",): "bare",
        ("=null",): "none",
        ("author=ann",): "",
    }
    with store.ours() as ours:
        put(ours, *(result(name, name, metadata) for name, metadata in rows.items()))
        assert {where: found(ours, *where) for where in expected} == {
            k: set(v.split()) for k, v in expected.items()
        }
        assert found(ours, "author=ann", fields=["author"]) == {"bare"}


def test_a_rare_match_is_found_however_far_it_is(store):
    with store.ours() as ours:
        # Qdrant's local mode always searches exactly, so it needs fewer rows.
        put(ours, result("far", metadata={"tenant": 2}, vector=-vector_of("q")))
        for start in range(0, 100 if store.url.startswith("qdrant:///") else 1500, 100):
            put(ours, *(result(str(n), str(n), {"tenant": 1}) for n in range(start, start + 100)))
        assert found(ours, "tenant=2", top=3) == {"far"}


@pytest.mark.parametrize("field", ["text", "metadata"])
def test_a_search_is_refused_if_its_rows_hold_too_many_bytes(store, field):
    large = "é" * 50_000  # 100,000 bytes, which compress well
    text, metadata = (large, None) if field == "text" else ("Short.", {"page": large})
    with store.ours() as ours:
        put(ours, *(result(name, text, metadata, chunked=True, vector=vector_of(name)) for name in "abcde"))
        unlimited = ours.search(vector_of("q"), 10, [])
        assert [(hit.text, hit.metadata) for hit in unlimited] == [(text, metadata)] * 5
        expected = [hit._replace(score=pytest.approx(hit.score, abs=1e-6)) for hit in unlimited]
        assert ours.search(vector_of("q"), 3, [], 305_000) == expected[:3]
        with pytest.raises(ResultTooLarge, match=r"305,000 bytes.*fewer rows"):
            ours.search(vector_of("q"), 4, [], 305_000)
        with pytest.raises(ResultTooLarge):
            ours.search(vector_of("q"), 1, [], 99_000)


@pytest.mark.parametrize("store", ["postgres", "vector_set"], indirect=True)
def test_a_result_that_is_too_large_is_not_loaded(store):
    with store.ours() as ours:
        put(ours, *(result(str(n), str(n), "m" * 1_000_000) for n in range(30)))
        tracemalloc.start()
        try:
            with pytest.raises(ResultTooLarge):
                ours.search(vector_of("q"), 30, [], 3 << 20)
            assert tracemalloc.get_traced_memory()[1] < 6 << 20
        finally:
            tracemalloc.stop()
        assert len(ours.search(vector_of("q"), 30, [])) == 30


def test_a_checkpoint_of_format_1_is_read_and_an_unknown_format_is_refused():
    checkpoint = Checkpoint("out", "f", 8, "sink.7", Position("o", {"0": [40]}), True)
    assert Checkpoint.decode(FORMAT_1_JSON, "the store") == checkpoint
    position = {
        "origin": "o",
        "positions": {"0": [40]},
        "as_of_ms": 0,
        "began_ms": 0,
        "undoing": False,
        "versions_from": None,
    }
    format_2 = json.loads(FORMAT_1_JSON) | {"v": 2, "place": position, "manifest": ""}
    assert json.loads(checkpoint.encode()) == format_2
    with pytest.raises(StoreError, match="Upgrade embedstream"):
        Checkpoint.decode(FORMAT_1_JSON.replace(":1,", ":3,", 1), "the store")
