"""Compares the word cache with the tokenizers library on whole texts."""

import dataclasses
import functools
import itertools
import json
import random
import re
import string
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from embedstream.config.settings import ModelSettings
from embedstream.model import Model, word_cache, word_rules
from embedstream.model.tokenizer import Tokenizer
from embedstream.model.tokenizer_source import _describe
from tests.support import model_tokenizers
from tests.support.word_texts import SENTENCES, around, awkward, of_every_script

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
REAL = [MINI_LM, "sentence-transformers/all-mpnet-base-v2", MULTILINGUAL]
# Only their tokenizers are downloaded.
OTHER_REAL = [
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
    "google-t5/t5-small",
]
MADE_UP = ["word_piece", "unigram", "roberta_bpe", "qwen_bpe"]
NO_LIMIT = 1 << 20
FLAGS = ["lstrip", "rstrip", "single_word", "normalized", "special"]


@functools.cache
def source_of(name):
    if name in REAL:
        return Model(ModelSettings(model=name))._tokenizer_source
    if name in OTHER_REAL:
        from transformers import AutoTokenizer

        return _describe(None, AutoTokenizer.from_pretrained(name), False, None)
    return _describe(None, getattr(model_tokenizers, name)(), False, None)


def changed(name, *, added=(), **parts):
    """A part that is given with no type keeps its other settings."""
    definition = json.loads(source_of(name).definition)
    for key, part in parts.items():
        keeps = part and definition[key] and "type" not in part
        definition[key] = definition[key] | part if keeps else part
    first = len(definition["model"]["vocab"])
    definition["added_tokens"] += [
        {"id": first + index, **dict.fromkeys(FLAGS, False), **token} for index, token in enumerate(added)
    ]
    return dataclasses.replace(source_of(name), definition=json.dumps(definition))


def sequence(*steps, of="normalizers"):
    return {"type": "Sequence", of: [{"type": step} if isinstance(step, str) else step for step in steps]}


@functools.cache
def precompiled():
    return json.loads(source_of(MULTILINGUAL).definition)["normalizer"]


@pytest.fixture
def never_overdrawn(monkeypatch):
    """Keeps the cache in credit. Otherwise most awkward texts would bypass it."""
    monkeypatch.setattr(word_cache.WordCache, "_add_credit", lambda *_: None)


def assert_agree(ours, texts, prompt="", times=2):
    """Compares twice, so that each word is tested both as a new word and as a cached word."""
    whole = [re.sub("[\ud800-\udfff]", "\ufffd", prompt + text) for text in texts]
    expected = [encoding.ids for encoding in ours._tokenizer.encode_batch(whole)]
    for _ in range(times):
        found = ours.encode(texts, [prompt] * len(texts))
        wrong = [text for text, tokens, ids in zip(texts, found, expected, strict=True) if tokens.ids != ids]
        assert not wrong, ascii(sorted(wrong, key=len)[:3])


def with_cache(source):
    ours = Tokenizer(source, NO_LIMIT)
    assert ours._word_cache
    return ours


def added_to(ours):
    return [token.content for _, token in sorted(ours._tokenizer.get_added_tokens_decoder().items())]


def asked_of_the_library(ours):
    asked, library = [], ours._word_cache._library
    ours._word_cache._library = lambda texts, specials: asked.extend(texts) or library(texts, specials)
    return asked


@pytest.mark.usefixtures("never_overdrawn")
@pytest.mark.parametrize(
    "name", [*MADE_UP, *REAL, *(pytest.param(name, marks=pytest.mark.long) for name in OTHER_REAL)]
)
def test_every_script_and_awkward_text_gets_the_librarys_ids(name):
    ours = with_cache(source_of(name))
    assert_agree(ours, [*SENTENCES, *map(around, of_every_script())])
    assert_agree(ours, awkward(1000, extra=added_to(ours)))
    for prompt in ("query: ", "Instruct: search\nQuery:", " \u0600"):
        assert_agree(ours, awkward(100, seed=1), prompt)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("never_overdrawn")
