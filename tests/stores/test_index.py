"""How PostgreSQL and Qdrant put off the vector index, and build it later."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psycopg
import pytest

from embedstream.errors import StoreError
from embedstream.stores.base import Checkpoint, IndexState, StoreUnavailable
from embedstream.stores.postgres import index
from embedstream.stores.qdrant.collection import Collection
from tests.stores.test_contract import found, later, put, writes
from tests.stores.test_postgres import COLUMNS
from tests.support.pgbouncer import pooled
from tests.support.results import FINGERPRINT, result
from tests.support.stores import PostgresOutside
from tests.support.worker import wait_until

pytestmark = pytest.mark.xdist_group("stores")
READY, MISSING, BUILDING = IndexState.READY, IndexState.MISSING, IndexState.BUILDING
SETTINGS = "SELECT current_setting('statement_timeout'), current_setting('idle_session_timeout')"


def fill(ours, names):
    """Writes rows, and builds no index."""
    if not ours.checkpoint():
        ours.create(Checkpoint("out", FINGERPRINT, 8, "test.0"))
    ours.prepare()
    write(ours, names)


def write(ours, names):
    saved = ours.checkpoint()
    assert ours.write(writes([result(name, name) for name in names]), saved, later(saved))


@pytest.fixture
def database(postgres_server):
    store = PostgresOutside(postgres_server.new_database(), "rows")
    store.run("CREATE EXTENSION vector")
    return store


@pytest.fixture
def as_large(monkeypatch):
    monkeypatch.setattr(index, "SMALL_GRAPH_KIB", 0)


def on_each_build(store, body):
    """Runs PL/pgSQL in the session of each build of an HNSW index, as the build starts."""
    store.run(f"""
        CREATE FUNCTION on_build() RETURNS event_trigger LANGUAGE plpgsql
            AS $$ BEGIN IF current_query() ~ 'USING hnsw' THEN {body}; END IF; END $$;
        CREATE EVENT TRIGGER on_build ON ddl_command_start EXECUTE FUNCTION on_build()
    """)


@pytest.mark.parametrize("through_pooler", [False, True])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_writes_and_searches_go_on_during_a_build(
    postgres_server, database, as_large, through_pooler, is_interrupted
):
    direct = contextlib.nullcontext(database.url)
    with (
        pooled(postgres_server, database.url) if through_pooler else direct as url,
        replace(database, url=url).ours() as ours,
        ThreadPoolExecutor() as pool,
    ):
        fill(ours, "ab")
        assert (ours.index_state(8), database.vector_indexes(), found(ours)) == (MISSING, [], {"a", "b"})
        with database.delaying_builds():
            build = pool.submit(ours.build_index, 8)
            wait_until(lambda: database.vector_indexes() == [False])
            fill(ours, "c")  # The label is outdated by now, and writing it needs the build's lock.
            assert (ours.index_state(8), ours.build_index(8), found(ours)) == (BUILDING, BUILDING, set("abc"))
            if is_interrupted:
                database.run("SELECT pg_cancel_backend(pid) FROM pg_stat_progress_create_index")
                assert isinstance(build.exception(), StoreUnavailable)
                assert ours.index_state(8) is MISSING
        wait_until(lambda: ours.build_index(8) is READY)
        write(ours, "d")
        assert (database.vector_indexes(), found(ours)) == ([True], set("abcd"))
        assert '"origin":"o"' in str(database.run("SELECT col_description('rows'::regclass, 6)"))
        assert replace(database, url=url).run(SETTINGS) == [("0", "0")]


@pytest.mark.parametrize("through_pooler", [False, True])
def test_a_statement_timeout_does_not_apply_to_a_build(postgres_server, database, as_large, through_pooler):
    on_each_build(database, "ASSERT current_setting('statement_timeout') = '0'")
    database.run(f"ALTER DATABASE {database.url.rpartition('/')[2]} SET statement_timeout = '1min'")
    direct = contextlib.nullcontext(database.url)
    with pooled(postgres_server, database.url) if through_pooler else direct as url:
        with replace(database, url=url).ours() as ours:
            put(ours, result("a"))
        assert replace(database, url=url).run(SETTINGS) == [("1min", "0")]
    assert database.vector_indexes() == [True]


@pytest.mark.parametrize(
    ("options", "graph_mib", "wanted"),
    [
        ("", 1, "64MB"),
        ("", 80, "90MB"),
        ("", 5000, "128MB"),
        ("?options=-cmaintenance_work_mem%3D9MB", 80, "9MB"),
    ],
)
def test_a_build_gets_the_memory_it_needs_up_to_shared_buffers(
    database, monkeypatch, options, graph_mib, wanted
):
    monkeypatch.setattr(index, "_LINK_BYTES", graph_mib << 20)
    on_each_build(database, f"ASSERT current_setting('maintenance_work_mem') = '{wanted}'")
    with replace(database, url=database.url + options).ours() as ours:
        fill(ours, "a")
        assert (ours.build_index(8), database.vector_indexes()) == (READY, [True])


@pytest.mark.parametrize("only_in_parallel", [True, False])
def test_a_build_that_runs_out_of_space_is_repeated_with_one_process(database, as_large, only_in_parallel):
    fails = "current_setting('max_parallel_maintenance_workers') <> '0'" if only_in_parallel else "true"
    on_each_build(database, f"IF {fails} THEN RAISE disk_full; END IF")
    with database.ours() as ours:
        fill(ours, "a")
        with (
            contextlib.nullcontext() if only_in_parallel else pytest.raises(StoreError, match="Cannot build")
        ):
            ours.build_index(8)
    assert database.vector_indexes() == [True] * only_in_parallel


def test_a_partitioned_table_is_indexed(database, as_large):
    database.run(f"CREATE TABLE rows ({COLUMNS}) PARTITION BY HASH (id)")
    database.run("CREATE TABLE part PARTITION OF rows FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
    with database.ours() as ours:
        put(ours, result("a"))
    assert database.vector_indexes() == [True]


def test_a_table_that_takes_the_name_of_a_renamed_table_gets_its_own_index(database):
    for statement in ("ALTER TABLE rows RENAME TO old", "SELECT"):
        with database.ours() as ours:
            put(ours, result("a"))
        database.run(statement)
    assert database.vector_indexes() == replace(database, collection="old").vector_indexes() == [True]


def test_only_our_own_index_on_a_small_table_is_put_off_again(database):
    with database.ours() as ours:
        put(ours, *map(result, "abc"))
        assert (ours.defer_index(2), database.vector_indexes()) == (False, [True])
        with psycopg.connect(database.url) as reader:
            reader.execute("TABLE rows")
            assert (ours.defer_index(3), database.vector_indexes()) == (False, [True])
        assert (ours.defer_index(3), database.vector_indexes()) == (True, [])
        database.run("CREATE INDEX ON rows USING hnsw (embedding vector_cosine_ops)")
        assert (ours.defer_index(3), ours.build_index(8), database.vector_indexes()) == (False, READY, [True])


@pytest.mark.parametrize("crash_at", range(6))
def test_qdrant_gets_its_index_back_after_a_crash_at_any_step(
    qdrant_stand_in, qdrant_cluster_store, monkeypatch, crash_at
):
    configure, steps = Collection.configure, iter(range(100))

    def crashing(self, **changes):
        if next(steps) == crash_at:
            raise StoreUnavailable
        configure(self, **changes)

    monkeypatch.setattr(Collection, "configure", crashing)
    with qdrant_cluster_store.ours() as ours, pytest.raises(StoreUnavailable):
        put(ours, result("a"))
    with qdrant_cluster_store.ours() as ours:
        put(ours, result("a"))
    assert qdrant_stand_in.collections[qdrant_cluster_store.collection].hnsw["m"] == 16


@pytest.mark.parametrize("users_m", [None, 32])
def test_qdrant_s_index_is_ready_when_its_optimizers_have_finished(
    qdrant_stand_in, qdrant_cluster_store, users_m
):
    with qdrant_cluster_store.ours() as ours:
        fill(ours, "a")
        collection = qdrant_stand_in.collections[qdrant_cluster_store.collection]
        assert (ours.index_state(8), collection.hnsw["m"], found(ours)) == (MISSING, 0, {"a"})
        collection.hnsw["m"], collection.status = users_m or 0, "grey"
        assert [ours.build_index(8) for _ in range(3)] == [BUILDING] * 3
        assert (collection.hnsw["m"], collection.status) == (users_m or 16, "yellow")
        collection.status = "red"
        with pytest.raises(StoreError, match="cannot build"):
            ours.build_index(8)
        collection.status = "green"
        assert ours.build_index(8) is READY
        assert (ours.defer_index(0), ours.defer_index(1000), collection.hnsw["m"]) == (False, True, 0)
        qdrant_stand_in.scoped_key = True
        with pytest.raises(StoreError, match=f"hnsw_config.m to {users_m or 16}"):
            ours.build_index(8)


@pytest.mark.parametrize("m", [0, 24])
def test_the_index_of_the_user_s_own_qdrant_collection_is_left_alone(
    qdrant_stand_in, qdrant_cluster_store, m
):
    collection = qdrant_stand_in.add(qdrant_cluster_store.collection, {"size": 8, "distance": "Cosine"})
    collection.hnsw["m"] = m
    with qdrant_cluster_store.ours() as ours:
        fill(ours, "a")
        assert (ours.defer_index(1000), ours.index_state(8), ours.build_index(8)) == (False, READY, READY)
    assert collection.hnsw["m"] == m
