"""`send FOLDER`, and what --prune deletes."""

import json
import os
import shutil

import pytest
import redis
from confluent_kafka.admin import ConfigResource

from embedstream.brokers.feed import Position
from embedstream.files import folder
from embedstream.messages.manifest import Manifest
from embedstream.stores.base import Checkpoint
from tests.stores.test_contract import put
from tests.support.forks import run_forked
from tests.support.kafka_outside import eventually
from tests.support.results import FINGERPRINT, result

pytestmark = pytest.mark.xdist_group("stores")


def write(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def pages(*paths):
    return {path: f"# About {path[:20]}\n\nWords." for path in paths}


@pytest.fixture
def send(cli, redis_outside, names):
    """Runs `send` on Redis, and adds the new messages of the input to its outcome."""

    def run(*words):
        before = len(redis_outside.read(names.input))
        ran = cli("send", *words, "--broker", redis_outside.url, *names.flags)
        ran.messages = [json.loads(each.value) for each in redis_outside.read(names.input)[before:]]
        ran.deleted = [each["id"] for each in ran.messages if each.get("deleted")]
        return ran

    return run


@pytest.fixture
def stored(vector_set_store, names):
    """Stores documents as if they had come from the folder docs, and returns the flags for --prune."""

    def fill(*paths, others=(), source=names.input):
        manifest = Manifest(FINGERPRINT, True, input=source).encode()
        rows = [result(f"docs/{path}", path, {"path": path, "title": "T"}, chunked=True) for path in paths]
        with vector_set_store.ours() as ours:
            ours.create(Checkpoint(names.output, FINGERPRINT, 8, "test.0", manifest=manifest))
            put(ours, *rows, *(result(name, name, metadata) for name, metadata in others))
            saved = ours.checkpoint()
        # The rows came from no real output, so the checkpoint must not point into one.
        at_start = Checkpoint(**vars(saved) | {"position": Position()})
        vector_set_store.run("SET", f"{vector_set_store.collection}.bookmark", at_start.encode())
        return ["--prune", *vector_set_store.flags]

    return fill


def test_each_file_is_a_document_with_its_path_and_title(send, tmp_path):
    files = {"a.md": "# Tides\n", "b/c.html": "<title>Moon</title>", "b/d.txt": "Sun."}
    ran = send(write(tmp_path / "docs", files), "--id-prefix", "docs")
    assert (ran.status, ran.err) == (0, "")
    assert "Sent 3 documents" in ran.out
    about = [("Tides", {"text_markup": "markdown"}), ("Moon", {"text_markup": "html"}), ("d", {})]
    assert ran.messages == [
        {"id": f"docs/{path}", "text": text, "title": title, "metadata": {"path": path, "title": title}}
        | more
        for (path, text), (title, more) in zip(files.items(), about, strict=True)
    ]


def test_the_messages_do_not_depend_on_how_the_folder_is_named(send, tmp_path, monkeypatch):
    root = write(tmp_path / "docs", pages("sub/a.md"))
    (tmp_path / "link").symlink_to(root)
    expected = send(root).messages
    (root / "sub/a.md").chmod(0o400)
    monkeypatch.chdir(root)
    for spelling in (".", "../docs/", "sub/..", "../link"):
        assert send(spelling).messages == expected
    assert send(".", "--id-prefix", "site/v2/").messages[0]["id"] == "site/v2/sub/a.md"


def test_field_flags_choose_among_a_documents_fields(send, tmp_path):
    root = write(tmp_path / "docs", {"a.txt": "Café".encode("cp1252")})
    flags = ["--text-field", "title", "--text-field", "text", "--metadata-field", "path"]
    ran = send(root, *flags, "--chunk-prefix-field", "path", "--encoding", "cp1252", "--format", "html")
    expected = {"text": "a\n\nCafé", "metadata": "a.txt", "path": "a.txt", "text_markup": "html"}
    assert ran.messages == [{"id": "docs/a.txt"} | expected]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--text-field", "body"], "no field body"),
        (["--id-field", "title"], "--id-prefix"),
        (["--id-prefix", ""], "need a name"),
        (["--format", "csv"], "does not apply"),
        (["--prune"], "give --store"),
        (
            ["--prune", "--store", "qdrant:///unused", "--metadata-field", "title"],
            "leave --metadata-field out",
        ),
    ],
)
def test_flags_that_cannot_apply_are_refused(send, tmp_path, flags, cause):
    ran = send(write(tmp_path / "docs", pages("a.md")), *flags)
    assert (ran.status, ran.messages) == (2, [])
    assert cause in ran.err


