"""Real sinks build the vector index after a first fill."""

import sys
import time

import psycopg
import pytest

from tests.sink.driver import holds
from tests.sink.test_sink import ON_REDIS, publish, start_sink  # noqa: F401
from tests.stores.test_index import database, on_each_build  # noqa: F401
from tests.support.worker import wait_until

# ruff: noqa: F811
BUILDING, WAITING = (503, "building the index\n"), (503, "building the index after the backlog\n")


def patched(change):
    """Returns a launcher for a sink that treats every table as large."""
    imports = "from embedstream.stores.postgres import index; from embedstream.sink import first_fill"
    run = "from embedstream.cli.main import main; main()"
    return sys.executable, "-c", f"{imports}; index.SMALL_GRAPH_KIB = 0; {change}; {run}"


def ready_and_missing(sink):
    """Returns the gauges that the alerts read."""
    return sink.metric("embedstream_ready"), sink.metric("embedstream_index_missing")


def test_a_drain_exits_once_the_index_exists(outside, postgres_store, start_sink, publish):
    publish(dict.fromkeys("abc", "text"))
    sink = start_sink(postgres_store, "--drain")
    assert (sink.wait(), postgres_store.vector_indexes()) == (0, [True]), sink.log
    assert "(rows: 3)" in sink.log


@ON_REDIS
def test_a_drain_fails_if_the_index_cannot_be_built(outside, database, start_sink, publish):
    on_each_build(database, "RAISE disk_full")
    publish({"a": "text"})
    sink = start_sink(database, "--drain")
    assert (sink.wait(), "Cannot build an HNSW index" in sink.log) == (1, True), sink.log
    assert holds(database, {"a": "text"})


@ON_REDIS
def test_a_failed_build_shows_in_the_metrics(outside, database, start_sink, publish):
    on_each_build(database, "RAISE disk_full")
    publish({"a": "text"})
    sink = start_sink(database, metrics=True)
    sink.until(lambda: "Cannot build an HNSW index" in sink.log and sink.get("/readyz")[0] == 200)
    assert ready_and_missing(sink) == (1, 1)


@ON_REDIS
def test_a_build_outlasts_its_sink_and_is_not_repeated(outside, database, start_sink, publish):
    publish(texts := {"a": "one"})
    killed = start_sink(
        database,
        metrics=True,
        launcher=patched("first_fill.MIN_REST_SECONDS = first_fill.MAX_REST_SECONDS = 1e6"),
    )
    killed.until(lambda: holds(database, texts) and killed.get("/readyz") == WAITING)
    killed.until(lambda: ready_and_missing(killed) == (1, 1))
    killed.kill()
    assert database.vector_indexes() == []
    with database.delaying_builds():
        first = start_sink(database, metrics=True, launcher=patched("pass"))
        first.until(lambda: database.vector_indexes() == [False])
        assert (first.get("/readyz"), first.get("/healthz")[0]) == (BUILDING, 200)
        assert ready_and_missing(first) == (1, 1)
        publish(texts := {"a": "two"})
        first.until(lambda: holds(database, texts))
        assert first.terminate() == 0
        second = start_sink(database, "--drain", metrics=True)
        second.until(lambda: second.get("/readyz") == BUILDING)
    assert (second.wait(), database.vector_indexes(), "Building" in second.log) == (0, [True], False)


@ON_REDIS
def test_an_emptied_table_and_a_burst_after_a_trial_are_first_fills(outside, database, start_sink, publish):
    sink = start_sink(database, metrics=True)
    for builds, step in enumerate(
        [
            lambda: publish({"a": "trial"}),
            database.empty,
            lambda: publish({str(n): str(n) for n in range(1000)}),
        ],
        1,
    ):
        step()
        sink.until(lambda: sink.log.count("Building an HNSW") == builds and sink.get("/readyz")[0] == 200)  # noqa: B023
    assert (len(database.rows()), database.vector_indexes()) == (1001, [True])
    sink.until(lambda: ready_and_missing(sink) == (1, 0))


@pytest.mark.long
@ON_REDIS
def test_a_standby_does_not_take_over_while_a_build_blocks_writes(outside, database, start_sink, publish):
    publish({"a": "one"})
    sinks = [start_sink(database, "--session-timeout", 1, metrics=True)]
    sinks[0].until(lambda: database.vector_indexes() == [True])
    sinks.append(start_sink(database, "--session-timeout", 1, metrics=True))
    sinks[1].until(lambda: publish({"a": "one"}) or any("Standing by" in each.log for each in sinks))
    publish({"a": "last"})
    sinks[1].until(lambda: holds(database, {"a": "last"}))
    database.run("""
        DROP INDEX rows_embedstream_hnsw;
        CREATE FUNCTION slow(text) RETURNS text IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1; END'
    """)
    with psycopg.connect(database.url) as holder, psycopg.connect(database.url, autocommit=True) as builder:
        holder.execute("SELECT pg_advisory_xact_lock(1)")
        builder.pgconn.send_query(b"CREATE INDEX ON rows (slow(id))")
        wait_until(lambda: any(each.get("/readyz") == BUILDING for each in sinks))
        takeovers = [each.log.count("Taking over") for each in sinks]
        publish({"a": "two"})
        time.sleep(2.5)  # This is longer than the session timeout.
        assert [each.log.count("Taking over") for each in sinks] == takeovers
        holder.commit()
        wait_until(lambda: holds(database, {"a": "two"}))
        builder.close()


@ON_REDIS
def test_a_drain_into_qdrant_turns_the_index_on_and_waits_for_it(
    outside, qdrant_stand_in, qdrant_cluster_store, start_sink, publish
):
    publish({"a": "text"})
    sink = start_sink(qdrant_cluster_store, "--drain")
    assert sink.wait() == 0, sink.log
    collection = qdrant_stand_in.collections[qdrant_cluster_store.collection]
    assert (collection.hnsw["m"], collection.metadata["embedstream_index"]["stage"]) == (16, "built")
