"""What only PostgreSQL has: names, shapes, logins and indexes."""

import threading
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import pytest

from embedstream.errors import SettingsError, StoreError
from embedstream.stores.base import StoreUnavailable
from embedstream.stores.postgres.index import indexed_distance
from tests.stores.test_contract import found, later, put, writes
from tests.support.results import result, vector_of
from tests.support.stores import PostgresOutside
from tests.support.worker import free_port

pytestmark = pytest.mark.xdist_group("stores")
COLUMNS = "id text PRIMARY KEY, document_id text, chunk int, text text, metadata jsonb, embedding vector(8)"


@pytest.fixture
def store(postgres_store):
    postgres_store.run("CREATE EXTENSION IF NOT EXISTS vector")
    return postgres_store


@pytest.mark.parametrize(
    "name", ['x"; DROP TABLE y; --', "Mixed Case.with %s $1 {0}", "select", "moved", "é" * 31]
)
def test_any_name_is_used_verbatim_for_the_table(postgres_server, name):
    store = PostgresOutside(postgres_server.url, name)
    with store.ours() as ours:
        put(ours, result("a"))
        assert found(ours) == {"a"}
    assert (name,) in store.run("SELECT tablename FROM pg_tables")


def test_a_name_that_would_be_cut_is_refused(postgres_server):
    with pytest.raises(SettingsError, match="63 bytes"):
        PostgresOutside(postgres_server.url, "é" * 32).ours()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("vector(8)", "vector(9)", r"embedding is vector\(9\), and not vector\(8\)"),
        ("vector(8)", "halfvec(8)", "embedding is halfvec"),
        ("id text PRIMARY KEY", "id text", "id is not unique"),
        ("id text PRIMARY KEY", "id varchar(20) PRIMARY KEY", "id is character varying"),
        ("document_id text", "document_id text UNIQUE", "document_id is unique"),
        ("chunk int", "chunk int NOT NULL", "chunk cannot be null"),
        ("chunk int", "chunk int, owner text NOT NULL", "owner needs a value"),
        ("metadata jsonb, ", "", "no column metadata"),
    ],
)
def test_a_table_of_another_shape_is_refused_by_its_column(store, old, new, cause):
    store.run(f"CREATE TABLE {{}} ({COLUMNS.replace(old, new, 1)})")
    with store.ours() as ours, pytest.raises(SettingsError, match=cause):
        put(ours, result("a"))


def test_an_empty_table_with_more_columns_is_adopted(store):
    words = "words tsvector GENERATED ALWAYS AS (to_tsvector('english', text)) STORED"
    store.run(f"CREATE TABLE {{}} ({COLUMNS}, {words}, seen timestamptz NOT NULL DEFAULT now())")
    with store.ours() as ours:
        put(ours, result("a", "Tides follow the moon.", chunked=True))
    assert store.run("SELECT id FROM {} WHERE words @@ to_tsquery('english', 'tide')") == [("a#0",)]


@pytest.mark.parametrize("dimensions", [8, 2001])
def test_the_search_s_order_is_one_that_the_index_serves(store, dimensions):
    vector = vector_of("a", dimensions)
    with store.ours() as ours:
        put(ours, result("a", vector=vector))
    order = (
        indexed_distance(dimensions).format(pgvector="public").replace("$1", f"'{vector.tolist()}'::vector")
    )
    store = replace(store, url=f"{store.url}?options=-cenable_seqscan%3Doff")
    assert "Index Scan" in str(store.run(f"EXPLAIN SELECT id FROM {{}} ORDER BY {order} LIMIT 1"))


def test_the_checkpoint_follows_a_table_that_is_renamed(store):
    with store.ours() as ours:
        put(ours, result("a"))
        saved = ours.checkpoint()
        store.run(f"ALTER TABLE {{}} RENAME TO {store.collection}_live")
        assert ours.checkpoint() is None
    with replace(store, collection=f"{store.collection}_live").ours() as renamed:
        assert renamed.checkpoint() == saved


