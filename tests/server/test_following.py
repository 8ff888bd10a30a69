"""`search` and the server take their model from the collection, and the server follows an alias."""

import asyncio
import gc
import json
import shutil
import weakref
from dataclasses import replace

import httpx
import pytest

from embedstream.config.parts import reader_settings
from embedstream.config.settings import Settings
from embedstream.server import follower
from tests.release.commands import run_here
from tests.support.forks import run_forked
from tests.support.graphs import with_exported_graph
from tests.support.models import edit_json
from tests.support.outside import Message
from tests.support.server import Server
from tests.support.worker import wait_until

pytestmark = pytest.mark.xdist_group("server")
POSTGRES = pytest.mark.parametrize("store", ["postgres"], indirect=True)
ROWS = [{"id": n, "text": f"Text {n} of 12345.", "author": f"a{n}"} for n in range(3)]


@pytest.fixture
def fill(redis_outside, names, store):
    """`fill(suffix, *flags)` runs a worker with the flags and then a sink, and returns the collection."""
    source = ["--broker", redis_outside.url, "--input", names.input]
    redis_outside.send(names.input, [Message(None, json.dumps(row).encode()) for row in ROWS])

    def run(suffix, *flags):
        filled = replace(store, collection=store.collection + suffix)
        for command in (["run", "--metadata-field", "author", *flags], ["sink", *filled.flags]):
            done = run_forked(*command, *source, "--output", names.output + suffix, "--drain")
            assert done.returncode == 0, done.stderr
        return filled

    return run


def point(alias, at):
    with alias.ours() as named:
        present = named.alias_target()
    with at.ours() as collection:
        assert collection.point_alias(alias.collection, present)


