"""Which model settings a reader uses: its own, or those that the collection records."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from embedstream.config.parts import reader_settings
from embedstream.config.settings import Settings
from embedstream.errors import ModelError
from embedstream.messages.manifest import Manifest, abbreviate
from embedstream.messages.model_record import ModelRecord, with_record
from embedstream.stores.base import Checkpoint
from embedstream.stores.target import Target

COMMIT = "1" * 40
RECORD = ModelRecord("team/new", 64, COMMIT, "cls", True, 8, prompt="doc: ", metadata_field="author")
RECORDED = {"model": "team/new", "max_tokens": 64, "revision": COMMIT, "pooling": "cls", "normalize": True}
RECORDED |= {"dimensions": 8, "prompt": "doc: "}
OWN = {"device": "cpu", "dtype": "int8", "cores": 3, "cache_dir": "/cache"}
OLD_WORKER = {"model": "team/old", "revision": "v1", "dimensions": 4, "prompt_name": "old", "backend": "onnx"}
OLD_WORKER |= {"onnx_file": "old.onnx", "query_prompt": "old: ", "metadata_field": ("old",)}


def target(name, record=RECORD, documents_prompt=None, **given):
    manifest = with_record(Manifest("9f", False, prompt=documents_prompt), record).encode() if record else ""
    reader = reader_settings(Settings(collection=name, **given))
    return Target(reader, "plain", "the table", Checkpoint("out", "9f", 8, "w.1", manifest=manifest))


def model(**given):
    return reader_settings(Settings(**given)).model


@pytest.mark.parametrize(
    ("name", "record", "given", "expected", "fields"),
    [
        ("plain", RECORD, {}, RECORDED, ("author",)),
        ("plain", RECORD, {"dimensions": 4, "metadata_field": ("a",)}, RECORDED | {"dimensions": 4}, ("a",)),
        ("plain", RECORD, {"prompt_name": "a"}, RECORDED | {"prompt": None, "prompt_name": "a"}, ("author",)),
        ("plain", RECORD, OLD_WORKER, OLD_WORKER, ("old",)),
        ("alias", RECORD, OLD_WORKER, RECORDED, ("author",)),
        ("alias", None, OLD_WORKER, OLD_WORKER, ("old",)),
        ("plain", None, {}, {}, ("metadata",)),
    ],
)
def test_the_settings_come_from_the_record_or_from_the_reader(name, record, given, expected, fields):
    chosen = target(name, record, **given, **OWN)
    assert (chosen.model(), chosen.metadata_fields) == (model(**expected, **OWN), fields)


@pytest.mark.parametrize(
    ("prompt", "known"), [("", True), ("doc: ", True), ("long " * 500, False)], ids=range(3)
)
def test_the_documents_prompt_comes_from_the_manifest_unless_it_was_abbreviated(prompt, known):
    chosen = target("alias", replace(RECORD, prompt=None), abbreviate(prompt))
    assert chosen.model().prompt == (prompt if known else None)
    assert chosen.lacks_prompt(SimpleNamespace(prompt="")) == (prompt != "")


def test_naming_the_default_model_counts_as_giving_a_model():
    assert not target("plain", model=str(Settings().model)).uses_record


def test_a_recorded_graph_runs_in_onnx_whatever_the_reader_prefers():
    chosen = target("plain", replace(RECORD, onnx=True, onnx_file="a.onnx"), backend="native", dtype="int16")
    assert chosen.model() == model(**RECORDED, backend="onnx", onnx_file="a.onnx")


@pytest.mark.parametrize(
    ("given", "trusted", "revision"),
    [
        ({}, False, COMMIT),
        ({"model": "team/old"}, False, COMMIT),
        ({"model": "team/new"}, True, None),
        ({"model": "team/new", "revision": "audited"}, True, "audited"),
    ],
)
def test_trust_covers_only_the_model_and_revision_that_the_reader_names(given, trusted, revision):
    chosen = target("alias", trust_remote_code=True, **given).model()
    assert (chosen.model, chosen.trust_remote_code, chosen.revision) == ("team/new", trusted, revision)


def test_a_folder_that_holds_no_model_is_named_and_never_opened(tmp_path):
    chosen = target("alias", ModelRecord(str(tmp_path), 64))
    with pytest.raises(ModelError, match=f"(?s){tmp_path}.*Copy or link"):
        chosen.load(chosen.model(), pytest.fail)
