"""Qdrant's checkpoint is never ahead of its points, after a restore or a migration."""

import copy
import json
from dataclasses import replace

import pytest

from embedstream.brokers.feed import Position
from embedstream.errors import SettingsError
from embedstream.stores.base import Checkpoint
from embedstream.stores.payloads import payload_of
from embedstream.stores.qdrant import store as qdrant
from embedstream.stores.qdrant.points import point_id
from tests.stores.test_contract import FORMAT_1_JSON, found, later, put, writes
from tests.stores.test_qdrant import VECTORS
from tests.support.results import result, vector_of

pytestmark = pytest.mark.xdist_group("stores")
FORMAT_1 = Checkpoint("out", "f", 8, "sink.7", Position("o", {"0": [40]}), True)


@pytest.fixture
def server(qdrant_stand_in):
    return qdrant_stand_in


@pytest.fixture
def store(qdrant_cluster_store):
    return qdrant_cluster_store


def resumed(store):
    """Returns the checkpoint from which a new sink would resume."""
    with store.ours() as ours:
        ours.prepare()
        return ours.checkpoint()


def format_1_collection(server, store, **metadata):
    collection = server.add(store.collection, VECTORS, {"embedstream": FORMAT_1_JSON, **metadata})
    [row] = writes([result("a")]).rows
    collection.upsert(
        {"points": [{"id": point_id("a"), "vector": row.vector.tolist(), "payload": payload_of(row)}]}
    )
    return collection


@pytest.mark.parametrize("oldest", range(3))
def test_shards_that_were_snapshotted_in_turn_go_on_from_the_oldest(server, store, oldest):
    snapshots, positions = {}, []
    with store.ours() as ours:
        for turn in range(4):
            put(ours, *(result(f"{turn}-{n}") for n in range(9)))
            positions.append(ours.checkpoint().position)
            snapshots.setdefault(
                shard := (oldest + turn) % 3, server.collections[store.collection].snapshot(shard)
            )
        stale = ours.checkpoint()
        server.collections[store.collection].shards = [snapshots[shard] for shard in range(3)]
        assert not ours.write(writes([result("late")]), stale, later(stale))
        assert resumed(store).position == positions[0]
        put(ours, result("next"))
        assert resumed(store).position.reaches(stale.position)


@pytest.mark.parametrize("moment", ["before_batch", "after_batch"])
def test_a_shard_that_is_restored_during_a_write_holds_the_checkpoint_back(server, store, moment):
    with store.ours() as ours:
        put(ours, result("a"))
        collection, old = server.collections[store.collection], ours.checkpoint()
        snapshot = collection.snapshot(1)
        put(ours, result("b"))
        before = ours.checkpoint()
        setattr(server, moment, lambda: collection.shards.__setitem__(1, snapshot))
        assert not ours.write(writes([result("c")]), before, later(before))
    assert resumed(store).position == old.position


@pytest.mark.parametrize("scoped_key", [False, True])
def test_a_shard_that_has_lost_everything_is_filled_from_the_start(server, store, scoped_key):
    collection, server.scoped_key = server.add(store.collection, VECTORS), scoped_key
    with store.ours() as ours:
        put(ours, *map(result, "abcdef"))
    collection.shards[2].clear()
    assert resumed(store).position == Position("o")


@pytest.mark.parametrize(("old", "new"), [(1, 2), (3, 2)])
def test_resharding_keeps_the_position_and_gives_each_shard_a_copy(server, store, old, new):
    server.shards = old
    with store.ours() as ours:
        put(ours, *map(result, "abcdef"))
        saved = ours.checkpoint()
    points, server.shards = server.collections[store.collection].points(), new
    (collection := server.add(store.collection, VECTORS)).upsert({"points": points})
    assert resumed(store) == saved
    assert all(
        any("embedstream" in point["payload"] for point in shard.values()) for shard in collection.shards
    )


