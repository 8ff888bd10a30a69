import json
import random
from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedstream.brokers.kafka.provenance import encode_space
from embedstream.errors import SettingsError
from embedstream.messages.manifest import Manifest
from embedstream.messages.model_record import ModelRecord, with_record

RECORD = ModelRecord("/models/a", 128)
TEXT = st.text(st.characters(), max_size=20)  # includes the surrogates of a path that is not UTF-8
JSON = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.lists(st.integers(), max_size=1)


@given(st.text(max_size=20), st.none() | st.text(max_size=20), st.none() | st.booleans(), st.booleans())
def test_a_record_survives_the_manifest(name, prompt, normalize, onnx):
    record = ModelRecord(
        f"/\udcff{name}", 7, prompt=prompt, normalize=normalize, onnx=onnx, metadata_field=None
    )
    stored = Manifest.decode(with_record(Manifest("9f", False), record).encode())
    assert ModelRecord.decode(stored.model_record, "it") == record


@given(st.dictionaries(st.sampled_from([each.name for each in fields(ModelRecord)]), JSON, max_size=2))
def test_any_values_give_a_clear_error_or_a_usable_record(changes):
    try:
        record = ModelRecord.decode(json.dumps({"model": "/a", "max_tokens": 1} | changes), "it")
    except SettingsError:
        return
    assert (record.model[0], type(record.max_tokens), type(record.onnx)) == ("/", int, bool)


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        ('{"model":"/a","max_tokens":1,"trust_remote_code":true}', "does not know"),
        ('{"model":"team/a","max_tokens":1}', "damaged"),
        ('{"model":"team/a","max_tokens":1,"revision":"../../x"}', "damaged"),
        ('{"model":"/a","max_tokens":0}', "damaged"),
        ("[" * 2000, "damaged"),
        (r'{"model":"/a","max_tokens":1,"prompt":"\udcff"}', "damaged"),
        ("[]", "damaged"),
        (7, "damaged"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_record_that_no_worker_would_write_is_refused(encoded, cause):
    with pytest.raises(SettingsError, match=cause):
        ModelRecord.decode(encoded, "it")


@pytest.mark.parametrize("field", ["model_record", "computation", "prompt", "query_prompt"])
def test_a_manifest_with_a_value_of_the_wrong_type_is_refused(field):
    with pytest.raises(SettingsError, match="damaged"):
        Manifest.decode(json.dumps({"fingerprint": "9f", "chunked": False, field: [1]}))


@pytest.mark.parametrize("length", range(0, 2400, 150))
def test_a_record_never_makes_a_manifest_too_large_for_a_commit(length):
    choose = random.Random(length).choices
    query_prompt = "".join(map(chr, choose(range(0x1F300, 0x1F600), k=250)))
    record = replace(RECORD, prompt="".join(map(chr, choose(range(32, 127), k=length))))
    manifest = with_record(Manifest("9f", False, query_prompt=query_prompt), record)
    assert len(json.dumps(encode_space(manifest))) <= 3000
    assert ModelRecord.decode(manifest.model_record, "it") in (record, replace(record, prompt=None))
    assert length > 600 or "prompt" in manifest.model_record
