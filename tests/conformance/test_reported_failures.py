"""Failures that users of other embedding servers met, each on a look-alike of the model that failed."""

import sys

import numpy as np
import pytest

from embedstream import Embedder
from tests.conformance import reference
from tests.conformance.reference import AWKWARD_TEXTS, cosines, load_reference
from tests.support.models import build_qwen3


def test_qwen3_with_its_query_prompt_matches_the_reference(load, look_alike):
    folder = look_alike("qwen3")
    expected = load_reference(folder).encode(list(AWKWARD_TEXTS), prompt_name="query")
    load(folder).assert_gives(expected, prompt_name="query")


def test_distiluse_goes_through_its_dense_layer_and_stays_unnormalized(load, look_alike):
    folder = look_alike("distiluse")
    loaded = load(folder)
    loaded.assert_gives(load_reference(folder).encode(list(AWKWARD_TEXTS)))
    vectors = loaded.embed(AWKWARD_TEXTS)
    assert vectors.shape[1] == 24
    assert np.linalg.norm(vectors, axis=1).min() > 1.5


def test_arctic_loads_without_remote_code_or_xformers(load, look_alike):
    folder = look_alike("arctic")
    words = ["fox", "a", "hello"]
    load(folder).assert_gives(load_reference(folder).encode(words, prompt_name="query"), words, "query")
    assert not [
        name for name in sys.modules if "xformers" in name or name.endswith(f"{folder.name}.modeling_gte")
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_text_that_overflows_float16_is_rescued_and_its_neighbours_are_unharmed(tmp_path, device):
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    folder = build_qwen3(tmp_path, overflow=True)
    texts = ["the quick fox", "import", "hello world", "importance of a vector", "one two three"]

    unguarded = reference.load(folder, dtype="float16", device=device).embed(texts)
    assert np.isnan(unguarded).any(axis=1).tolist() == [False, True, False, True, False]

    with Embedder(folder, dtype="float16", device=device) as embedder:
        vectors = embedder.embed(texts)
    assert cosines(vectors, load_reference(folder).encode(texts)).min() >= 0.99
