"""Tests for Redis alone. It has one main thread, which none of our commands may block for long."""

import uuid
from dataclasses import replace

import numpy as np
import pytest
import redis

from embedstream.brokers.feed import Position
from embedstream.errors import SettingsError, StoreError
from embedstream.messages.versions import DELETE_MARKER_SECONDS
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.redis import search
from tests.stores.test_contract import FORMAT_1_JSON, found, later, put, writes
from tests.stores.test_qdrant_checkpoint import resumed
from tests.stores.test_versions import all_versions, mark_all_rows_as_versioned, versioned
from tests.support.results import deletion, result, vector_of

pytestmark = pytest.mark.xdist_group("stores")


@pytest.fixture
def store(vector_set_store, monkeypatch):
    """A store whose scan takes many slices, and whose index search stops before it finds the rare rows."""
    monkeypatch.setattr(search, "SLICE_ROWS", 50)
    monkeypatch.setattr(search, "MAX_FILTER_EFFORT", 1)
    with vector_set_store.ours() as ours:
        put(ours, *(result(str(n), str(n), {"rare": n % 100 == 7, "odd": n % 200 > 99}) for n in range(1000)))
    return vector_set_store


def commands_during(store, call):
    """The arguments of each command, those within scripts included."""
    store.run("CONFIG", "SET", "slowlog-log-slower-than", 0, "slowlog-max-len", 10_000)
    store.run("SLOWLOG", "RESET")
    try:
        call()
        return [entry[3] for entry in store.run("SLOWLOG", "GET", -1)]
    finally:
        store.run("CONFIG", "SET", "slowlog-log-slower-than", 10_000)


@pytest.mark.parametrize("slice_bytes", [1, 1 << 20])
def test_rare_rows_are_found_exactly_by_a_scan_in_slices(store, monkeypatch, slice_bytes):
    monkeypatch.setattr(search, "SLICE_BYTES", slice_bytes)
    cosines = {str(n): float(vector_of(str(n)) @ vector_of("q")) for n in range(107, 1000, 200)}
    where, hits = [MetadataFilter.parse("rare=true"), MetadataFilter.parse("odd=true")], []
    with store.ours() as ours:
        commands = commands_during(store, lambda: hits.extend(ours.search(3 * vector_of("q"), 4, where)))
    assert [hit.id for hit in hits] == sorted(cosines, key=cosines.get, reverse=True)[:4]
    assert [hit.score for hit in hits] == pytest.approx([cosines[hit.id] for hit in hits], abs=1e-5)
    assert not any(b"TRUTH" in command for command in commands)
    assert sum(command[0] == b"VRANGE" for command in commands) == (1001 if slice_bytes == 1 else 21)


def test_a_scan_goes_on_after_the_row_that_it_stopped_at_is_deleted(store, monkeypatch):
    with store.ours() as ours, store.ours() as sink:
        execute = ours._client.execute_command

        def delete_first(*command):
            if command[:2] == ("EVAL_RO", search._SCAN) and not command[4].endswith((b"-", b"7")):
                put(sink, deletion(command[4][1:].decode()))
            return execute(*command)

        monkeypatch.setattr(ours._client, "execute_command", delete_first)
        assert found(ours, "rare=true", top=11) == {str(n) for n in range(7, 1000, 100)}
    assert len(store.rows()) < 1000


def test_a_row_that_changes_during_a_search_is_scored_and_filtered_as_it_is_returned(store, monkeypatch):
    with store.ours() as ours, store.ours() as sink:
        execute = ours._client.execute_command

        def change_first(*command):
            if command[:2] == ("EVAL_RO", search._FETCH):
                put(sink, result("7", "q", {"rare": True}), result("107", "q", {"rare": False}))
            return execute(*command)

        monkeypatch.setattr(ours._client, "execute_command", change_first)
        hits = ours.search(vector_of("q"), 10, [MetadataFilter.parse("rare=true")])
    assert {hit.id for hit in hits} == {str(n) for n in range(7, 1000, 100)} - {"107"}
    assert (hits[0].id, hits[0].score) == ("7", pytest.approx(1, abs=1e-5))


