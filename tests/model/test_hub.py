"""Tests against a small fake hub on loopback, which can be gated, given a new commit or switched off."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from embedstream.backends import load_backend
from tests.support.models import build_tiny_model

MODEL = "team/tiny"
FIRST, SECOND = "1" * 40, "2" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {FIRST: folder}
        self.main = FIRST
        self.gated = self.down = False
        self.requests = 0
        self.downloads = []

    def etag(self, name, content):
        if name.endswith(".safetensors"):
            return hashlib.sha256(content).hexdigest()
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].removeprefix("/api/models").split("/")
        hub.requests += 1
        if hub.down:
            return None
        if "/".join(parts[1:3]) != MODEL:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.main if parts[4] == "main" else parts[4]
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder, name = hub.commits[commit], "/".join(parts[5:])
        if parts[3] == "revision":
            files = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()]
            return self.answer(200, {}, json.dumps({"id": MODEL, "sha": commit, "siblings": files}).encode())
        if hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append((commit, name))
        content = (folder / name).read_bytes()
        etag = hub.etag(name, content)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    (folder / "onnx").mkdir()
    for unneeded in ("pytorch_model.bin", "onnx/model.onnx", "README.md", "train.py", "vocab.txt"):
        (folder / unneeded).write_text("not needed")
    with Hub(folder) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_files_that_the_backend_needs_are_downloaded_and_only_once(
    hub, read, settings_for, tiny_model
):
    read(MODEL)
    assert all(name.endswith(".json") for _, name in hub.downloads)
    for _ in range(2):
        assert load_backend(settings_for(MODEL))[2] == read(tiny_model).fingerprint()
    assert [name for _, name in hub.downloads if not name.endswith(".json")] == ["model.safetensors"]


def test_all_files_come_from_one_commit_even_if_the_branch_moves(hub, read, tiny_model, tmp_path):
    hub.commits[SECOND] = build_tiny_model(tmp_path / "second", seed=1)
    model = read(MODEL)
    hub.main = SECOND
    assert model.fingerprint() == read(tiny_model).fingerprint()
    assert {commit for commit, _ in hub.downloads} == {FIRST}
    assert read(MODEL).fingerprint() == read(tmp_path / "second").fingerprint()


def test_a_pinned_commit_that_is_cached_needs_no_request(hub, read):
    fingerprint = read(MODEL, revision=FIRST).fingerprint()
    hub.requests = 0
    assert read(MODEL, revision=FIRST).fingerprint() == fingerprint
    assert hub.requests == 0


@pytest.mark.parametrize("keeps_our_cache", [True, False])
def test_a_cached_model_starts_offline(hub, read, monkeypatch, tmp_path, keeps_our_cache):
    fingerprint = read(MODEL).fingerprint()
    if not keeps_our_cache:
        shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    assert read(MODEL).fingerprint() == fingerprint
    assert hub.requests == 0


def test_a_cached_model_starts_when_the_hub_is_down_and_says_so(hub, read, caplog):
    fingerprint = read(MODEL).fingerprint()
    hub.down = True
    assert read(MODEL).fingerprint() == fingerprint
    assert f"Using the cached copy of {MODEL}" in caplog.text


def test_offline_a_file_that_was_never_downloaded_is_not_taken_for_absent(
    hub, read, refusal, monkeypatch, tmp_path
):
    read(MODEL).fingerprint()
    next((tmp_path / "hub").rglob("sentence_bert_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert f"sentence_bert_config.json of {MODEL} is not in the cache" in refusal(MODEL)


def test_a_model_that_is_not_cached_says_why_it_is_unavailable(hub, refusal, monkeypatch):
    assert "Check the spelling of --model" in refusal("team/tinny")
    assert "has no revision 'v2'" in refusal(MODEL, revision="v2")
    hub.gated = True
    assert "is gated" in refusal(MODEL)
    shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
    hub.down = True
    assert "cannot be reached" in refusal(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal(MODEL)


def test_a_hub_cache_that_cannot_be_written_to_is_named(hub, refusal, tmp_path):
    (tmp_path / "hub").touch()
    assert "cannot be saved in the cache" in refusal(MODEL)


def damage(tmp_path, name):
    """Damages a file in such a way that it still loads, and returns the path of its blob."""
    blob = next((tmp_path / "hub").rglob(name)).resolve()
    whole = blob.read_bytes()
    blob.write_bytes(whole.replace(b"128", b"120") if name.endswith(".json") else whole[:-99] + bytes(99))
    return blob


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "sentence_bert_config.json"])
def test_a_damaged_download_is_downloaded_again(hub, read, tmp_path, monkeypatch, name, large):
    if large:
        monkeypatch.setattr("embedstream.model.cache._LARGE_FILE_BYTES", 0)
    fingerprint = read(MODEL).fingerprint()
    damage(tmp_path, name)
    hub.downloads.clear()
    model = read(MODEL)
    assert (model.fingerprint(), model.max_tokens) == (fingerprint, 128)
    assert hub.downloads == [(FIRST, name)]


def test_offline_a_damaged_download_is_refused_and_fixed_as_the_error_says(
    hub, read, refusal, tmp_path, monkeypatch
):
    fingerprint = read(MODEL).fingerprint()
    blob = damage(tmp_path, "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert f"Delete {blob}" in refusal(MODEL)
    blob.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert read(MODEL).fingerprint() == fingerprint


def test_a_file_that_always_arrives_damaged_is_refused(hub, refusal):
    hub.etag = lambda name, content: hashlib.sha256(content + b"lost").hexdigest()
    assert "even after a new download" in refusal(MODEL)


@pytest.mark.parametrize("algorithm", ["sha1", "md5"])
def test_a_mirror_may_name_files_in_its_own_way(hub, read, tiny_model, algorithm):
    hub.etag = lambda name, content: hashlib.new(algorithm, content).hexdigest()
    assert read(MODEL).fingerprint() == read(tiny_model).fingerprint()
    assert len(hub.downloads) == len(set(hub.downloads))


def test_a_damaged_listing_hides_no_file(hub, read, tmp_path):
    read(MODEL, revision=FIRST)
    [listing] = (tmp_path / "cache/listings").iterdir()
    listing.write_bytes(listing.read_bytes().replace(b"sentence_bert", b"sentence_bart"))
    assert read(MODEL, revision=FIRST).max_tokens == 128


def test_a_damaged_ref_file_is_written_again(hub, read, tmp_path):
    read(MODEL)
    [ref] = (tmp_path / "hub").glob("*/refs/main")
    ref.write_bytes(b"\xff\0" * 20)
    read(MODEL)
    assert ref.read_text() == FIRST


def test_a_model_gives_the_commit_that_it_loaded_so_that_a_reader_gets_the_same_files(hub, read, tmp_path):
    loaded = read(MODEL)
    hub.commits[SECOND], hub.main = build_tiny_model(tmp_path / "second", seed=1), SECOND
    assert (loaded.source, loaded.revision) == (MODEL, FIRST)
    assert read(loaded.source, revision=loaded.revision).fingerprint() == loaded.fingerprint()