@POSTGRES
def test_search_needs_no_model_settings(fill, store, tiny_model, tmp_path):
    flags = ["--pooling", "cls", "--dimensions", 16, "--max-tokens", 20, "--query-prompt", "find: "]
    first = shutil.copytree(tiny_model, tmp_path / "first")
    fill("", "--model", first, *flags)
    search = ["search", "which text? " * 9, "--where", "author=a1", "--json", *store.flags]
    expected = run_here(*search, "--model", tiny_model, "--metadata-field", "author", *flags).json
    assert (run_here(*search).json, [hit["id"] for hit in expected]) == (expected, ["1"])

    moved = first.rename(tmp_path / "moved")
    refused = run_here(*search)
    assert (refused.status, f"is the folder '{first}'" in refused.err) == (2, True)
    fill("", "--model", moved, *flags)  # The worker accepts its output, and records the new path.
    assert run_here(*search).json == expected

    marker = tmp_path / "ran"
    (moved / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(moved / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    refused = run_here(*search, "--trust-remote-code")
    assert (refused.status, "name with --model" in refused.err, marker.exists()) == (2, True, False)


@pytest.mark.long
@pytest.mark.parametrize("store", ["qdrant"], indirect=True)
def test_an_alias_in_a_local_folder_leads_to_a_model_that_runs_in_onnx(fill, store, tiny_model, tmp_path):
    graph = with_exported_graph(tiny_model, tmp_path / "graph", {})
    point(store, fill("_1", "--model", graph, "--backend", "onnx"))
    assert len(run_here("search", "a", "--json", *store.flags).json) == len(ROWS)
    with Server(*store.flags, launcher=None) as server:
        assert server.started()["backend"] == "onnx"
        assert len(server.post("/search", query="a").json()["results"]) == len(ROWS)


@POSTGRES
def test_a_server_waits_for_its_model_and_keeps_it_until_the_next_one_loads(
    fill, store, tiny_model, wider_model, tmp_path
):
    def embed(route="/embed", headers=None, **fields):
        return httpx.post(server.url + route, json={"inputs": "a", "input": "a", **fields}, headers=headers)

    with Server(*store.flags, launcher=None) as server:
        server.until(lambda: server.get("/readyz") == (503, "waiting for the store\n"))
        assert embed().status_code == 503
        point(store, fill("_1", "--model", tiny_model))
        pinned = {"x-embedstream-fingerprint": (old := server.started()["fingerprint"])}
        assert embed(headers=pinned).status_code == 200
        assert embed("/v1/embeddings", model=str(tiny_model)).status_code == 200

        folder = shutil.copytree(wider_model, tmp_path / "new")
        new = fill("_2", "--model", folder, "--prompt", "doc: ", "--query-prompt", "find: ")
        hidden = folder.rename(tmp_path / "hidden")
        point(store, new)
        assert str(folder) in server.until(lambda: server.events("switch_failed"))[0]["message"]
        assert (server.metric("embedstream_switch_failing"), server.get("/readyz")[0]) == (1, 200)
        assert server.post("/search", query="a").json()["fingerprint"] == old

        hidden.rename(folder)
        server.until(lambda: not server.metric("embedstream_switch_failing"))
        assert server.metric("embedstream_model_info") == server.metric(
            "embedstream_model_info", model=str(folder)
        )
        found = server.post("/search", query="a", where={"author": "a2"}).json()
        assert [hit["id"] for hit in found["results"]] == ["2"]
        assert found["results"] == run_here("search", "a", "--where", "author=a2", "--json", *new.flags).json
        assert embed().json()[0] == pytest.approx(embed(inputs="doc: a", prompt_name="document").json()[0])
        assert embed(headers=pinned).status_code == 409
        assert embed("/v1/embeddings", model=str(tiny_model)).status_code == 409
        assert embed("/v1/embeddings", model=store.collection).status_code == 200


@POSTGRES
async def test_the_old_model_finishes_its_requests_and_is_then_freed(
    fill, store, tiny_model, wider_model, monkeypatch, request
):
    async def until(condition):
        await asyncio.to_thread(wait_until, lambda: bool(condition()))

    def load_and_watch(settings):
        engine = load_engine(settings)
        backend = engine._loaded[1]
        backend.cycle = backend  # as a model in torch may have
        backends.append(weakref.ref(backend))
        return engine

    backends, load_engine = [], follower.load_engine
    monkeypatch.setattr(follower, "load_engine", load_and_watch)
    monkeypatch.setattr(follower, "CHECK_SECONDS", 0.02)
    request.addfinalizer(gc.unfreeze)
    old, new = fill("_1", "--model", tiny_model), fill("_2", "--model", wider_model)
    copy = fill("_3", "--model", wider_model)
    point(store, old)
    settings = Settings(store=store.url, collection=store.collection, model=str(tiny_model), cores=1)
    followed = follower.ModelFollower(reader_settings(settings), lambda: None, lambda info: gc.freeze())
    await followed.start(None)
    running = asyncio.create_task(followed.run())
    try:
        with followed.pair.in_use():
            point(store, new)
            await until(lambda: followed.previous)
            [query] = await followed.previous.queries.embed(["a"], "query", None)
            info, searches = followed.previous.queries.info, followed.previous.searches
            assert await searches.search(info, query.vector, 9, [], len) == len(ROWS)
            assert (info.dimensions, followed.pair.queries.info.dimensions) == (32, 48)
        await until(lambda: backends[0]() is None)

        point(store, copy)
        await until(lambda: followed.pair.searches.collection == copy.collection and not followed.previous)
        assert len(backends) == 2, "a collection of the same model needs no second copy of the model"
    finally:
        running.cancel()
        await asyncio.wait([running])
        followed.pair.queries.close()


@pytest.mark.long
@pytest.mark.parametrize("store", ["qdrant_cluster", "vector_set", "postgres"], indirect=True)
def test_a_server_with_the_old_settings_never_searches_a_new_alias_with_them(fill, store, tiny_model):
    """The two collections have the same dimensions, so the store itself would not notice a wrong vector."""
    new = fill("_2", "--model", tiny_model, "--pooling", "cls")
    [expected] = run_here("search", "a", "--top", 1, "--json", *new.flags).json
    with Server(*store.flags, "--model", tiny_model, "--query-prompt", "old: ", launcher=None) as server:

        def search():
            reply = server.post("/search", query="a", top=1)
            assert reply.status_code in (200, 503), reply.text
            return reply.json().get("results")

        server.started()
        assert (search(), server.post("/embed", inputs="a").status_code) == (None, 200)
        point(store, new)
        assert server.until(search) == [expected]