def test_of_writes_that_race_from_one_checkpoint_exactly_one_is_made(store):
    with store.ours() as ours:
        put(ours, result("first"))
        before = ours.checkpoint()
    start, winners = threading.Barrier(6), []

    def race(name):
        with store.ours() as rival:
            rival.checkpoint()
            page = writes([result(f"{name}-{n}") for n in range(50)])
            start.wait()
            winners.extend([name] * rival.write(page, before, later(before)))

    threads = [threading.Thread(target=race, args=(str(n),)) for n in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(winners) == 1
    assert {name.partition("-")[0] for name in store.rows()} == {"first", *winners}


def test_a_user_with_only_the_documented_rights_logs_in_with_any_password(postgres_server):
    url, password = postgres_server.new_database(), "p@ss:w/rd?+ é%"
    postgres_server.run(
        f"CREATE ROLE writer LOGIN PASSWORD '{password}'; GRANT ALL ON SCHEMA public TO writer", url
    )

    def as_writer(given):
        return PostgresOutside(url.replace("postgres@", f"writer:{quote(given, safe='')}@"), "rows").ours()

    with as_writer("wrong-one") as ours, pytest.raises(StoreError, match="authentication failed") as refused:
        ours.checkpoint()
    assert not isinstance(refused.value, StoreUnavailable)
    with as_writer(password) as ours:
        with pytest.raises(StoreError, match="CREATE EXTENSION vector"):
            put(ours, result("a"))
        postgres_server.run("CREATE EXTENSION vector", url)
        put(ours, result("a"))
        assert found(ours) == {"a"}


def test_a_database_that_cannot_hold_any_text_is_refused(postgres_server):
    url = postgres_server.new_database("ENCODING LATIN1 TEMPLATE template0")
    with PostgresOutside(url, "rows").ours() as ours, pytest.raises(SettingsError, match="LATIN1"):
        ours.checkpoint()


def test_a_server_that_is_down_is_unavailable():
    with (
        PostgresOutside(f"postgresql://127.0.0.1:{free_port()}/db", "rows").ours() as ours,
        pytest.raises(StoreUnavailable),
    ):
        ours.checkpoint()


def test_an_installed_extension_is_not_created_again(postgres_server):
    """Azure refuses the command itself, whatever is installed, and so does this trigger."""
    store = PostgresOutside(postgres_server.new_database(), "rows")
    store.run("""
        CREATE EXTENSION vector;
        CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE insufficient_privilege; END';
        CREATE EVENT TRIGGER azure ON ddl_command_start WHEN TAG IN ('CREATE EXTENSION')
            EXECUTE FUNCTION refuse()
    """)
    with store.ours() as ours:
        put(ours, result("a"))
        assert found(ours) == {"a"}


@pytest.mark.parametrize("dimensions", [8, 2001])
def test_pgvector_may_be_in_a_schema_off_the_search_path(postgres_server, dimensions):
    store = PostgresOutside(postgres_server.new_database(), "rows")
    store.run('CREATE SCHEMA "Our.extensions"; CREATE EXTENSION vector SCHEMA "Our.extensions"')
    for names in ("ab", "bc"):
        with store.ours() as ours:
            put(ours, *(result(name, vector=vector_of(name, dimensions)) for name in names))
            nearest, everything = (ours.search(vector_of("b", dimensions), top, []) for top in (1, 5))
        store.run("VACUUM FULL {}")
    assert (nearest[0].id, nearest[0].score, len(everything)) == ("b", pytest.approx(1), 3)
    assert len(hnsw_indexes(store)) == 1


def hnsw_indexes(store):
    query = (
        f"SELECT indexname FROM pg_indexes WHERE tablename = '{store.collection}' AND indexdef ~ 'USING hnsw'"
    )
    return {name for (name,) in store.run(query)}


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize(
    ("index", "serves"),
    [
        ("hnsw (embedding vector_cosine_ops) WITH (m = 24)", True),
        ("ivfflat (embedding vector_cosine_ops)", False),
        ("hnsw (embedding vector_l2_ops)", False),
        ("hnsw (embedding vector_ip_ops)", False),
        ("hnsw (embedding vector_cosine_ops) WHERE chunk = 0", False),
        ("hnsw (other vector_cosine_ops)", False),
        ("hnsw ((embedding::halfvec(8)) halfvec_cosine_ops)", False),
        (
            "hnsw (embedding vector_cosine_ops);"
            "UPDATE pg_index SET indisvalid = false WHERE indexrelid = LAST",
            False,
        ),
    ],
)
def test_an_index_is_added_unless_the_user_s_own_serves_our_search(store, index, serves, filled):
    store.run(f"CREATE TABLE {{}} ({COLUMNS}, other vector(8))")
    if filled:
        with store.ours() as ours:
            put(ours, result("a"))
        store.run(f"DROP INDEX {hnsw_indexes(store).pop()}")
    name = f"{store.collection}_own"
    store.run(f"CREATE INDEX {name} ON {{}} USING " + index.replace("LAST", f"'{name}'::regclass"))
    for _ in range(2):
        with store.ours() as ours:
            put(ours, result("b"))
    assert len(hnsw_indexes(store) - {name}) == (0 if serves else 1)


@pytest.mark.parametrize("has_hnsw", [False, True])
def test_an_ivfflat_index_that_was_built_before_loading_costs_no_recall(store, has_hnsw):
    vectors = np.array([vector_of(str(n), 32) for n in range(1500)])
    with store.ours() as ours:
        put(ours, result("0", vector=vectors[0]))
        store.run("CREATE INDEX ON {} USING ivfflat (embedding vector_cosine_ops) WITH (lists = 30)")
        put(ours, *(result(str(n), vector=vector) for n, vector in enumerate(vectors)))
        store.run("ANALYZE {}" if has_hnsw else f"DROP INDEX {hnsw_indexes(store).pop()}")
    with replace(store, url=f"{store.url}?options=-cenable_seqscan%3Doff").ours() as reader:
        right = 0
        for query in (vector_of(f"query {n}", 32) for n in range(20)):
            hits = {int(hit.id) for hit in reader.search(query, 10, [])}
            right += len(hits & set(np.argsort(vectors @ query)[-10:]))
    assert right / 200 >= 0.98


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("sslmode=required", "invalid sslmode value"),
        ("sslmode=require%20hunter2", "invalid sslmode value"),
        ("target_session_attrs=writable", "invalid target_session_attrs value"),
        ("keepalives_idle=soon", "keepalives_idle"),
        ("port=99999", "invalid port number"),
        ("options=-cno_such_setting%3D1", "no_such_setting"),
    ],
)
def test_a_wrong_option_is_a_settings_error_and_is_not_retried(postgres_server, option, cause):
    store = PostgresOutside(f"{postgres_server.url}?{option}", "rows")
    with store.ours() as ours, pytest.raises(SettingsError, match=cause) as refusal:
        ours.checkpoint()
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_port_that_cannot_exist_is_a_settings_error(host):
    store = PostgresOutside(f"postgresql://{host}:99999/db", "rows")
    with store.ours() as ours, pytest.raises(SettingsError, match="invalid port number"):
        ours.checkpoint()