@pytest.mark.parametrize("name", [MINI_LM, MULTILINGUAL, "answerdotai/ModernBERT-base", "qwen_bpe"])
def test_every_code_point_gets_the_librarys_ids(name):
    ours = with_cache(source_of(name))
    for start in range(0, sys.maxunicode + 1, 0x1000):
        characters = map(chr, range(start, start + 0x1000))
        assert_agree(ours, [f"{each} a {each}\u0301 b{each}  {each}" for each in characters], times=1)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("never_overdrawn")
@pytest.mark.parametrize("name", [*REAL, *OTHER_REAL, "qwen_bpe"])
def test_many_awkward_texts_and_each_pair_in_ascii_get_the_librarys_ids(name):
    ours = with_cache(source_of(name))
    pairs = map("".join, itertools.product(map(chr, range(128)), repeat=2))
    assert_agree(ours, [f"{pair} {pair} it{pair} {pair}s" for pair in pairs])
    assert_agree(ours, awkward(50_000, seed=2, extra=added_to(ours)))


def random_configuration(rng):
    name = rng.choice(MADE_UP)
    flags = ("clean_text", "handle_chinese_chars", "strip_accents", "lowercase")
    bert = {"type": "BertNormalizer"} | {flag: rng.random() < 0.5 for flag in flags}
    steps = ["NFC", "NFD", "NFKC", "NFKD", "Lowercase"]
    steps += [bert, bert, "StripAccents"] if name in ("word_piece", "unigram") else []
    parts = {"normalizer": sequence(*rng.sample(steps, rng.randint(0, 2)))}
    if name == "unigram" and rng.random() < 0.5:
        parts["normalizer"] = sequence(*rng.choice([[], ["Lowercase"]]), precompiled())
    if name == "roberta_bpe":
        parts["pre_tokenizer"] = {"add_prefix_space": rng.random() < 0.5}
    if name == "word_piece":
        parts["model"] = {"max_input_chars_per_word": rng.choice([4, 100])}
    contents = [
        "Fox",
        "fo",
        "o.",
        "'s",
        "<x>",
        "1",
        "É",
        "你",
        "\u0301",
        "\n",
        "  ",
        " fox",
        "\n ",
        "the fox",
    ]
    added = [
        {"content": content} | {flag: rng.random() < 0.3 for flag in FLAGS}
        for content in rng.sample(contents, rng.randint(0, 2))
    ]
    source = changed(name, added=added, **parts)
    return dataclasses.replace(source, splits_special_tokens=rng.random() < 0.2)


@pytest.mark.usefixtures("never_overdrawn")
@pytest.mark.parametrize(
    "count", [60, pytest.param(2000, marks=[pytest.mark.long, pytest.mark.timeout(900)])]
)
def test_a_rule_is_right_without_the_help_of_the_probes(count):
    ruled = 0
    for seed in range(count):
        source = random_configuration(random.Random(seed))
        ours = Tokenizer(source, NO_LIMIT)
        if rule := word_rules.word_rule(ours._tokenizer):
            ruled += 1
            ours._word_cache = word_cache.WordCache(rule, ours._library_ids, source.specials_before)
            assert_agree(ours, awkward(250, seed, extra=[*added_to(ours)[-3:], "fox", "FOX", "é"]))
    assert count / 2 < ruled < count


METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
IN_THREES = {"type": "Split", "pattern": {"Regex": "..."}, "behavior": "Isolated", "invert": False}
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
PADDING = {
    "strategy": {"Fixed": 9},
    "direction": "Right",
    "pad_id": 0,
    "pad_type_id": 0,
    "pad_token": "[PAD]",
}
REPLACE = {"type": "Replace", "pattern": {"String": "old dog"}, "content": "cat"}
UNRULY = {
    "merges across spaces": ("gemma_bpe", {}),
    "no pre-tokenizer": ("word_piece", {"pre_tokenizer": None}),
    "a replacement": ("word_piece", {"normalizer": REPLACE}),
    "a nested replacement": ("word_piece", {"normalizer": sequence("NFC", sequence(REPLACE))}),
    "a prefix": ("word_piece", {"normalizer": {"type": "Prepend", "prepend": "a"}}),
    "the text twice": ("word_piece", {"post_processor": {"single": [TEXT, TEXT]}}),
    "padding": ("word_piece", {"padding": PADDING}),
    "truncation": (
        "word_piece",
        {"truncation": {"max_length": 900, "strategy": "LongestFirst", "stride": 0}},
    ),
    "a token of two words": ("word_piece", {"added": [{"content": "old dog"}]}),
    "a token normalized to two": ("word_piece", {"added": [{"content": "你好", "normalized": True}]}),
    "a marker for the first word": (
        "unigram",
        {
            "pre_tokenizer": sequence(
                "WhitespaceSplit", METASPACE | {"prepend_scheme": "first"}, of="pretokenizers"
            )
        },
    ),
    "spaces in pieces": ("unigram", {"pre_tokenizer": METASPACE | {"split": False}}),
    "dropout": ("roberta_bpe", {"model": {"dropout": 1e-9}}),
    "no pattern": ("roberta_bpe", {"pre_tokenizer": BYTES}),
    "another pattern": ("qwen_bpe", {"pre_tokenizer": sequence(IN_THREES, BYTES, of="pretokenizers")}),
    "deleted characters": ("roberta_bpe", {"normalizer": {"type": "StripAccents"}}),
    "a token of two words, in bytes": ("roberta_bpe", {"added": [{"content": "old dog"}]}),
    "a token that ends in a space": ("roberta_bpe", {"added": [{"content": "old "}]}),
    "rstrip": ("roberta_bpe", {"added": [{"content": "old", "rstrip": True}]}),
    "single_word": ("roberta_bpe", {"added": [{"content": " dog", "single_word": True}]}),
}


@pytest.mark.parametrize("case", UNRULY)
def test_a_tokenizer_that_may_look_across_a_space_is_left_to_the_library(case, caplog):
    name, changes = UNRULY[case]
    ours = Tokenizer(changed(name, **changes), NO_LIMIT)
    assert word_rules.word_rule(ours._tokenizer) is None
    assert_agree(ours, ["the old dog 你 好"])
    assert not caplog.text


def test_a_setting_from_a_later_library_is_left_to_it(monkeypatch):
    monkeypatch.setitem(word_rules._SETTINGS, "BertNormalizer", "clean_text strip_accents lowercase")
    assert Tokenizer(source_of("word_piece"), NO_LIMIT)._word_cache is None


def test_a_wrong_rule_is_caught_by_the_probes(monkeypatch):
    monkeypatch.setattr(word_rules, "_at_spaces", str.split)  # which also cuts at U+001F, a dropped character
    assert Tokenizer(source_of(MINI_LM), NO_LIMIT)._word_cache is None


def test_a_tokenizer_that_raises_on_a_probe_still_serves_other_texts():
    ours = Tokenizer(changed("word_piece", model={"unk_token": "absent"}), NO_LIMIT)
    assert ours._word_cache is None
    assert_agree(ours, ["the fox"])


@pytest.mark.parametrize("name", MADE_UP)
def test_the_library_is_asked_only_for_new_words_that_are_not_plain(name):
    ours = with_cache(source_of(name))
    asked = asked_of_the_library(ours)
    assert_agree(ours, ["The Lighthouse, née 1887", "The née"])
    assert [word.strip() for word in asked] == ["née"]


def test_a_caller_may_change_the_ids_that_it_is_given():
    ours = with_cache(source_of("word_piece"))
    for tokens in ours.encode(["", "fox", "née", "née"], [""] * 4):
        tokens.ids.clear()
    assert_agree(ours, ["", "fox", "née"])


