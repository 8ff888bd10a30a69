"""The reference of a 16-bit model is computed in float32, without holding its weights in float32."""

from functools import partial

import pytest
import torch
import transformers

from embedstream.backends.families.widening import load_with_narrow_weights
from tests.support.models import build_embedding_gemma, build_modernbert, build_qwen3


@pytest.mark.parametrize("build", [build_qwen3, build_embedding_gemma, build_modernbert])
@pytest.mark.parametrize(("name", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)])
def test_the_weights_stay_in_16_bits_and_the_states_equal_those_in_float32(tmp_path, build, name, dtype):
    build(tmp_path / "wide")
    transformers.AutoModel.from_pretrained(tmp_path / "wide", dtype=dtype).save_pretrained(
        tmp_path / "narrow"
    )
    load = partial(transformers.AutoModel.from_pretrained, tmp_path / "narrow", dtype=torch.float32)
    widening, plain = load_with_narrow_weights(load, name), load()

    linears = [each for each in widening.modules() if isinstance(each, torch.nn.Linear)]
    assert {each.parametrizations.weight.original.dtype for each in linears} == {dtype}
    assert {each.dtype for each in plain.parameters()} == {torch.float32}
    ids = torch.arange(5, 25)[None]
    assert torch.equal(widening(ids).last_hidden_state, plain(ids).last_hidden_state)
