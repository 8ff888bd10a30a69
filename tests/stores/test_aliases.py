"""Aliases in every store, and what a user's own client sees of them."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psycopg
import pytest

from embedstream.brokers.feed import Position
from embedstream.errors import SettingsError, StoreError
from embedstream.sink.order import Changes
from embedstream.sink.writer import CheckpointWriter
from embedstream.stores.base import Checkpoint, StoreUnavailable
from embedstream.stores.rows import IndexRow, Writes
from tests.stores.test_contract import apply
from tests.support.results import FINGERPRINT
from tests.support.stores import KINDS

pytestmark = pytest.mark.xdist_group("stores")


@pytest.fixture(params=[*KINDS, "qdrant_cluster"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


def named(store, suffix):
    return replace(store, collection=f"{store.collection} {suffix}")


def filled(store, suffix, dimensions=4):
    """Makes a collection with one row, whose id is the suffix."""
    row = IndexRow(suffix, suffix, None, None, None, np.ones(dimensions, np.float32), "out/0/0")
    with (made := named(store, suffix)).ours() as ours:
        apply(ours, Writes([row]))
    return made


def point(alias, target, expected=None):
    with target.ours() as ours:
        return ours.point_alias(alias.collection, expected and expected.collection)


def target_of(alias):
    with alias.ours() as ours:
        return ours.alias_target()


def test_an_alias_moves_only_from_the_expected_collection(store):
    assert target_of(store) is None
    old, new, third = filled(store, "Old"), filled(store, "new", 6), filled(store, "third")
    assert (point(store, old, new), target_of(store)) == (False, None)
    assert (point(store, old), target_of(store), target_of(old)) == (True, old.collection, None)
    assert (point(store, new), point(store, new, third), target_of(store)) == (False, False, old.collection)
    assert (point(store, new, old), point(store, new, old), target_of(store)) == (True, True, new.collection)
    if store.kind == "redis":
        assert store.run("GET", store.collection).decode() == f"embedstream-alias:{new.collection}"
    else:
        assert list(store.rows()) == ["new"]
    assert (point(store, old, new), target_of(store)) == (True, old.collection)


def test_an_alias_cannot_take_a_name_that_is_in_use_or_point_at_an_alias(store):
    old, new, empty, foreign = filled(store, "old"), filled(store, "new"), *(named(store, n) for n in "ef")
    with empty.ours() as ours:
        ours.create(Checkpoint("out", FINGERPRINT, 4, "test.0"))
    foreign.make_another_shape()
    for taken in (old, new, empty, foreign):
        with pytest.raises(SettingsError, match="cannot be an alias"):
            point(taken, new)
    assert (list(old.rows()), point(store, old)) == (["old"], True)
    with pytest.raises(SettingsError, match="is itself an alias"):
        point(named(store, "chain"), store)


def test_a_sink_refuses_an_alias_even_if_the_alias_is_made_while_the_sink_waits(store):
    old = filled(store, "old")
    with store.ours() as ours, pytest.MonkeyPatch.context() as patch:
        (writer := CheckpointWriter(ours, "out")).load()
        point(store, old)
        patch.setattr(writer, "confirm", lambda: None)  # as if the alias came just after that check
        vectors = Changes(fingerprints={(FINGERPRINT, 4): "out/0/1"})
        for write in (lambda: writer.plan(vectors, Position()), writer.load):
            with pytest.raises(SettingsError, match=f"is an alias(.|\n)*--collection {old.collection}"):
                write()


@pytest.mark.parametrize("kind", ["postgres", "vector_set"])
def test_one_of_several_concurrent_moves_succeeds(request, kind):
    store = request.getfixturevalue(f"{kind}_store")
    targets, expected = [filled(store, name) for name in "abcd"], None
    for _ in range(2):
        with ThreadPoolExecutor(4) as pool:
            moved = list(pool.map(point, [store] * 4, targets, [expected] * 4))
        expected = targets.pop(moved.index(True))
        assert (sum(moved), target_of(store)) == (1, expected.collection)


def test_a_redis_user_who_only_searches_can_read_an_alias_and_other_strings_are_left_alone(vector_set_store):
    store, user = vector_set_store, uuid.uuid4().hex
    old = filled(store, "old")
    store.run("SET", (text := named(store, "text")).collection, old.collection)
    for taken in (text, replace(store, collection="later.bookmark")):
        with pytest.raises(SettingsError, match="cannot be an alias"):
            point(taken, old)
    point(store, old)
    store.run(
        "ACL", "SETUSER", user, "on", ">x", f"~{store.collection}", "+hello", "+type", "+get", "+eval_ro"
    )
    reader = replace(store, url=store.url.replace("://", f"://{user}:x@"))
    assert (target_of(reader), target_of(text)) == (old.collection, None)


def test_a_qdrant_key_for_one_collection_cannot_move_an_alias(qdrant_cluster_store, qdrant_stand_in):
    old, qdrant_stand_in.scoped_key = filled(qdrant_cluster_store, "old"), True
    with pytest.raises(StoreError, match="a key that manages the cluster"):
        point(qdrant_cluster_store, old)


class TestPostgres:
    @pytest.fixture
    def store(self, postgres_store, postgres_server):
        return replace(postgres_store, url=postgres_server.new_database())

    def test_a_users_view_survives_a_change_of_dimensions_and_uses_the_index(self, store):
        old, new = filled(store, "old"), filled(store, "new", 2)
        point(store, old)
        store.run("CREATE VIEW mine AS SELECT * FROM {}")
        point(store, new, old)
        planned = replace(store, url=f"{store.url}?options=-cenable_seqscan%3Doff")
        plan = planned.run("EXPLAIN SELECT id FROM mine ORDER BY embedding <=> '[1,0]' LIMIT 1")
        assert f'Index Scan using "{new.collection}_embedstream_hnsw"' in str(plan)
        mine = replace(store, collection="mine")
        assert target_of(mine) is None
        with pytest.raises(SettingsError, match="cannot be an alias"):
            point(mine, old)

    def test_an_alias_survives_a_rename_and_a_restore(self, store, postgres_server):
        point(store, old := filled(store, "old"))
        old.run("ALTER TABLE {} RENAME TO renamed")
        (restored := replace(store, url=postgres_server.new_database())).restore(store.dump())
        assert (target_of(restored), list(restored.rows())) == ("renamed", ["old"])

    def test_readers_neither_gain_nor_lose_access(self, store):
        old, new, role = filled(store, "old"), filled(store, "new"), f"role_{uuid.uuid4().hex[:8]}"
        point(store, old)
        store.run(f"CREATE ROLE {role} LOGIN PASSWORD 'x'")
        reader = replace(store, url=store.url.replace("postgres@", f"{role}:x@"))
        assert target_of(reader) == old.collection
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            reader.rows()
        old.run(f"GRANT SELECT ON {{0}} TO {role}; ALTER TABLE {{0}} ENABLE ROW LEVEL SECURITY")
        assert reader.rows() == {}
        with pytest.raises(SettingsError, match="has row security"):
            point(store, new, old)
        old.run("ALTER TABLE {} DISABLE ROW LEVEL SECURITY")
        with pytest.raises(SettingsError, match="Run this first: ") as refused:
            point(store, new, old)
        store.run(str(refused.value).partition("Run this first: ")[2])
        assert (point(store, new, old), list(reader.rows())) == (True, ["new"])

    def test_a_move_does_not_queue_behind_a_long_transaction(self, store):
        old, new = filled(store, "old"), filled(store, "new")
        point(store, old)
        with psycopg.connect(store.url) as report:
            report.execute(f"SELECT FROM {store.collection}")
            with pytest.raises(StoreUnavailable, match="a long transaction"):
                point(store, new, old)
            assert list(store.rows()) == ["old"]
        assert point(store, new, old)