def test_a_batch_gives_what_its_texts_give_alone_and_without_the_cache():
    ours, without = (Tokenizer(source_of("word_piece"), 12) for _ in range(2))
    without._word_cache = None
    texts = [*awkward(200), "a [SEP]", "a [", "SEP]", "fox " * 900 + "[SEP]", " " * 900 + "[SEP]"]
    prompts, prefixes = (random.Random(n).choices(["", "a: ", "[CLS] "], k=len(texts)) for n in range(2))
    alone = [
        without.encode([prefix + text], [prompt])[0]
        for text, prompt, prefix in zip(texts, prompts, prefixes, strict=True)
    ]
    assert ours.encode(texts, prompts, prefixes) == alone
    found = ours.encode(texts[-5:], ["[CLS] "] * 5)
    assert [tokens.has_special_token for tokens in found] == [True, False, False, False, True]
    assert [tokens.truncated for tokens in found] == [False, False, False, True, False]
    assert ours.encode([], []) == []
    with pytest.raises(ValueError, match="zip"):
        ours.encode(["a", "b"], [""])


@pytest.mark.usefixtures("never_overdrawn")
@pytest.mark.parametrize(
    ("alphabet", "length"),
    [(string.ascii_letters, 3), (string.ascii_letters, 24), ("🙂🦊", 64), ("🙂🦊", 200)],
    ids=["short", "plain", "wide", "long"],
)
def test_the_cache_stays_within_its_bytes(monkeypatch, alphabet, length):
    monkeypatch.setattr(word_cache, "_MAX_BYTES", most := 50_000)
    ours, rng = with_cache(source_of("roberta_bpe")), random.Random(0)
    sizes = []
    for words in [*[60 // length + 1] * 100, 30_000 // length]:
        assert_agree(ours, [" ".join("".join(rng.choices(alphabet, k=length)) for _ in range(words))])
        table = ours._word_cache._known
        parts = [table, *table, *table.values(), *itertools.chain(*table.values())]
        sizes.append(sum(map(sys.getsizeof, {id(part): part for part in parts}.values())))
    assert max(sizes) <= most
    assert length > 64 or sizes != sorted(sizes)  # it did fill up


def test_text_that_never_repeats_goes_to_the_library_whole_until_words_repeat_again(monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CREDIT", 100)
    ours, rng = with_cache(source_of("word_piece")), random.Random(0)
    asked = asked_of_the_library(ours)
    noise = [" ".join(f"é{rng.randrange(10**6)}" for _ in range(8)) for _ in range(1000)]
    for text in noise:
        ours.encode([text], [""])
    assert len(set(noise) & set(asked)) > 900
    for _ in range(100):
        asked.clear()
        assert_agree(ours, ["the quick brown fox and the old dog"])
    assert not asked


@pytest.mark.usefixtures("never_overdrawn")
def test_threads_share_a_cache_that_keeps_filling_up(monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_BYTES", 20_000)
    ours, texts = with_cache(source_of("word_piece")), awkward(300)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            batches = (random.Random(seed).sample(texts, 8) for seed in range(400))
            list(pool.map(functools.partial(assert_agree, ours), batches))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", [MINI_LM, MULTILINGUAL, *MADE_UP])
def test_token_starts_are_the_library_s_and_do_not_depend_on_what_is_cached(name, monkeypatch):
    monkeypatch.setattr("embedstream.model.token_starts._MAX_WORDS", 20)
    ours = with_cache(source_of(name))
    for text in [*SENTENCES, *word_cache._PROBES]:
        starts = ours.token_starts(text)
        assert ours.token_starts(text) == starts
        expected = [start for start, _ in ours._tokenizer.encode(text, add_special_tokens=False).offsets]
        for found, wanted in zip(starts, expected, strict=True):
            assert not text[min(found, wanted) : max(found, wanted)].strip(), ascii(text)
