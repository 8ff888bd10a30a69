"""An edit changes only the chunks around it."""

import itertools
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedstream.config.settings import ModelSettings
from embedstream.documents import anchors, chunker
from embedstream.documents.anchors import find_anchors
from embedstream.documents.markup import extract
from embedstream.model import Model

TEXTS = Path(anchors.__file__).parents[1] / "demo" / "texts.txt"
WORDS = TEXTS.read_text().lower().replace(".", "").replace("?", "").replace("!", "").split()
HAN = [chr(code) for code in range(0x4E00, 0x4F00)]


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(3, 9)))


# Each form gives one unit of a document, and the document's markup.
FORMS = {
    "sentences": (lambda rng: sentence(rng) + ". ", "none"),
    "words": (lambda rng: sentence(rng) + " ", "none"),
    "paragraphs": (lambda rng: sentence(rng) + ".\r\n\r\n", "none"),
    "chinese": (lambda rng: "".join(rng.choices(HAN, k=rng.randint(5, 20))) + "。", "none"),
    "headings": (lambda rng: "## " * (rng.random() < 0.05) + sentence(rng) + "\n\n", "markdown"),
    "code": (lambda rng: f"    {sentence(rng)}\n", "markdown"),
    "table": (lambda rng: f"<tr><td>{sentence(rng)}<td>{rng.random():.2}", "html"),
}


@pytest.fixture(scope="module")
def model(tiny_model):
    return Model(ModelSettings(model=str(tiny_model)))


def cut(model, units, markup, overlap=0, prefix=""):
    source = "<table>" * (markup == "html") + "".join(units)
    text, outline = (source, None) if markup == "none" else extract([source], markup)
    cutter = chunker.Chunker(model, ModelSettings(chunk_overlap=overlap))
    chunks = list(cutter.chunks(text, "", prefix, outline))
    assert (chunks[0].start, chunks[-1].end) == (0, len(text))
    assert all(a.start < b.start <= a.end < b.end for a, b in itertools.pairwise(chunks))
    assert max(len(chunk.tokens.ids) for chunk in chunks) <= model.max_tokens
    return [text[start:end] for start, end, _ in chunks]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("overlap", "prefix"), [(0, ""), (16, "the title\n\n")])
def test_an_insertion_or_a_new_word_changes_under_8_percent_of_a_long_document(model, form, overlap, prefix):
    (unit, markup), rng = FORMS[form], random.Random(1)
    units = [unit(rng) for _ in range(2000)]
    before = set(cut(model, units, markup, overlap, prefix))
    reworded = [*units[:700], units[700][:-3] + "fox" + units[700][-3:], *units[701:]]
    for edited in ([unit(rng) for _ in range(3)] + units, reworded):
        after = cut(model, edited, markup, overlap, prefix)
        assert 0 < sum(len(chunk) for chunk in after if chunk not in before) < 0.08 * sum(map(len, after))


@pytest.mark.parametrize("form", FORMS)
def test_anchors_add_few_chunks_and_no_scraps(model, monkeypatch, form):
    (unit, markup), rng = FORMS[form], random.Random(2)
    units = [unit(rng) for _ in range(600)]
    chunks = cut(model, units, markup)
    monkeypatch.setattr(chunker, "find_anchors", lambda *_: iter(()))
    assert len(chunks) < 1.2 * len(cut(model, units, markup))
    assert all(chunk.strip() for chunk in chunks)
    if form == "table":
        assert all(chunk.endswith("\n") for chunk in chunks[:-1])


@settings(max_examples=25)
@given(st.integers(0, 1000), st.integers(8, 40), st.sampled_from(["sentences", "words", "paragraphs"]))
def test_anchors_keep_their_spacing_across_windows(seed, tokens, form):
    rng = random.Random(seed)
    text = "".join(FORMS[form][0](rng) for _ in range(400))
    spacing = int(anchors.SPACING_CHUNKS * tokens * 4.5)
    edges = [0, *find_anchors(text, len(text), tokens, None), len(text)]
    assert all(spacing <= b - a < 3 * spacing for a, b in itertools.pairwise(edges))
    assert all(text[at - 1].isspace() for at in edges[1:-1])


def test_a_document_of_a_few_chunks_has_no_anchor():
    rng = random.Random(3)
    text = "".join(FORMS["paragraphs"][0](rng) for _ in range(400))[:5000]
    assert not list(find_anchors(text, len(text), 254, None))
