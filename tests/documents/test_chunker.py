import functools
import itertools
import tracemalloc
from types import SimpleNamespace

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from embedstream.config.settings import ModelSettings
from embedstream.documents.boundaries import best_end
from embedstream.documents.chunker import Chunker
from embedstream.documents.markup import extract
from embedstream.documents.prefixes import fit_prefix
from embedstream.errors import BadMessage, Reason, SettingsError
from embedstream.model import Model
from tests.support import models

FAMILIES = {
    "WordPiece": models.build_tiny_model,
    "SentencePiece": models.build_xlm_roberta,
    "byte-level": models.build_qwen3,
}
FAMILY = "👨‍👩‍👧"
PARTS = [
    *["the", "quick", "fox", "Über", "e\u0301", "привет", "你好世界", "नमस्ते", "x" * 150, "12.5", "[SEP]"],
    *[" ", " ", " ", "  ", "\n", "\r\n", "\n\n", ". ", "。", "\t", "\x00", "\u200b", " " * 700],
    *[FAMILY, "🇳🇿", "👍🏽"],
]
documents = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), min_size=1, max_size=80).map("".join)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(family):
        FAMILIES[family](folder := tmp_path_factory.mktemp("model"))
        return Model(ModelSettings(model=str(folder)))

    return load


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, load):
    return load(request.param)


def cut(model, text, tokens, overlap=0, prompt=""):
    return list(
        Chunker(model, ModelSettings(chunk_tokens=tokens, chunk_overlap=overlap)).chunks(text, prompt)
    )


def texts(model, text, *arguments, **options):
    return [text[start:end] for start, end, _ in cut(model, text, *arguments, **options)]


@settings(max_examples=150)
@given(
    documents.filter(bool), st.integers(20, 128), st.sampled_from([0, 0, 1, 7]), st.sampled_from(["", "q: "])
)
def test_chunks_cover_the_document_and_each_fits_whole(model, text, tokens, overlap, prompt):
    chunks = cut(model, text, tokens, overlap, prompt)
    assert (chunks[0].start, chunks[-1].end) == (0, len(text))
    for before, after in itertools.pairwise(chunks):
        assert before.start < after.start <= before.end < after.end
        assert overlap or after.start == before.end
    for start, end, encoded in chunks:
        assert len(encoded.ids) <= tokens
        assert not encoded.truncated
        assert encoded == model.tokenizer.encode([text[start:end]], [prompt])[0]


@given(
    st.lists(
        st.sampled_from(["e\u0301", "a", " \u0301", "न\u093f", FAMILY, "🇳🇿", "👍🏽", "\r\n", "好"]),
        min_size=1,
    )
)
def test_no_character_is_cut_in_two(model, characters):
    text = "".join(characters) * 6
    edges = {0} | {match.end() for match in regex.finditer(r"\X", text)}
    for overlap in (0, 5):
        assert {edge for chunk in cut(model, text, 32, overlap) for edge in chunk[:2]} <= edges


def test_a_long_run_of_flags_is_cut_between_flags(model):
    assert {len(chunk) % 2 for chunk in texts(model, "🇳🇿" * 10_000, 127, overlap=9)} == {0}


def test_a_character_larger_than_a_chunk_is_cut_between_its_code_points(load):
    chunks = texts(load("byte-level"), FAMILY * 2, 8)
    assert len(chunks) > 2
    assert "".join(chunks) == FAMILY * 2


