import dataclasses
import functools
import itertools
import json
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedstream.config.settings import ModelSettings
from embedstream.model import Model
from embedstream.model.tokenizer import Tokenizer
from tests.support.models import LOOK_ALIKES, edit_json

LIMIT = 12
FAMILIES = ["bert", "qwen3", "granite", "xlm-roberta", "embedding-gemma"]
PIECES = ["a", "the ", " fox", " ", "\n", "\x00", "你好", "🙂", "e\u0301", "import", "<pad>", "[SEP]", "!"]
RUNS = st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 2, 7, 101, 900, 2500])), max_size=6)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Our tokenizer and transformers' own, by the look-alike's name."""
    from transformers import AutoTokenizer

    @functools.cache
    def read(name):
        folder = str(LOOK_ALIKES[name](tmp_path_factory.mktemp(name)))
        return folder, Model(ModelSettings(model=folder, max_tokens=LIMIT, cache_dir=f"{folder}/.cache"))

    @functools.cache
    def build(name, side="right"):
        folder, model = read(name)
        ours = model.tokenizer
        if side == "left":
            ours = Tokenizer(dataclasses.replace(ours._source, truncates_left=True), LIMIT)
        return ours, AutoTokenizer.from_pretrained(folder, truncation_side=side)

    return build


def assert_agree(ours, theirs, text):
    [tokens] = ours.encode([text], ["a: "])
    assert tokens.ids == theirs(f"a: {text}", truncation=True, max_length=LIMIT)["input_ids"]
    assert tokens.truncated == (len(theirs(f"a: {text}")["input_ids"]) > LIMIT)


def characters_tokenized(ours, text):
    sizes, real = [], ours._ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ours, "_ids", lambda texts: sizes.extend(map(len, texts)) or real(texts))
        return ours.encode([text], [""])[0], sum(sizes)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=60)
@given(runs=RUNS)
def test_tokenizing_only_an_excerpt_gives_what_truncating_the_whole_does(pair, name, side, runs):
    assert_agree(*pair(name, side), "".join(piece * count for piece, count in runs))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "qwen3"])
@pytest.mark.parametrize("unit", ["xy", " \n", "\x00", "\u0301", "\U0001f642"], ids=ascii)
def test_a_run_of_any_length_costs_the_same_and_hides_no_word(pair, name, side, unit):
    ours, theirs = pair(name, side)
    short, long, longer = (f"the {unit * count} fox" for count in (1500, 60_000, 600_000))
    assert_agree(ours, theirs, short)
    (tokens, cost), (same, other_cost) = (characters_tokenized(ours, text) for text in (long, longer))
    assert tokens == same == ours.encode([short], [""])[0]
    assert max(cost, other_cost) < 50_000


@pytest.mark.parametrize("side", ["right", "left"])
def test_condensing_keeps_what_parts_words_and_what_joins_them(pair, side):
    gap = "\x00" * 6000
    assert_agree(*pair("bert", side), f"fo{gap}x{gap} {gap}the{' ' * 6000}{'x' * 6000} {'y' * 6000} a")


def test_a_text_that_cannot_be_condensed_is_cut_off_and_marked_as_truncated(pair, monkeypatch):
    monkeypatch.setattr("embedstream.model.tokenizer._MAX_CHARACTERS", 0)
    ours, _ = pair("bert")
    found = [characters_tokenized(ours, ("x" + "\x00" * 99) * count + " fox") for count in (1000, 10_000)]
    assert found[0] == found[1]
    assert found[0][0].truncated
    assert found[0][0].ids == ours.encode(["x" * 1000], [""])[0].ids


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_huge_text_is_not_copied(pair, side):
    ours, text = pair("bert", side)[0], "x" * (4 << 20)
    tracemalloc.start()
    try:
        ours.encode([text], ["a: "])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", FAMILIES)
def test_little_of_a_huge_text_is_tokenized(pair, name, side, monkeypatch):
    ours, _ = pair(name, side)
    seen, real = [], ours._ids
    monkeypatch.setattr(ours, "_ids", lambda texts: seen.extend(texts) or real(texts))
    assert ours.encode(["the quick fox " * 600_000], [""])[0].truncated
    assert sum(map(len, seen)) < 10_000


@pytest.mark.parametrize("name", FAMILIES)
def test_token_starts_count_code_points_and_are_not_truncated(pair, name):
    text = "🙂 İ the" + " fox" * 50
    spans = itertools.pairwise([*pair(name)[0].token_starts(text)[-51:], len(text)])
    assert [text[start:end].strip() for start, end in spans] == ["the", *["fox"] * 50]


def test_half_a_surrogate_pair_does_not_fail_the_batch(pair):
    ours, _ = pair("qwen3")
    assert ours.encode(["a \ud83d fox", "the"], ["", ""]) == ours.encode(["a \ufffd fox", "the"], ["", ""])


def test_padding_and_truncation_in_tokenizer_json_are_dropped(folder, read):
    expected = read(folder).tokenizer.encode(["a", "the " * 20], ["", ""])
    padding = {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    }
    truncation = {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_json(folder / "tokenizer.json", padding=padding, truncation=truncation)
    assert read(folder).tokenizer.encode(["a", "the " * 20], ["", ""]) == expected
    assert [len(tokens.ids) for tokens in expected] == [3, 22]


def test_a_token_that_the_model_has_no_embedding_for_stays_plain_text(folder, read):
    expected = read(folder).tokenizer.encode(["an <image> here"], [""])
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=["<image>"])
    assert read(folder).tokenizer.encode(["an <image> here"], [""]) == expected


@pytest.mark.parametrize(
    ("config", "declared", "limit"),
    [
        ({}, None, 512),
        ({}, 1000, 512),
        ({"model_type": "roberta", "pad_token_id": 1}, None, 510),
        ({"rope_theta": 1000}, 1000, 1000),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, 1000, 512),
    ],
)
def test_the_limit_is_the_declared_one_within_what_the_positions_hold(folder, read, config, declared, limit):
    edit_json(folder / "config.json", **config)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=declared)
    assert read(folder).max_tokens == limit


@pytest.mark.parametrize(
    ("option", "asked", "ignored"),
    [("add_eos_token", True, False), ("add_eos_token", False, True), ("add_bos_token", False, True)],
)
def test_only_an_option_that_the_tokenizer_goes_against_is_named(
    folder, read, caplog, option, asked, ignored
):
    edit_json(folder / "tokenizer_config.json", **{option: asked})
    assert read(folder).tokenizer.special_tokens == 2
    assert (option in caplog.text) == ignored


@pytest.mark.parametrize("option", ["add_eos_token", "add_bos_token"])
def test_a_special_token_that_is_asked_for_and_not_added_is_named_at_every_start(
    tmp_path, read, caplog, option
):
    from transformers import AutoTokenizer

    folder = LOOK_ALIKES["qwen3"](tmp_path / "qwen3")
    edit_json(folder / "tokenizer.json", post_processor=None)
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>", **{option: True})
    expected = AutoTokenizer.from_pretrained(folder)("a fox")["input_ids"]
    for _ in range(2):
        assert read(folder).tokenizer.encode(["a fox"], [""])[0].ids == expected
    assert caplog.text.count(f"sets {option} to true, which transformers ignores") == 2


def test_a_warm_start_imports_neither_torch_nor_transformers(folder, read, tmp_path):
    model = read(folder)
    script = (
        "import json, sys; from embedstream.model import Model;"
        "from embedstream.config.settings import *;"
        "model = Model(ModelSettings(model=sys.argv[1], cache_dir=sys.argv[2]));"
        "print(json.dumps([model.fingerprint(), sorted({'torch', 'transformers'} & set(sys.modules))]))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, folder, model.cache_dir])
    assert json.loads(output) == [model.fingerprint(), []]


def test_a_damaged_cache_entry_is_made_again(folder, read):
    model = read(folder)
    [entry] = model.cache_dir.glob("tokenizers/*")
    whole = entry.read_bytes()
    still_json = whole.replace(b'"specials_after":1', b'"specials_after":0')
    assert still_json != whole
    for damaged in (whole[:100], still_json):
        entry.write_bytes(damaged)
        again = read(folder)
        assert again.fingerprint() == model.fingerprint()
        assert again.tokenizer.encode(["a " * 200], [""]) == model.tokenizer.encode(["a " * 200], [""])
        assert entry.read_bytes() != damaged


def test_a_start_writes_nothing_in_the_model_and_needs_no_writable_cache(
    folder, read, settings_for, tmp_path
):
    from embedstream.backends import load_backend

    def listing():
        return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}

    before = listing()
    (tmp_path / "file").touch()  # nobody, root included, can make a folder within a file
    assert (
        load_backend(settings_for(folder, cache_dir=str(tmp_path / "file/cache")))[2]
        == read(folder).fingerprint()
    )
    assert listing() == before
