"""A table is never paired with a checkpoint that is ahead of its rows, however it is restored."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg
import pytest

from embedstream.brokers.feed import Position
from embedstream.engine.jobs import Embedding
from embedstream.errors import SettingsError, StoreError
from embedstream.messages.encode import Encoder
from embedstream.messages.types import Document
from embedstream.stores.base import Checkpoint
from embedstream.stores.postgres import versions
from tests.stores.test_contract import found, later, put, writes
from tests.stores.test_qdrant_checkpoint import resumed
from tests.stores.test_versions import all_versions, mark_all_rows_as_versioned, versioned
from tests.support.outside import Message
from tests.support.results import FINGERPRINT, deletion, result, vector_of
from tests.support.stores import PostgresOutside

pytestmark = pytest.mark.xdist_group("stores")
TABLE, BOTH = ["--table=rows"], ["--table=rows", "--table=embedstream_bookmarks"]
START = Position("o")
AS_RELEASED = """
ALTER TABLE embedstream_bookmarks DROP COLUMN filenode, DROP COLUMN checksum, DROP COLUMN witnesses,
    DROP COLUMN versions_key;
DROP TABLE embedstream_versions;
COMMENT ON COLUMN {}.embedding IS NULL
"""


@pytest.fixture
def store(postgres_server):
    """Its rows have been added, edited, repeated and deleted, so the checksum covers each kind of write."""
    store = PostgresOutside(postgres_server.new_database(), "rows")
    with store.ours() as ours:
        put(ours, result("a"), result("b", metadata={"n": 1.50, "é": None}), result("c", chunked=True))
        put(ours, result("a", "Edited."), result("c", chunked=True), deletion("b"), deletion("never"))
        ours.prepare()
    return store


def change(store, *messages):
    with store.ours() as ours:
        put(ours, *messages)


@pytest.mark.parametrize("newer", [result("d"), result("a", "Edited again."), deletion("a")])
@pytest.mark.parametrize("how", ["clean", "TRUNCATE", "DELETE FROM"])
def test_a_table_that_is_restored_alone_is_filled_from_the_start(store, how, newer):
    dump = store.dump(*TABLE)
    with store.ours() as running:
        put(running, newer)
        stale = running.checkpoint()
        if how != "clean":
            store.run(how + " {}")
        store.restore(dump, "--clean" if how == "clean" else "--data-only")
        assert not running.write(writes([result("late")]), stale, later(stale))
        assert (running.checkpoint().fingerprint, found(running)) == (stale.fingerprint, {"a", "c#0"})
    assert resumed(store).position == START
    change(store, result("e"))
    assert resumed(store).position.reaches(stale.position)


@pytest.mark.parametrize("tables", [BOTH, []])
def test_a_table_that_is_restored_with_its_checkpoint_goes_on_from_there(store, tables):
    dump, saved = store.dump(*tables), resumed(store)
    change(store, result("d"))
    store.restore(dump, "--clean")
    assert resumed(store) == saved


def test_a_table_that_is_restored_alone_and_lacks_nothing_keeps_its_position(store):
    saved = resumed(store)
    store.restore(store.dump(*TABLE), "--clean")
    assert resumed(store) == saved


@pytest.mark.parametrize("rewrite", ["VACUUM FULL {}", "ALTER TABLE {} ADD n serial"])
def test_a_table_that_is_rewritten_keeps_its_position(store, rewrite):
    store.run("DELETE FROM {}")  # the checksum starts anew with the next write
    change(store, result("d"), result("e"))
    saved = resumed(store)
    store.run(rewrite)
    assert resumed(store) == saved


def test_a_table_is_known_in_another_database_and_keeps_the_user_s_comment(store, postgres_server):
    store.run("COMMENT ON COLUMN {}.embedding IS 'It''s ours.'")
    saved, other = resumed(store), replace(store, url=postgres_server.new_database())
    other.run("CREATE EXTENSION vector")
    other.restore(store.dump(*TABLE))
    assert resumed(other) == saved.at_start()
    assert other.run("SELECT col_description('rows'::regclass, 6)")[0][0].startswith(
        "It's ours.\nembedstream: "
    )


def test_a_table_that_was_picked_from_a_whole_dump_asks_for_its_primary_key(store):
    dump = store.dump()
    change(store, result("d"))
    store.restore(dump, "--clean", *TABLE)
    with pytest.raises(SettingsError, match="Add a primary key"):
        resumed(store)
    store.run("ALTER TABLE {} ADD PRIMARY KEY (id)")
    assert resumed(store).position == START


def test_another_table_of_the_same_name_does_not_inherit_the_checkpoint(store):
    store.remove()
    store.fill_by_hand()
    with pytest.raises(SettingsError, match="Something else has filled"):
        resumed(store)


def test_a_released_checkpoint_is_read_as_it_is_and_migrated_by_the_sink(store):
    saved = resumed(store)
    store.run(AS_RELEASED)
    with replace(store, url=f"{store.url}?options=-cdefault_transaction_read_only%3Don").ours() as reader:
        assert (reader.checkpoint(), found(reader)) == (saved, {"a", "c#0"})
    assert resumed(store) == saved
    dump = store.dump(*TABLE)
    change(store, result("d"))
    store.restore(dump, "--clean")
    assert resumed(store).position == START


def test_a_user_who_owns_neither_table_is_told_what_to_run_and_then_goes_on(store, postgres_server):
    saved, role = resumed(store), store.url.rpartition("/")[2]
    store.run(AS_RELEASED)
    store.run("DROP INDEX rows_embedstream_hnsw")
    store.run(f"CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT ALL ON {{}}, embedstream_bookmarks TO {role}")
    guest = replace(store, url=store.url.replace("postgres@", f"{role}:x@"))
    with pytest.raises(StoreError, match="Run this as its owner") as refused:
        resumed(guest)
    store.run(str(refused.value).rpartition("owner: ")[2])
    assert resumed(guest) == saved
    change(guest, result("d"))
    assert store.rows().keys() == {"a", "c#0", "d"}


@pytest.mark.parametrize("migrating", [False, True])
def test_sinks_that_start_together_set_up_the_tables_once(postgres_server, migrating):
    store, start = PostgresOutside(postgres_server.new_database(), "rows"), threading.Barrier(4)
    if migrating:
        change(store, result("a"))
        store.run(AS_RELEASED)

    def set_up(number):
        with store.ours() as ours:
            saved = ours.checkpoint()
            start.wait()
            ours.prepare() if saved else ours.create(Checkpoint("out", FINGERPRINT, 8, f"sink-{number}.0"))
            ours.build_index(8)
            return ours.checkpoint().version_token

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(set_up, range(4)))) == 1
    assert store.run("SELECT count(*) FROM pg_indexes WHERE indexdef ~ 'hnsw'") == [(1,)]


def test_a_delete_of_everything_is_noticed_although_it_misses_a_write(store):
    change(store, *map(result, "mnopq"))
    with store.ours() as running, psycopg.connect(store.url) as user:
        user.execute("DELETE FROM rows")
        put(running, result("0 missed"))
        put(running, result("1 missed"))
        stale = running.checkpoint()
        user.commit()
        assert not running.write(writes([result("late")]), stale, later(stale))
        assert running.checkpoint().position == START
    assert (store.rows().keys(), resumed(store).position) == ({"0 missed", "1 missed"}, START)


def test_rows_that_are_restored_into_a_table_that_the_sink_left_empty_are_noticed(store):
    dump = store.dump(*TABLE)
    change(store, deletion("a"), deletion("c#0"))
    store.restore(dump, "--data-only")
    assert resumed(store).position == START


def test_filling_a_column_of_the_user_s_own_keeps_the_position_and_the_versions(store):
    with store.ours() as ours:
        saved, known = ours.checkpoint(), all_versions(ours)
        store.run("ALTER TABLE {0} ADD n integer; UPDATE {0} SET n = 1")
        assert (resumed(store), all_versions(ours)) == (saved, known)


def test_a_trigger_that_rewrites_rows_costs_neither_the_position_nor_the_versions(store):
    store.run("""
        CREATE FUNCTION redact() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.text = ''-''; RETURN NEW; END';
        CREATE TRIGGER redact BEFORE INSERT OR UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION redact()
    """)
    with store.ours() as ours:
        versioned(ours, "2", result("a"), result("d"))
        saved = ours.checkpoint()
        store.run("VACUUM FULL {}")
        assert (resumed(store), ours.versions(["a", "d"])) == (saved, {"a": "2", "d": "2"})


@pytest.mark.parametrize("how", ["TRUNCATE", "DELETE FROM"])
def test_a_table_that_was_restored_alone_before_the_upgrade_is_filled_from_the_start(store, how):
    dump = store.dump(*TABLE)
    change(store, result("d"))
    store.run(AS_RELEASED)
    store.run(how + " {}")
    store.restore(dump, "--data-only")
    assert resumed(store).position == START


@pytest.mark.parametrize("upgraded", [False, True])
def test_a_table_that_was_dumped_alone_before_the_upgrade_and_recreated_is_refused(store, upgraded):
    store.run(AS_RELEASED)
    dump = store.dump(*TABLE)
    if upgraded:
        change(store, result("d"))
    store.restore(dump, "--clean")
    with pytest.raises(SettingsError, match="no checkpoint"):
        resumed(store)


def test_a_released_table_that_was_restored_with_its_checkpoint_keeps_its_position(store):
    saved = resumed(store)
    store.run(AS_RELEASED)
    store.restore(store.dump(), "--clean", single_transaction=False)
    assert resumed(store) == saved


def test_a_restore_without_the_versions_keeps_only_those_that_match_the_rows(store):
    with store.ours() as ours:
        versioned(ours, "Monday", *map(result, ["same", "edited", "deleted"]), deletion("gone"))
        mark_all_rows_as_versioned(ours)
        dump, monday = store.dump(*BOTH), ours.checkpoint()
        versioned(ours, "Friday", result("edited", "New."), deletion("deleted"), result("added"))
        store.restore(dump, "--clean")
        assert resumed(store) == monday.without_versions() != monday
        assert ours.versions(["same", "edited", "deleted", "gone", "added"]) == {
            "same": "Monday",
            "gone": "Monday",
        }


@pytest.mark.parametrize(("tables", "kept"), [(BOTH, {}), ([*TABLE, "--table=embedstream_*"], {"a": "2"})])
def test_a_dump_goes_on_in_another_database_with_or_without_its_versions(
    store, postgres_server, tables, kept
):
    with store.ours() as ours:
        versioned(ours, "2", result("a"))
    other = replace(store, url=postgres_server.new_database())
    other.run("CREATE EXTENSION vector")
    other.restore(store.dump(*tables))
    assert resumed(other) == resumed(store)
    with other.ours() as ours:
        versioned(ours, "3", result("d"))
        assert ours.versions(["a", "d"]) == kept | {"d": "3"}


def test_versions_follow_a_renamed_table_and_a_new_table_of_its_name_has_none(store):
    with store.ours() as ours:
        known = all_versions(ours)
        store.run("ALTER TABLE {} RENAME TO live")
    with store.ours() as ours, replace(store, collection="live").ours() as renamed:
        versioned(ours, "2", result("a", "Edited."))
        assert (all_versions(ours), all_versions(renamed)) == ({"a": "2"}, known)


def test_old_markers_and_the_versions_of_a_dropped_table_are_removed_a_few_at_a_time(store, monkeypatch):
    monkeypatch.setattr(versions, "SWEEP_ROWS", 2)
    dropped = replace(store, collection="dropped")
    change(dropped, *map(result, "vwxyz"))
    change(store, deletion("recent"))
    dropped.remove()
    store.run("""
        UPDATE embedstream_versions
        SET deleted_at = deleted_at - make_interval(days => CASE id WHEN 'recent' THEN 29 ELSE 31 END)
    """)
    counts = []
    with store.ours() as ours:
        for _ in range(4):
            put(ours, result("a"))
            counts += store.run("SELECT count(*) FROM embedstream_versions")[0]
        assert (counts, all_versions(ours).keys()) == ([6, 4, 3, 3], {"a", "c#0", "recent"})


def test_the_users_of_a_released_collection_need_no_new_grant(store):
    saved, name = resumed(store), store.url.rpartition("/")[2]
    store.run(AS_RELEASED)
    store.run(f"""
        CREATE ROLE {name}_sink LOGIN PASSWORD 'x'; CREATE ROLE {name}_search LOGIN PASSWORD 'x';
        GRANT ALL ON rows, embedstream_bookmarks TO {name}_sink;
        GRANT SELECT ON embedstream_bookmarks TO {name}_search;
        GRANT SELECT (document_id, chunk, text, metadata, embedding) ON rows TO {name}_search
    """)
    sink, search = (
        replace(store, url=store.url.replace("postgres@", f"{name}_{role}:x@")) for role in ("sink", "search")
    )
    with sink.ours() as ours:  # `verify` can read before any sink has migrated the collection.
        assert (ours.versions(["a"]), all_versions(ours), len(next(ours.scan()))) == ({}, {}, 2)
    assert resumed(store) == saved
    with sink.ours() as ours, search.ours() as reader:
        versioned(ours, "2", result("d"))
        assert (reader.checkpoint(), found(reader)) == (ours.checkpoint(), {"a", "c#0", "d"})
        assert all_versions(ours) == {"d": "2"}


@pytest.fixture
def cascading(store):
    """The documents a and c, and then d00 to d29. Each row refers to its document in the table `articles`."""
    change(store, *(result(f"d{n:02}") for n in range(30)))
    store.run("""
        CREATE TABLE articles AS SELECT DISTINCT document_id AS id FROM {0};
        ALTER TABLE articles ADD PRIMARY KEY (id);
        ALTER TABLE {0} ADD FOREIGN KEY (document_id) REFERENCES articles ON DELETE CASCADE
    """)
    return store


@pytest.mark.parametrize("rewrite", ["VACUUM FULL {}", "CLUSTER {} USING rows_pkey"])
def test_a_table_that_is_rewritten_before_the_delete_of_a_cascade_arrives_keeps_its_position(
    cascading, rewrite
):
    saved = resumed(cascading)
    cascading.run("DELETE FROM articles WHERE id = 'd20'")
    cascading.run(rewrite)
    with cascading.ours() as reader:
        assert reader.checkpoint() == saved
    assert resumed(cascading) == saved
    change(cascading, deletion("d20"))
    saved = resumed(cascading)
    cascading.run("ALTER TABLE {} ADD n serial")  # This changes each row's xmin, so the checksum decides.
    assert resumed(cascading) == saved


def test_a_restore_that_brings_back_a_cascaded_row_is_noticed(cascading):
    dump = cascading.dump(*TABLE)
    cascading.run("DELETE FROM articles WHERE id = 'd20'")
    change(cascading, deletion("d20"))
    cascading.run("INSERT INTO articles VALUES ('d20')")
    cascading.restore(dump, "--clean")
    assert resumed(cascading).position == START


def test_the_chunks_of_one_document_are_not_the_only_witnesses(postgres_server):
    store = PostgresOutside(postgres_server.new_database(), "rows")
    chunks = [Embedding(vector_of(str(n)), 3, end=1) for n in range(20)]
    made = Encoder("json", "a-model", FINGERPRINT, True).encode(Document("a", "A"), chunks, "texts/0/0")
    change(store, *(Message(key.encode(), data) for key, data in made))
    change(store, result("b", chunked=True))
    saved = resumed(store)
    store.run("DELETE FROM {} WHERE document_id = 'a'")
    assert resumed(store) == saved
