"""`embedstream up`, as its users see it. tests/faults/test_up.py runs it under faults."""

import contextlib
import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.release.commands import run_here
from tests.support.outside import Message
from tests.support.proxy import Proxy
from tests.support.server import Server
from tests.support.worker import free_port

SLOW_WORKER = Path(__file__).with_name("slow_worker.py")
on_redis = pytest.mark.parametrize("outside", ["redis"], indirect=True)
also_on_kafka_when_long = pytest.mark.parametrize(
    "outside", ["redis", pytest.param("kafka", marks=pytest.mark.long)], indirect=True
)


@pytest.fixture
def start(tiny_model):
    with contextlib.ExitStack() as stack:

        def start(*flags, launcher=None):
            server = Server("--model", tiny_model, *flags, command="up", launcher=launcher)
            return stack.enter_context(server)

        yield start


@pytest.fixture
def where(outside, names, postgres_store):
    return ["--broker", outside.url, *names.flags, *postgres_store.flags]


def documents(*numbers, text="text"):
    return [
        Message(f"d{n}".encode(), json.dumps({"id": f"d{n}", "text": f"{text} {n}"}).encode())
        for n in numbers
    ]


def ready(up):
    up.until(lambda: {line.split()[-1] for line in up.get("/readyz")[1].splitlines()} == {"ok"})
    return up


def found(up, **fields):
    reply = up.post("/search", query="text", top=100, **fields)
    assert reply.status_code == 200, reply.text
    return {hit["id"]: hit["text"] for hit in reply.json()["results"]}


def entries(up):
    return [json.loads(line) for line in up.log.splitlines() if line.startswith("{")]


def warnings(up):
    return [entry["message"] for entry in entries(up) if entry["level"] != "info"]


@also_on_kafka_when_long
def test_two_copies_start_on_nothing_and_both_answer_as_documents_change(start, where, outside, names):
    copies = [start(*where), start(*where)]
    assert [found(ready(up)) for up in copies] == [{}, {}]
    outside.send(names.input, documents(1, 2, 3))
    outside.send(names.input, [*documents(2, text="edited"), Message(b"d3", None)])
    for up in copies:
        up.until(lambda up=up: found(up) == {"d1": "text 1", "d2": "edited 2"})
        up.until(lambda up=up: up.get("/readyz") == (200, "ok\nworker: ok\nsink: ok\nserver: ok\n"))
    assert [up.terminate() for up in copies] == [0, 0]
    assert [entry for up in copies for entry in entries(up) if "role" not in entry] == []


@on_redis
def test_each_stream_has_its_own_collection_and_each_role_its_own_metrics(
    start, outside, names, qdrant_store, tmp_path
):
    """The store is a Qdrant folder, which only one client can open."""
    streams = {f"{names.input}-{n}": f"{names.output}_{n}".replace("-", "_") for n in (1, 2)}
    sections = [
        f'[[stream]]\ninput = "{source}"\noutput = "{output}"\n' for source, output in streams.items()
    ]
    (config := tmp_path / "streams.toml").write_text("".join(sections))
    up = ready(start("--config", config, "--broker", outside.url, "--store", qdrant_store.url))
    assert warnings(up) == []
    for count, (source, collection) in enumerate(streams.items(), 1):
        outside.send(source, documents(*range(count)))
        for role, outcome in [("worker", "embedded"), ("sink", "stored")]:
            labels = {"role": role, "stream": source, "outcome": outcome}
            up.until(lambda: up.metric("embedstream_messages_total", **labels) == count)  # noqa: B023
        assert len(found(up, collection=collection)) == count
    for role in ("worker", "sink", "server"):
        assert up.metric("embedstream_role_info", role=role) == 1
        up.until(lambda role=role: up.metric("embedstream_ready", role=role) == 1)
    assert up.metric("embedstream_tokens_total", role="server", stream="") > 0
    assert 'role=""' not in up.get("/metrics")[1]
    assert up.terminate() == 0