def test_only_prune_reads_the_settings_of_the_store(send, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDSTREAM_STORE_FILE", str(tmp_path / "secret"))
    root = write(tmp_path / "docs", pages("a.md"))
    assert send(root).status == 0
    assert "EMBEDSTREAM_STORE_FILE: cannot read" in send(root, "--prune").err


def test_only_a_document_that_could_not_be_sent_fails_the_command(send, tmp_path):
    root = write(tmp_path / "docs", pages("a.md", ".env", "\x1b[2J.png") | {"empty.md": " \n"})
    ran = send(root)
    assert (ran.status, len(ran.messages)) == (0, 1)
    assert "1 hidden: .env\n  1 empty: empty.md" in ran.err
    assert "\x1b" not in ran.err
    bad = {
        "pdf.txt": b"%PDF-1.7",
        "old.md": b"a\nCaf\xe9",
        "big.md": "x" * (9 << 20),
        "quotes.txt": '"' * (5 << 20),
    }
    ran = send(write(root, bad))
    assert (ran.status, len(ran.messages)) == (2, 1)
    for part in ("suffix: pdf.txt", "old.md (line 2)", "2 too large", "Could not send 4"):
        assert part in ran.err


def test_a_file_that_the_topic_refuses_is_reported(cli, kafka_outside, names, tmp_path):
    kafka_outside.create(names.input, config={"max.message.bytes": "5000"})
    root = write(tmp_path / "docs", pages("a.md") | {"big.txt": os.urandom(20_000).hex()})
    ran = cli("send", root, "--broker", kafka_outside.url, *names.flags)
    assert ran.status == 2
    assert "big.txt (the message takes" in ran.err
    assert [message.key for message in kafka_outside.read(names.input)] == [b"docs/a.md"]


def test_a_folder_sent_before_any_worker_starts_does_not_expire(cli, kafka_outside, names, tmp_path):
    ran = cli("send", write(tmp_path / "docs", pages("a.md")), "--broker", kafka_outside.url, *names.flags)
    assert ran.status == 0, ran.err
    topic = ConfigResource("topic", names.input)
    config = eventually(lambda: kafka_outside.admin.describe_configs([topic])[topic].result())
    assert config["retention.ms"].value == "-1"


def test_prune_deletes_only_this_folders_documents_whose_files_have_gone(send, stored, tmp_path, monkeypatch):
    root = write(tmp_path / "docs", pages("a.md", "locked/b.md") | {"empty.md": "", "bad.md": b"\xe9 a"})
    (root / "moved").symlink_to(tmp_path / "another-disk")
    others = [
        ("docs/own.md", {"path": "own.md"}),
        ("docs/7", None),
        ("docs/api/x.md", {"path": "x.md", "title": "T"}),
        ("docs-old/x.md", {"path": "x.md", "title": "T"}),
    ]
    gone = ["empty.md", "gone.md#0.md", "locked.md", "locked0/c.md"]
    prune = stored("a.md", "locked/b.md", "locked/c.md", "bad.md", "moved/d.md", *gone, others=others)
    listdir = os.listdir

    def refuse_locked(path):  # Permissions do not stop root, who runs the tests in a container.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(folder.os, "listdir", refuse_locked)
    ran = send(root, *prune)
    assert (ran.status, ran.deleted) == (2, [f"docs/{path}" for path in gone])
    assert "locked (Permission denied)" in ran.err
    assert "  docs/locked.md\n" in ran.out
    assert "Kept 3 documents" in ran.out
    assert send(root, *prune).deleted == []


@pytest.mark.parametrize("files", [None, {}, pages(".hidden.md", "a.png"), {"a.md": "", "b.md": b"%PDF-1.7"}])
def test_prune_refuses_a_folder_that_is_missing_or_has_nothing_to_send(send, stored, tmp_path, files):
    root = tmp_path / "docs" if files is None else write(tmp_path / "docs", files)
    ran = send(root, *stored("a.md", "b.md"), "--id-prefix", "docs")
    assert (ran.status, ran.messages) == (2, [])
    assert "Nothing was" in ran.err


def test_prune_refuses_another_folder_of_the_same_name_until_it_is_confirmed(send, stored, tmp_path):
    root, prune = write(tmp_path / "docs", pages("index.md", "new.md")), stored("index.md", "a.md", "b.md")
    ran = send(root, *prune)
    assert (ran.status, ran.messages) == (2, [])
    assert "lacks 2 of the 3 documents" in ran.err
    assert send(root, *prune, "--id-prefix", "docs").deleted == ["docs/a.md", "docs/b.md"]


def test_prune_does_not_delete_the_documents_of_a_smaller_folder_with_the_same_name(send, stored, tmp_path):
    ours = write(tmp_path / "shop" / "my docs", pages("index.md", "a.md", "b.md"))
    prune = stored("unrelated.md")
    send(write(tmp_path / "blog" / "my docs", pages("index.md", "post.md")))
    assert str(tmp_path) not in str(send(ours).messages)
    ran = send(ours, *prune)
    assert (ran.status, ran.messages) == (2, [])
    assert "1 of those came from another folder" in ran.err
    assert "--id-prefix 'my docs'" in ran.err
    assert send(ours, *prune, "--id-prefix", "my docs").deleted == ["my docs/post.md"]


def test_prune_follows_a_folder_that_has_moved_with_all_its_files(send, stored, tmp_path):
    old, prune = write(tmp_path / "old" / "docs", pages("a.md", "b.md", "c.md")), stored("a.md")
    send(old)
    new = old.rename(tmp_path / "docs")
    assert send(new, *prune).status == 0
    (new / "b.md").unlink()
    assert send(new, *prune).deleted == ["docs/b.md"]


def test_prune_refuses_a_store_that_another_input_fills(send, stored, tmp_path):
    ran = send(write(tmp_path / "docs", pages("a.md")), *stored("a.md", "b.md", source="other"))
    assert (ran.status, ran.messages) == (2, [])
    assert "Give --input other" in ran.err


def test_prune_follows_an_alias_to_the_output_that_fills_it(
    cli, redis_outside, names, stored, vector_set_store, tmp_path
):
    stored("a.md", "b.md")
    alias = f"{vector_set_store.collection}_live"
    with vector_set_store.ours() as ours:
        assert ours.point_alias(alias, None)
    unstored = result("docs/c.md", "C", {"path": "c.md", "title": "C"}, chunked=True)
    redis_outside.send(names.output, [unstored])
    flags = ["--broker", redis_outside.url, "--input", names.input, "--store", vector_set_store.url]
    ran = cli(
        "send", write(tmp_path / "docs", pages("a.md", "b.md")), "--prune", *flags, "--collection", alias
    )
    assert ran.out.endswith("empty:\n  docs/c.md\n"), ran.err


def test_prune_finds_a_document_that_a_worker_holds_while_later_ones_are_done(
    send, stored, redis_outside, names, tmp_path
):
    root, prune = write(tmp_path / "docs", pages("a.md", "b.md", "c.md")), stored("c.md")
    send(root)
    with redis.Redis.from_url(redis_outside.url, protocol=2) as client:
        client.xgroup_create(names.input, names.group, "0")
        [(_, (done, _, later))] = client.xreadgroup(names.group, "worker", {names.input: ">"})
        client.xack(names.input, names.group, done[0], later[0])
    for name in ("a.md", "b.md"):
        (root / name).unlink()
    assert send(root, *prune).deleted == ["docs/b.md"]


def follow_a_folder(cli, outside, names, store, model, root):
    flags = ["--broker", outside.url, *names.flags]

    def prune():
        ran = cli("send", root, "--prune", *flags, *store.flags)
        assert ran.status == 0, ran.err
        return ran.out

    def drain(command, *more):
        assert (done := run_forked(command, "--drain", *flags, *more)).returncode == 0, done.stderr

    def work():
        drain("run", "--model", model, "--overlong", "chunk")

    long = "/".join(["long" * 60] * 9) + ".md"  # PostgreSQL shortens the ids of this document's rows.
    write(root, pages("a.md", "b.md", "c.md", "stored.md", long))
    assert "nothing to delete" in prune()
    work()
    refused = cli("send", root, "--prune", *flags, *store.flags)
    assert (refused.status, refused.out) == (1, "")
    assert "No sink has filled" in refused.err
    drain("sink", *store.flags)
    write(root, pages("on-output.md"))
    prune()
    work()
    write(root, pages("on-input.md"))
    prune()

    for name in ("stored.md", "on-output.md", "on-input.md"):
        (root / name).unlink()
    shutil.rmtree(root / long.partition("/")[0])
    assert "Deleted 4 documents" in prune()
    work()
    drain("sink", *store.flags)
    assert {row["document_id"] for row in store.rows().values()} == {"docs/a.md", "docs/b.md", "docs/c.md"}
    assert "nothing to delete" in prune()


def test_prune_finds_documents_in_the_store_and_on_their_way_to_it(
    cli, outside, names, postgres_store, tiny_model, tmp_path
):
    follow_a_folder(cli, outside, names, postgres_store, tiny_model, tmp_path / "docs")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["vector_set", "qdrant"])
def test_prune_follows_a_folder_in_the_other_stores(
    cli, redis_outside, names, tiny_model, tmp_path, kind, request
):
    store = request.getfixturevalue(f"{kind}_store")
    follow_a_folder(cli, redis_outside, names, store, tiny_model, tmp_path / "docs")
