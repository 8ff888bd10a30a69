"""Follows the guide through a switch and a rollback, while documents change and queries arrive."""

import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from embedstream import Embedder
from tests.support.guides import Shell, code_blocks
from tests.support.outside import Message
from tests.support.worker import free_port, wait_until

GUIDE, QUERY, DOCUMENTS = "changing-the-model.md", "which text is new?", 12
CASES = [
    ("redis", "postgres"),
    *(
        pytest.param(*case, marks=pytest.mark.long)
        for case in itertools.product(("redis", "kafka"), ("postgres", "vector_set", "qdrant_cluster"))
        if case != ("redis", "postgres")
    ),
]


@contextlib.contextmanager
def repeating(step):
    """Calls `step` over and over in a thread until the block ends, and raises any error of `step` then."""
    done = threading.Event()

    def repeat():
        while not done.wait(0.02):
            step()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
            running.result()


@pytest.mark.parametrize(("outside", "store"), CASES, indirect=True)
def test_no_query_fails_or_mixes_models(outside, store, names, tiny_model, wider_model, tmp_path):
    port, old, new = free_port(), f"{store.collection}_1", f"{store.collection}_2"
    replacements = {
        "kafka://localhost:9092": outside.url,
        "postgresql://postgres@localhost/postgres": store.url,
        "localhost:8080": f"127.0.0.1:{port}",
        '"texts"': f'"{names.input}"',
        "vectors_1": old,
        "vectors_2": new,
        "articles": store.collection,
        "sentence-transformers/all-MiniLM-L6-v2": tiny_model,
        "sentence-transformers/all-mpnet-base-v2": wider_model,
    }
    for name, settings in zip(("old", "new"), code_blocks(GUIDE, "toml", replacements), strict=True):
        assert "localhost" not in settings
        (tmp_path / f"{name}.toml").write_text(settings)
    start, first_use, fill, try_it, switch, ask, roll_back = code_blocks(GUIDE, "sh", replacements)
    create_alias, serve, search = first_use.splitlines()
    texts, replies, numbers = {}, [], itertools.count()

    def change():
        """Rewrites a document, or deletes it. Document 0 is never deleted."""
        number = next(numbers)
        name = str(number % DOCUMENTS)
        if name != "0" and number > DOCUMENTS and number % 5 == 0:
            message = {"id": name, "deleted": True}
            texts.pop(name, None)
        else:
            message = {"id": name, "text": f"Text {number} is new."}
            texts[name] = message["text"]
        outside.send(names.input, [Message(name.encode(), json.dumps(message).encode())])

    def query():
        reply = client.post("/search", json={"query": QUERY, "top": DOCUMENTS})
        assert reply.status_code == 200, reply.text
        replies.append(reply.json())
        return {hit["id"].partition("#")[0]: hit["text"] for hit in reply.json()["results"]}

    def move(command, collection, model):
        shell.retry(command)
        shell.retry(ask, lambda info: json.loads(info)["collection"] == collection)
        wait_until(lambda: replies[-1]["model"] == str(model))

    outside.create(names.input)
    for _ in range(DOCUMENTS):
        change()
    with (
        Shell(tmp_path, EMBEDSTREAM_PORT=str(port), EMBEDSTREAM_CORES="1") as shell,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):
        shell.run(start)
        shell.retry(create_alias)
        shell.run(serve)
        shell.retry(search, lambda reply: json.loads(reply).get("results"))
        with repeating(change), repeating(query):
            shell.run(fill)
            assert "is new" in shell.retry(try_it, bool)
            move(switch, new, wider_model)
            move(roll_back, old, tiny_model)
        wait_until(lambda: query() == texts)

    models = [model for model, _ in itertools.groupby(reply["model"] for reply in replies)]
    assert models == [str(tiny_model), str(wider_model), str(tiny_model)]
    for model in (tiny_model, wider_model):
        hits = {
            (hit["text"], hit["score"]) for r in replies if r["model"] == str(model) for hit in r["results"]
        }
        with Embedder(model=str(model)) as embedder:
            [query_vector] = embedder.embed([QUERY], "query")
            cosines = embedder.embed([text for text, _ in hits]) @ query_vector
        assert [score for _, score in hits] == pytest.approx(cosines.tolist(), abs=2e-3)