@also_on_kafka_when_long
def test_after_a_drain_the_store_holds_everything_and_the_other_commands_agree(
    start, where, outside, names, postgres_store, tiny_model
):
    outside.send(names.input, [*documents(*range(50)), *documents(50, 51, text="word " * 2000)])
    up = start(*where, "--drain")
    assert (up.wait(), len(postgres_store.rows())) == (0, 52), up.log
    indexes = f"SELECT indexdef FROM pg_indexes WHERE tablename = '{postgres_store.collection}'"
    assert any("hnsw" in definition for (definition,) in postgres_store.run(indexes))
    assert ["--overlong chunk" in warning for warning in warnings(up)] == [True]
    assert run_here("verify", *where).status == 0
    check = ["check", *where, "--model", tiny_model]
    refused = run_here(*check)
    assert "--track-documents, and also --include-text" in " ".join((refused.out + refused.err).split())
    assert run_here(*check, "--track-documents", "--include-text").status == 0


@on_redis
def test_a_document_that_is_sent_again_unchanged_is_skipped(start, where, outside, names):
    outside.send(names.input, [*documents(1, 2), *documents(1), *documents(2, text="edited")])
    up = start(*where)
    up.until(lambda: up.metric("embedstream_messages_total", role="worker", outcome="skipped") == 1)
    ready(up).until(lambda: found(up) == {"d1": "text 1", "d2": "edited 2"})


@also_on_kafka_when_long
def test_after_a_short_drain_a_search_needs_no_model_settings(start, where, outside, names, postgres_store):
    outside.send(names.input, documents(1))
    never_polls = (  # as if the drain ended before the sink's next periodic read of the manifest
        "import asyncio, runpy; from embedstream.sink.follower import Follower; "
        "Follower._refresh_manifest = lambda _: asyncio.sleep(0); "
        "runpy.run_module('embedstream', run_name='__main__')"
    )
    up = start(*where, "--drain", launcher=(sys.executable, "-c", never_polls))
    assert up.wait() == 0, up.log
    ran = run_here("search", "text", *postgres_store.flags)
    assert (ran.status, "d1" in ran.out) == (0, True), ran.err


@on_redis
def test_a_user_can_keep_the_texts_out_of_the_store(start, where, outside, names, postgres_store):
    outside.send(names.input, documents(1))
    assert start(*where, "--drain", "--no-include-text").wait() == 0
    assert postgres_store.rows()["d1"]["text"] is None


@on_redis
def test_one_signal_finishes_the_messages_their_rows_and_the_requests(
    start, where, outside, names, postgres_store, tmp_path
):
    up = ready(start(*where, launcher=(sys.executable, SLOW_WORKER, tmp_path)))
    (tmp_path / "hold-forward").touch()
    outside.send(names.input, documents(1))
    up.until((tmp_path / "held-forward").exists)
    with ThreadPoolExecutor() as threads:
        request = threads.submit(up.post, "/embed", inputs="a query")
        up.until(lambda: up.metric("embedstream_in_flight_messages", role="server"))
        up.process.send_signal(signal.SIGTERM)
        up.until(lambda: up.get("/readyz") == (503, "stopping\nworker: stopping\nsink: ok\nserver: ok\n"))
        (tmp_path / "hold-forward").unlink()
        assert request.result().status_code == 200
    assert (up.wait(), list(postgres_store.rows())) == (0, ["d1"])
    assert [event["role"] for event in up.events("stopped")] == ["worker", "sink"]


@on_redis
def test_queries_are_answered_while_the_broker_is_away(start, outside, names, postgres_store):
    outside.send(names.input, documents(1))
    with Proxy(int(outside.url.rpartition(":")[2].partition("/")[0])) as proxy:
        up = ready(start("--broker", f"redis://127.0.0.1:{proxy.port}", *names.flags, *postgres_store.flags))
        up.until(lambda: found(up))
    away = "waiting for the broker"
    up.until(lambda: up.get("/readyz") == (200, f"ok\nworker: {away}\nsink: {away}\nserver: ok\n"))
    assert [up.metric("embedstream_ready", role=role) for role in ("worker", "sink", "server")] == [0, 0, 1]
    assert found(up) == {"d1": "text 1"}