@pytest.mark.parametrize("vrange", ["+vrange", "-vrange"])
def test_a_reader_needs_only_the_documented_commands(store, vrange):
    """Without VRANGE, as before Redis 8.4, the server's own exact search finds the rare rows."""
    rights = ["+hello", "+type", "+get", "+vcard", "+vsim", "+vgetattr", "+vemb", "+eval_ro", vrange]
    store.run("ACL", "SETUSER", user := uuid.uuid4().hex, "on", ">x", "~*", *rights)
    with replace(store, url=store.url.replace("://", f"://{user}:x@")).ours() as reader:
        assert reader.checkpoint().dimensions == 8
        assert found(reader, "rare=true", top=11) == {str(n) for n in range(7, 1000, 100)}


@pytest.mark.parametrize(("dimensions", "rows"), [(8, 128), (384, 128), (1024, 48), (16384, 4)])
def test_a_write_takes_fewer_rows_when_vectors_are_longer(vector_set_store, dimensions, rows):
    with vector_set_store.ours() as ours:
        put(ours, result("a", vector=np.ones(dimensions, np.float32)))
        assert ours.batch_rows == rows


@pytest.mark.parametrize("option", ["decode_responses=True", "protocol=3", "encoding=latin-1"])
def test_an_application_s_options_for_decoding_replies_are_ignored(vector_set_store, option):
    with replace(vector_set_store, url=f"{vector_set_store.url}?{option}").ours() as ours:
        put(ours, result("é"))
        assert found(ours, top=1) == {"é"}
    assert vector_set_store.rows().keys() == {"é"}


def test_an_option_with_a_wrong_value_is_a_settings_error(vector_set_store):
    with pytest.raises(SettingsError, match="redis-py's options"):
        replace(vector_set_store, url="rediss://127.0.0.1:1?ssl_cert_reqs=never").ours()


def backup(store, *suffixes):
    """Returns a function that restores the keys with these suffixes to their present state."""
    dumps = {store.collection + suffix: store.run("DUMP", store.collection + suffix) for suffix in suffixes}
    return lambda: [store.run("RESTORE", key, 0, dump, "REPLACE") for key, dump in dumps.items()]


@pytest.mark.parametrize("restored", ["", ".bookmark"])
@pytest.mark.parametrize(
    "newer",
    [
        [[result("f")]],
        [[result("e", "Edited.")]],
        [[deletion("e")]],
        [[deletion(name) for name in "abc"]],
        [[deletion(name) for name in "abcde"]],
        [[result("f"), deletion("a")], [deletion("f"), result("a", "Back.")]],
    ],
)
def test_a_set_and_a_checkpoint_from_different_moments_start_over(vector_set_store, restored, newer):
    store = vector_set_store
    with store.ours() as running:
        put(running, *map(result, "abcde"))
        restore = backup(store, restored)
        for messages in newer:
            put(running, *messages)
        stale = running.checkpoint()
        restore()
        assert not running.write(writes([result("late")]), stale, later(stale))
        assert (running.checkpoint().position, all_versions(running)) == (Position("o"), {})
        assert resumed(store).position == Position("o")
        versioned(running, "2", result("g"))
        assert (resumed(store).position.reaches(stale.position), all_versions(running)) == (True, {"g": "2"})


@pytest.mark.parametrize(("keys", "kept"), [([], {}), ([".versions"], {"a": "Monday", "b": "Monday"})])
def test_a_set_that_is_restored_with_its_checkpoint_never_has_newer_versions(vector_set_store, keys, kept):
    with vector_set_store.ours() as ours:
        versioned(ours, "Monday", result("a"), result("b"))
        mark_all_rows_as_versioned(ours)
        restore, monday = backup(vector_set_store, "", ".bookmark", *keys), ours.checkpoint()
        versioned(ours, "Friday", result("a", "Edited."), deletion("b"))
        restore()
        expected = monday if kept else monday.without_versions()
        assert (resumed(vector_set_store), ours.versions(["a", "b"])) == (expected, kept)
        assert b'"witnesses":["' in vector_set_store.run("GET", f"{vector_set_store.collection}.bookmark")
        versioned(ours, "Tuesday", result("c"))
        assert all_versions(ours) == kept | {"c": "Tuesday"}