@pytest.mark.parametrize(
    "unit",
    [
        "The fox is quick. It is new. The dog is not.\n\n",
        "the fox is not the dog. ",
        "one two three\n",
        "fox ",
    ],
    ids=["paragraph", "sentence", "line", "word"],
)
def test_cuts_fall_on_the_best_available_boundary(model, unit):
    chunks = texts(model, unit * 200, 64)
    assert len(chunks) > 2
    for chunk in chunks:
        assert chunk.split() == unit.split() * (len(chunk.split()) // len(unit.split()))


def test_chunks_are_well_filled(model):
    chunks = cut(model, "the quick fox is not a dog " * 200, 64)
    assert min(len(chunk.tokens.ids) for chunk in chunks[:-1]) > 56


def test_a_text_that_just_fits_is_one_chunk(model):
    text = "the fox. " * 10
    size = len(model.tokenizer.encode([text], [""])[0].ids)
    assert (len(cut(model, text, size)), len(cut(model, text, size - 1))) == (1, 2)


def test_no_chunk_is_only_the_white_space_at_the_end(model):
    for words in range(25, 35):
        assert all(chunk.strip() for chunk in texts(model, "the " * words + "\n\n", 32))


def test_a_long_stretch_with_no_tokens_gets_no_chunk_of_its_own(load):
    for gap in (" " * size for size in (*range(885, 905), 50_000)):
        chunks = texts(load("WordPiece"), f"{gap}first{gap}second{gap}", 16)
        assert [chunk.strip() for chunk in chunks] in (["first", "second"], [f"first{gap}second"])


def test_overlap_repeats_whole_words_up_to_the_number_asked_for(model):
    text = "the quick brown fox is not a dog " * 40
    for before, after in itertools.pairwise(cut(model, text, 32, overlap=8)):
        assert text[after.start - 1] == " "
        assert 4 <= len(text[after.start : before.end].split()) <= 8


@pytest.mark.parametrize("unit", ["the fox. ", "x", "好", " ", "\u0301", "🇳"], ids=ascii)
def test_work_and_memory_for_each_step_do_not_grow_with_the_document(model, unit):
    sizes = []
    tokenizer = SimpleNamespace(
        token_starts=lambda text: sizes.append(len(text)) or model.tokenizer.token_starts(text),
        encode=lambda texts, prompts: sizes.append(len(texts[0])) or model.tokenizer.encode(texts, prompts),
    )
    spied = SimpleNamespace(tokenizer=tokenizer, max_tokens=128, prompt_for=model.prompt_for)
    text = (unit * 40_000)[:40_000] + " end"
    chunks = Chunker(spied, ModelSettings()).chunks(text, "")
    assert max(chunk.end for chunk in chunks) == len(text)
    assert sum(sizes) < 6 * len(text)
    assert max(sizes) < 10_000


@pytest.mark.parametrize("unit", [" ", "\x00\n"], ids=ascii)
def test_a_stretch_with_no_tokens_is_not_tokenized_to_its_end(load, monkeypatch, unit):
    model, sizes = load("WordPiece"), []
    starts = model.tokenizer.token_starts
    monkeypatch.setattr(model.tokenizer, "token_starts", lambda text: sizes.append(len(text)) or starts(text))
    gap = unit * 1_000_000
    chunks = cut(model, f"first {gap} second {gap}", 16)
    assert [chunk.tokens for chunk in chunks] == model.tokenizer.encode(["first", "second"], ["", ""])
    assert chunks[-1].end == 2 * len(gap) + 14
    assert sum(sizes) < 20_000


def test_the_first_chunks_of_the_largest_document_need_no_copy_of_it(model):
    chunks = Chunker(model, ModelSettings()).chunks("好" * (8 << 20), "")
    tracemalloc.start()
    try:
        assert len(list(itertools.islice(chunks, 5))) == 5
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"chunk_tokens": 129}, "128 or fewer"),
        ({"chunk_tokens": 64, "chunk_overlap": 33}, "32 or fewer"),
        ({"chunk_tokens": 5}, "--chunk-tokens to 6 or more"),
    ],
)
def test_chunk_settings_that_the_model_cannot_meet_are_refused(load, flags, complaint):
    with pytest.raises(SettingsError, match=complaint):
        Chunker(load("WordPiece"), ModelSettings(**flags))


def test_a_prompt_that_leaves_too_few_tokens_is_refused(load, tiny_model):
    crowding = "the " * 14
    with pytest.raises(SettingsError, match="take 16 of"):
        Chunker(Model(ModelSettings(model=str(tiny_model), prompt=crowding)), ModelSettings(chunk_tokens=16))
    with pytest.raises(BadMessage) as raised:
        cut(load("WordPiece"), "a text", 16, prompt=crowding)
    assert raised.value.reason is Reason.TOO_LONG


def _block(kind, size):
    return {
        "heading": "#" * (1 + size % 3) + " the fox" + " is" * (size % 4),
        "paragraph": "The fox is quick. " * size,
        "code": "```\n" + "  the dog. is not\n\n" * size + "```",
        "table": "|the|fox|\n|-|-|\n" + "|It is new. It is not.|the dog|\n" * size,
        "list": "- the fox\n  - the dog\n" * size,
    }[kind]


