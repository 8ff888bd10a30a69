"""From a file to an answer, through one settings file: send, run, sink, and then search and /search."""

import json
import shutil
from types import SimpleNamespace

import httpx
import pytest

from embedstream.config.settings import ModelSettings
from embedstream.messages.manifest import Manifest
from embedstream.stores.search import QueryPrompt
from tests.release.commands import run_here
from tests.support.forks import run_forked
from tests.support.models import edit_json
from tests.support.postgres_server import PostgresServer
from tests.support.server import Server
from tests.support.stores import PostgresOutside
from tests.support.worker import free_port

pytestmark = pytest.mark.xdist_group("server")
ROWS = [
    {"id": n, "text": f"Text {n} of 12345.", "metadata": {"half": n % 2, "big": 10**30}} for n in range(6)
]


@pytest.fixture
def config(redis_outside, names, store, tiny_model, tmp_path):
    settings = {
        "broker": redis_outside.url,
        "input": names.input,
        "output": names.output,
        "model": str(tiny_model),
    }
    settings |= {"overlong": "chunk", "prompt": "doc: ", "store": store.url, "collection": store.collection}
    (path := tmp_path / "embedstream.toml").write_text(
        "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())
    )
    return ["--config", path]


def fill(config, rows=ROWS):
    assert run_forked("send", "-", *config, stdin="\n".join(map(json.dumps, rows))).returncode == 0
    for command in ("run", "sink"):
        assert (done := run_forked(command, "--drain", *config)).returncode == 0, done.stderr


def test_both_give_the_nearest_to_the_query_with_its_own_prompt(config, reference):
    fill(config)
    documents = reference.encode([row["text"] for row in ROWS], prompt="doc: ")
    cosines = documents @ reference.encode_query("which text?")
    nearest = sorted(ROWS[1::2], key=lambda row: -cosines[row["id"]])[:2]
    expected = [
        row
        | {"id": f"{row['id']}#0", "document_id": str(row["id"])}
        | {"score": pytest.approx(cosines[row["id"]], abs=1e-3)}
        for row in nearest
    ]

    done = run_forked("search", "which text?", "--top", 2, "--where", "half=1", "--json", *config)
    printed = list(map(json.loads, done.stdout.splitlines()))
    with Server(*config, launcher=None) as server:
        fingerprint = server.started()["fingerprint"]
        reply = server.post("/search", query="which text?", top=2, where={"half": 1}).json()
        assert server.post("/search", query="a", filter={"half": 1}).status_code == 400
        assert httpx.post(f"{server.url}/search", content=rb'{"query": "half \ud83d"}').status_code == 200
    assert reply["fingerprint"] == fingerprint
    for hits in (printed, reply["results"]):
        assert [int(hit["metadata"].pop("big")) for hit in hits] == [10**30] * 2
        assert hits == [row | {"metadata": {"half": 1}} for row in expected]


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_store_that_is_missing_or_has_other_vectors_is_never_searched(config, store):
    other_model = [*config, "--dimensions", 8]
    done = run_forked("search", "a", *config)
    assert (done.returncode, "No sink has filled" in done.stderr) == (1, True)
    with Server(*other_model, launcher=None) as early:
        early.started()
        assert early.post("/search", query="a").status_code == 503
        fill(config)
        assert early.post("/search", query="a").status_code == 409
    with Server(*other_model, launcher=None) as late:
        assert (late.wait(), "fingerprint" in late.log) == (2, True)
    done = run_forked("search", "a", *other_model)
    assert (done.returncode, done.stdout, "fingerprint" in done.stderr) == (2, "", True)

    done = run_forked("search", ROWS[3]["text"], "--prompt", "doc: ", "--top", 1, *config)
    assert done.stdout.startswith('1.000  3#0  "Text 3 of 12345."')


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_both_follow_the_query_prompt_that_the_worker_records(config, store, reference, tiny_model, tmp_path):
    def expected(prompt):
        cosine = reference.encode(ROWS[0]["text"], prompt="doc: ") @ reference.encode("which?", prompt=prompt)
        return pytest.approx(cosine, abs=1e-4)

    def record(prompt):
        for command in (["run", "--query-prompt", prompt], ["sink"]):
            assert (done := run_forked(*command, "--drain", *config)).returncode == 0, done.stderr

    def printed(*flags):
        return run_here("search", "which?", "--json", *reader, *flags).json[0]["score"]

    reader, first, second = ["--model", tiny_model, *store.flags], "the fox: ", "a new dog is quick: "
    assert expected(first) != expected(second).expected
    assert run_forked("send", "-", *config, stdin=json.dumps(ROWS[0])).returncode == 0
    with Server(*reader, launcher=None) as server:
        server.started()
        for prompt in (first, second):  # The second changes the manifest, and publishes no result.
            record(prompt)
            assert server.post("/search", query="which?").json()["results"][0]["score"] == expected(prompt)
            assert printed() == expected(prompt)
        [vector] = server.post("/embed", inputs="which?", prompt_name="query").json()
        assert vector == pytest.approx(reference.encode("which?", prompt=second), abs=1e-4)
    assert printed("--query-prompt", first) == expected(first)

    edited = shutil.copytree(tiny_model, tmp_path / "edited")
    edit_json(edited / "config.json", layer_norm_eps=0.1)
    refused = run_here("search", "which?", *store.flags, "--model", edited)
    assert (refused.status, "layer_norm_eps=0.1" in refused.err) == (2, True)
    with Server(*store.flags, "--model", edited, launcher=None) as server:
        assert (server.wait(), "layer_norm_eps=0.1" in server.log) == (2, True)