def test_a_user_s_search_never_sees_the_checkpoint_and_a_scroll_sees_it_last(qdrant_store):
    with qdrant_store.ours() as ours:
        put(ours, *map(result, "abc"))
    with qdrant_store.client() as client:
        hits = client.query_points(qdrant_store.collection, vector_of("q").tolist()).points
        points, _ = client.scroll(qdrant_store.collection)
    assert {hit.payload["id"] for hit in hits} == set("abc")
    assert ["embedstream" in point.payload for point in points] == [False, False, False, True]


def test_a_reader_changes_nothing_in_a_format_1_collection(server, store):
    untouched = copy.deepcopy(format_1_collection(server, store))
    with store.ours() as ours:
        assert (ours.checkpoint(), found(ours)) == (FORMAT_1, {"a"})
    assert server.collections[store.collection] == untouched


def test_a_format_1_position_is_trusted_once_and_never_after_a_restore(server, store):
    collection = format_1_collection(server, store)
    older = copy.deepcopy(collection.shards)
    assert resumed(store) == resumed(store) == FORMAT_1
    assert json.loads(collection.metadata["embedstream"])["v"] == 2  # which a released sink refuses
    collection.shards = older
    assert resumed(store) == replace(FORMAT_1, version_token=".start", position=Position("o"))


def test_a_format_1_position_that_cannot_be_replaced_by_a_label_is_not_trusted(server, store):
    format_1_collection(server, store)
    server.scoped_key = True
    assert resumed(store).position == Position("o")


@pytest.mark.parametrize(("redone", "offset"), [("an-earlier-token", 30), ("token", 40)])
def test_a_pending_format_1_rewind_is_applied(server, store, redone, offset):
    redo = json.dumps({"token": "token", "positions": {"0": [30]}})
    format_1_collection(server, store, embedstream_redo=redo, embedstream_redone=redone)
    assert resumed(store).position == Position("o", {"0": [offset]})


def test_the_label_learns_when_the_output_began(server, store):
    with store.ours() as ours:
        put(ours, result("a"))
        before = ours.checkpoint()
        after = replace(later(before), position=Position("o", {"0": [99]}, as_of_ms=9, began_ms=5))
        assert ours.write(writes([result("b")]), before, after)
    label = Checkpoint.decode(server.collections[store.collection].metadata["embedstream"], "label")
    assert label.position == Position("o", as_of_ms=5, began_ms=5)


def test_rows_with_neither_a_checkpoint_nor_a_label_are_refused(server, store):
    format_1_collection(server, store).metadata.clear()
    with pytest.raises(SettingsError, match="Something else has filled"):
        resumed(store)


@pytest.mark.parametrize("noticed_by", ["a new sink", "the running sink"])
def test_a_replica_that_was_restored_alone_is_filled_from_the_start(server, store, monkeypatch, noticed_by):
    """The snapshot priority `no_sync` restores one replica, which our reads need not reach."""
    for name in ("REPLICA_LAG_SECONDS", "REPLICA_CHECK_SECONDS", "CONFIG_CACHE_SECONDS"):
        monkeypatch.setattr(qdrant, name, 0)
    replica = (collection := server.add(store.collection, VECTORS)).add_replica()
    with store.ours() as running:
        put(running, result("a"))
        snapshot = copy.deepcopy(replica.shards)
        put(running, result("b"))
        stale = running.checkpoint()
        assert resumed(store) == stale
        replica.shards = snapshot
        if noticed_by == "the running sink":
            assert not running.write(writes([result("late")]), stale, later(stale))
            running.prepare()
        assert resumed(store).position == Position("o")
        put(running, result("a"), result("b"))
    assert replica.shards == collection.shards
    assert resumed(store).position.reaches(stale.position)


def test_a_replica_that_is_down_does_not_cost_the_position(server, store):
    server.add(store.collection, VECTORS).add_replica()
    with store.ours() as ours:
        put(ours, result("a"))
        server.highest_peer_is_down = True
        assert resumed(store) == ours.checkpoint()
        assert resumed(store).position.positions