@on_redis
def test_an_error_of_the_sink_stops_the_worker_cleanly(start, where, postgres_store):
    postgres_store.make_another_shape()
    up = start(*where)
    assert up.wait() == 2
    assert postgres_store.collection in up.log.rpartition("error: ")[2]
    assert [event["role"] for event in up.events("stopped")] == ["worker"]
    assert "Traceback" not in up.log


@on_redis
@pytest.mark.long
def test_a_hung_forward_pass_ends_the_process_as_a_crash(start, where, outside, names, tmp_path):
    up = ready(start(*where, "--forward-timeout", 0.5, launcher=(sys.executable, SLOW_WORKER, tmp_path)))
    (tmp_path / "hold-forward").touch()
    outside.send(names.input, documents(1))
    assert (up.wait(), "--forward-timeout" in up.log) == (1, True)
    assert "worker" not in [event["role"] for event in up.events("stopped")]


@on_redis
@pytest.mark.long
@pytest.mark.parametrize(("step", "signals"), [("load", 1), ("forward", 2)])
def test_signals_end_a_process_whose_model_is_busy(start, where, outside, names, tmp_path, step, signals):
    (tmp_path / "hold-load").touch()
    up = start(*where, "--shutdown-timeout", 1000, launcher=(sys.executable, SLOW_WORKER, tmp_path))
    up.until((tmp_path / "held-load").exists)
    loading = "loading the model"
    assert up.get("/readyz") == (503, f"{loading}\nworker: {loading}\nsink: starting\nserver: {loading}\n")
    if step == "forward":
        (tmp_path / "hold-load").unlink()
        ready(up)
        (tmp_path / "hold-forward").touch()
        outside.send(names.input, documents(1))
        up.until((tmp_path / "held-forward").exists)
    for _ in range(signals - 1):
        up.process.send_signal(signal.SIGTERM)
        up.until(lambda: "Finishing 1 messages" in up.log)
    assert (up.terminate(), "Traceback" in up.log) == (0, False), up.log


@on_redis
@pytest.mark.long
def test_without_its_store_the_process_embeds_and_stops_when_asked(start, outside, names):
    outside.send(names.input, documents(1))
    store = f"postgresql://postgres@127.0.0.1:{free_port()}/postgres"
    up = start("--broker", outside.url, *names.flags, "--store", store, "--shutdown-timeout", 1000)
    away = "waiting for the store"
    up.until(lambda: up.get("/readyz") == (503, f"{away}\nworker: ok\nsink: {away}\nserver: {away}\n"))
    up.until(lambda: outside.read(names.output))
    assert (up.post("/embed", inputs="a query").status_code, up.terminate()) == (200, 0)


@on_redis
@pytest.mark.long
def test_an_alias_is_refused_as_the_collection(start, where, outside, names, postgres_store):
    outside.send(names.input, documents(1))
    assert start(*where, "--drain").wait() == 0
    alias = f"{postgres_store.collection}_alias"
    with postgres_store.ours() as store:
        assert store.point_alias(alias, None)
    up = start(*where, "--collection", alias)
    assert (up.wait(), f"as in --collection {postgres_store.collection}." in up.log) == (2, True), up.log


@on_redis
def test_a_busy_port_is_reported_before_anything_starts(start, where):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        up = start(*where, "--port", taken.getsockname()[1])
        assert (up.wait(), "Give another --port" in up.log) == (2, True)
    assert up.events("started") == up.events("stopped") == []


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("", "--store is required, as in"),
        (
            '[[stream]]\nstore = "qdrant:///a"\n[[stream]]\ninput = "b"\noutput = "c"',
            "required for the stream b",
        ),
        ('store = "BROKER"', "would both be the key vectors"),
        ('store = "qdrant:///a"\nprocesses = 2', "--processes must be 1"),
        (
            'store = "qdrant:///a"\ncollection = "one"\n[[stream]]\n[[stream]]\ninput = "b"\noutput = "c"',
            "would both fill the collection one",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(start, config, words, tmp_path, redis_outside):
    config = config.replace("qdrant:///", f"qdrant://{tmp_path}/").replace("BROKER", redis_outside.url)
    (path := tmp_path / "up.toml").write_text(config)
    up = start("--broker", redis_outside.url, "--config", path)
    assert (up.wait(), words in up.log) == (2, True), up.log