@pytest.mark.parametrize(
    ("documents", "recorded", "given", "own", "used", "missing"),
    [
        ("passage: ", None, None, "", None, True),
        ("passage: ", None, None, "query: ", None, False),
        ("passage: ", "find: ", None, "", "find: ", False),
        ("passage: ", "find: ", "", "", "", False),
        ("", None, None, "", None, False),
    ],
)
def test_only_documents_with_a_prompt_and_queries_with_none_get_a_warning(
    documents, recorded, given, own, used, missing
):
    info = SimpleNamespace(prompt="", query_prompt=own)
    prompt = QueryPrompt(ModelSettings(query_prompt=given), info)
    prompt.follow(Manifest("9f", False, prompt=documents, query_prompt=recorded))
    assert (prompt.current, prompt.is_missing) == (used, missing)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--top", 0], "from 1 to"),
        (["--where", "a"], "PATH=VALUE"),
        (["--where", "a=[1]"], "a string, a number"),
    ],
)
def test_a_wrong_question_is_refused_before_the_store_is_asked(flags, cause):
    nowhere = PostgresOutside(f"postgresql://127.0.0.1:{free_port()}/db", "rows")
    done = run_forked("search", "a", *nowhere.flags, *flags)
    assert (done.returncode, cause in done.stderr) == (2, True)


@pytest.fixture
def own_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def own_postgres_store(own_postgres):
    return PostgresOutside(own_postgres.url, "rows")


@pytest.mark.parametrize("store", ["own_postgres"], indirect=True)
def test_the_server_is_ready_only_while_a_search_can_succeed(config, store, own_postgres):
    with Server(*config, launcher=None) as server:

        def becomes(status):
            body = "ok\n" if status == 200 else "waiting for the store\n"
            server.until(lambda: server.get("/readyz") == (status, body))
            assert (server.get("/healthz")[0], server.metric("embedstream_ready")) == (200, status == 200)
            assert server.post("/embed", inputs="a").status_code == 200

        server.started()
        becomes(503)
        fill(config)
        becomes(200)
        own_postgres.kill()
        becomes(503)
        assert server.post("/search", query="a").status_code == 503
        own_postgres.start()
        becomes(200)
        with own_postgres.frozen():
            becomes(503)
        becomes(200)
        assert len(server.post("/search", query="a").json()["results"]) == len(ROWS)


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_result_that_is_too_large_is_refused_by_the_server_and_printed_by_the_command(config):
    rows = [{"id": n, "text": "A text.", "metadata": "x" * 1_000_000} for n in range(20)]
    fill(config, rows)
    with Server(*config, launcher=None) as server:
        server.started()
        refused = server.post("/search", query="a", top=20)
        assert (refused.status_code, "Ask for fewer rows" in refused.json()["error"]) == (413, True)
        assert len(server.post("/search", query="a", top=16).json()["results"]) == 16
    assert len(run_forked("search", "a", "--top", 20, "--json", *config).stdout.splitlines()) == 20