def test_a_lost_checkpoint_comes_back_from_its_copy_only_for_the_same_set(vector_set_store):
    store, key = vector_set_store, f"{vector_set_store.collection}.bookmark"
    with store.ours() as ours:
        versioned(ours, "1", result("a"))
        restore_older_set = backup(store, "")
        versioned(ours, "2", result("b"))
        mark_all_rows_as_versioned(ours)
        saved, text = ours.checkpoint(), store.run("GET", key)
        store.run("DEL", key)
        assert (ours.checkpoint(), all_versions(ours)) == (saved, {"a": "1", "b": "2"})
        assert (resumed(store), store.run("GET", key)) == (saved, text)
        store.run("DEL", key, store.collection)
        ours.prepare()
        assert ours.checkpoint() is None
        restore_older_set()
        with pytest.raises(SettingsError, match="Something else has filled"):
            ours.checkpoint()


def test_a_checkpoint_of_format_1_is_trusted_and_gains_witnesses(vector_set_store):
    store = vector_set_store
    store.run("VADD", store.collection, "VALUES", 8, *range(8), "a", "NOQUANT", "SETATTR", '{"terms":[]}')
    store.run("SET", f"{store.collection}.bookmark", FORMAT_1_JSON)
    restore = backup(store, "")
    assert resumed(store).position == Position("o", {"0": [40]})
    with store.ours() as ours:
        put(ours, deletion("never"))
    restore()
    assert resumed(store).position == Position("o")


def test_only_the_version_of_a_deleted_row_expires(vector_set_store):
    with vector_set_store.ours() as ours:
        put(ours, result("kept"), deletion("gone"), deletion("back"))
        put(ours, result("back"))
    key = f"{vector_set_store.collection}.versions"
    lifetimes = vector_set_store.run("HTTL", key, "FIELDS", 3, "kept", "back", "gone")
    assert lifetimes == [-1, -1, pytest.approx(DELETE_MARKER_SECONDS, abs=600)]


@pytest.mark.parametrize("command", [["HSET", "a", "1"], ["SET", "1"]])
def test_another_program_s_key_is_not_taken_for_the_versions(vector_set_store, command):
    vector_set_store.run(command[0], key := f"{vector_set_store.collection}.versions", *command[1:])
    untouched = vector_set_store.run("DUMP", key)
    with vector_set_store.ours() as ours, pytest.raises(SettingsError, match=f"uses the key {key}"):
        put(ours, result("a"))
    assert (vector_set_store.run("DUMP", key), vector_set_store.rows()) == (untouched, {})


def test_a_writer_needs_only_the_documented_commands(vector_set_store):
    store, user = vector_set_store, uuid.uuid4().hex
    rights = (
        "+hello +type +get +vcard +vsim +vgetattr +vemb +vrange +eval_ro +eval +set +vadd +vrem +vsetattr"
    )
    rights += " +vrandmember +exists +unlink +hget +hset +hdel +hscan"
    store.run("ACL", "SETUSER", user, "on", ">x", f"~{store.collection}*", *rights.split())
    with replace(store, url=store.url.replace("://", f"://{user}:x@")).ours() as ours:
        with pytest.raises(StoreError, match="may not run HEXPIRE"):
            ours.check_can_write(8)
        store.run("ACL", "SETUSER", user, "+hexpire")
        ours.check_can_write(8)
        put(ours, result("a"), deletion("b"))
        assert (all_versions(ours).keys(), len(next(ours.scan()))) == ({"a", "b"}, 1)


def test_a_server_without_vrange_is_still_scanned(store, monkeypatch):
    with store.ours() as ours:
        execute = ours._client.execute_command

        def as_redis_8_0(*command):
            if command[0] == "VRANGE":
                raise redis.ResponseError("unknown command 'VRANGE'")
            return execute(*command)

        monkeypatch.setattr(ours._client, "execute_command", as_redis_8_0)
        assert sorted(int(row.id) for page in ours.scan() for row in page) == list(range(1000))


def test_a_set_that_is_deleted_during_a_read_is_not_taken_for_another_programs(vector_set_store, monkeypatch):
    with vector_set_store.ours() as ours:
        put(ours, result("a"))
        read_checkpoint = ours._read_checkpoint

        def after_a_deletion(**options):
            vector_set_store.remove()
            return read_checkpoint(**options)

        monkeypatch.setattr(ours, "_read_checkpoint", after_a_deletion)
        assert ours.checkpoint() is None