blocks = st.builds(
    _block, st.sampled_from(["heading", "heading", "paragraph", "code", "table", "list"]), st.integers(1, 14)
)


@given(
    st.lists(blocks, min_size=1, max_size=14), st.integers(60, 128), st.sampled_from([0, 0, 9]), st.booleans()
)
def test_headings_stay_with_what_follows_and_code_and_rows_stay_whole_where_they_fit(
    model, blocks, tokens, overlap, prefixed
):
    text, outline = extract(["\n\n".join(blocks)], "markdown")
    prefix = "the dog\n\n" * prefixed
    chunker = Chunker(model, ModelSettings(chunk_tokens=tokens, chunk_overlap=overlap))
    chunks = list(chunker.chunks(text, "", prefix, outline))

    def fits(start, end):
        [encoded] = model.tokenizer.encode([prefix + text[start:end]], [""])
        return not encoded.truncated and len(encoded.ids) <= tokens

    assert (chunks[0].start, chunks[-1].end) == (0, len(text))
    assert all(a.start < b.start <= a.end < b.end for a, b in itertools.pairwise(chunks))
    for start, end, encoded in chunks:
        assert fits(start, end)
        assert encoded == model.tokenizer.encode([text[start:end]], [""], [prefix])[0]
    repeated = [(b.start, a.end) for a, b in itertools.pairwise(chunks) if b.start < a.end]
    for span in outline.spans:
        assert not [start for start, end in repeated if start < span.end and span.start < end]
        held = span.end if span.end > span.body else min(span.body + len("The"), len(text))
        if fits(span.start, held + len(" fox") * (held > span.end)):
            assert not [end for _, end, _ in chunks if span.start < end < max(span.end, held)]


def test_a_chunk_ends_before_a_heading_rather_than_at_a_later_paragraph(load):
    source = "The fox is quick. " * 4 + "\n\n## The dog\n\nIt is new.\n\n" + "It is not. " * 8
    text, outline = extract([source], "markdown")
    chunker = Chunker(load("WordPiece"), ModelSettings(chunk_tokens=40))
    assert next(chunker.chunks(text, "", "", outline)).end == text.index("The dog")


def test_a_row_that_holds_code_stays_whole(load):
    row = "<tr><td>the fox<td><pre>is not</pre><td>the dog. It is new"
    text, outline = extract(["<table>" + row * 20], "html")
    chunks = Chunker(load("WordPiece"), ModelSettings(chunk_tokens=40)).chunks(text, "", "", outline)
    lines = {line for start, end, _ in chunks for line in text[start:end].splitlines()}
    assert lines == {"the fox | is not | the dog. It is new"}


def test_code_that_no_chunk_can_hold_is_cut_between_lines(load):
    text, outline = extract(["```\n" + "the fox. is not the dog\n" * 40 + "```"], "markdown")
    chunks = Chunker(load("WordPiece"), ModelSettings(chunk_tokens=40)).chunks(text, "", "", outline)
    assert {text[start : start + 8] for start, _, _ in chunks} == {"the fox."}


@given(documents, st.integers(4, 120), st.sampled_from(["", "q: "]), st.sampled_from([1, 1, 3000]))
def test_a_prefix_of_any_length_takes_at_most_half_of_the_capacity(model, title, tokens, prompt, repeats):
    prefix = fit_prefix(model.tokenizer, title * repeats, prompt, tokens)
    bare, prefixed = (len(each.ids) for each in model.tokenizer.encode(["", prefix], [prompt] * 2))
    assert (title * repeats).lstrip().startswith(prefix.removesuffix("\n\n"))
    assert prefixed - bare <= max(0, tokens - bare) // 2


def test_a_prefix_that_fits_is_kept_whole(model):
    assert fit_prefix(model.tokenizer, " The quick fox\n", "", 100) == "The quick fox\n\n"


@pytest.mark.parametrize("end", ["។ ", "។", "။", "፧ ", "॥ ", "．", "‼ ", "。", "… "])
def test_a_sentence_ends_at_any_of_unicode_s_sentence_terminals(end):
    text = f"one two three four{end}five ３．１４ six seven"
    assert text[: best_end(text, 0, 0, len(text) - 2)] == f"one two three four{end}"
