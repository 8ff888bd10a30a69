"""What transformers computes for a model: the probe texts' hidden states, and RoPE's frequencies.

The kernels are checked against the hidden states. We copy the frequencies from transformers instead of
computing them, because a difference in a frequency's last bit causes an error that grows with the position.
The probes are too short to reveal that error.

The hidden states and the frequencies are computed when a model is first used, and then cached.
"""

import importlib.metadata
import io
import json
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from embedstream.backends.families.description import Transformer
from embedstream.backends.families.errors import UnsupportedModel
from embedstream.backends.families.positions import Floats, Rope
from embedstream.engine.probes import PROBE_TEXTS
from embedstream.errors import EmbedstreamError, first_line
from embedstream.model import Model
from embedstream.model.cache import digest_of, read_checksummed, write_checksummed
from embedstream.model.tokenizer_source import Caller

log = logging.getLogger(__name__)

# Quantization error is largest in short texts, where pooling averages few tokens.
_SHORT_TEXTS = ("a", "?", "42", "of the", "OK.", "...", "Paris, 1889", "-- =")
# The longest probe has at least this many tokens. MPNet sorts the distance between two tokens into buckets,
# and this length is enough to reach the last bucket.
_LONG_PROBE_TOKENS = 160
# The longest probe exceeds any sliding window by this many tokens. If the kernels use a wrong window, they
# therefore fail the accuracy check.
TOKENS_PAST_WINDOW = 32
# These two limits bound the memory that transformers needs, which grows with the square of a text's length.
# Eager attention needs a square matrix for every head. SDPA, which we use for longer probes, needs only one
# square mask.
_MAX_EAGER_TOKENS, _MAX_WINDOW = 1024, 8192


@dataclass(frozen=True)
class Reference:
    texts: list[list[int]]
    # The states before pooling, as [tokens, hidden size], so that one cache entry serves any pooling setting.
    hidden: Floats
    ropes: dict[str, Rope]
    key: str  # a hash of everything that the reference depends on


def load_reference(model: Model, transformer: Transformer, call: Caller) -> Reference:
    texts, names = probe_texts(model, transformer), transformer.rope_names
    version = importlib.metadata.version("transformers")
    key = digest_of([model.weights_digest, json.dumps(model.config), texts, version])
    path = model.cache_dir / "probes" / f"{key[:32]}.npz"
    if (content := read_checksummed(path)) is None:
        log.info("Computing probe vectors of %s with transformers, to check the kernels against.", model.name)
        try:
            content = call(compute_reference, model.fetch_torch(), texts, names, transformer.matmul_type)
        except EmbedstreamError:
            raise
        except Exception as error:
            raise UnsupportedModel(
                f"transformers could not compute the reference for its accuracy check: {first_line(error)}"
            ) from None
        write_checksummed(path, content)
    arrays = np.load(io.BytesIO(content))
    ropes = {name: Rope(arrays[name], float(arrays[f"{name}_amplitude"])) for name in names}
    check_ropes(ropes, transformer)
    return Reference(texts, arrays["hidden"], ropes, key)


def compute_reference(
    folder: Path, texts: list[list[int]], rope_names: list[str], matmul_type: str | None
) -> bytes:
    """Runs each text alone through transformers, in float32."""
    import torch
    import transformers

    from embedstream.backends.families.widening import load_with_narrow_weights

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    attention = "eager" if max(map(len, texts)) <= _MAX_EAGER_TOKENS else "sdpa"
    load = partial(transformers.AutoModel.from_pretrained, folder, trust_remote_code=False, weights_only=True)
    module = load_with_narrow_weights(
        partial(load, dtype=torch.float32, attn_implementation=attention), matmul_type
    )
    module.config.use_cache = False
    with torch.no_grad():
        states = [module.eval()(torch.tensor([ids]), return_dict=True)[0][0] for ids in texts]
    arrays: dict[str, Any] = {"hidden": torch.cat(states).numpy()}
    for name, rope in read_ropes(module, rope_names).items():
        arrays[name], arrays[f"{name}_amplitude"] = rope.frequencies, rope.amplitude
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def read_ropes(module: Any, names: list[str]) -> dict[str, Rope]:
    """Returns the RoPE settings of transformers' module, which must be on the CPU."""
    ropes = {}
    for name in names:
        # If a model has a RoPE table for each type of layer, the attributes' names start with that type.
        prefix = "" if hasattr(module.rotary_emb, "inv_freq") else f"{name}_"
        frequencies = getattr(module.rotary_emb, f"{prefix}inv_freq").numpy()
        ropes[name] = Rope(frequencies, getattr(module.rotary_emb, f"{prefix}attention_scaling"))
    return ropes


def check_ropes(ropes: dict[str, Rope], transformer: Transformer) -> None:
    if any(rope.frequencies.shape != (transformer.head_size // 2,) for rope in ropes.values()):
        raise UnsupportedModel("its RoPE rotates only a part of each head")


def worst_run_error(errors_by_token: Floats) -> float:
    """Returns the highest median error of any run of TOKENS_PAST_WINDOW consecutive tokens."""
    runs = sliding_window_view(errors_by_token, min(TOKENS_PAST_WINDOW, len(errors_by_token)))
    return float(np.median(runs, axis=1).max())


def probe_texts(model: Model, transformer: Transformer) -> list[list[int]]:
    texts = [*PROBE_TEXTS, *_SHORT_TEXTS]
    probes = [tokens.ids for tokens in model.tokenizer.encode(texts, [""] * len(texts)) if tokens.ids]
    windows = [layer.attention.reach.left or 0 for layer in transformer.layers]
    # A window that covers the longest text has no effect, and so needs no probe.
    widest = max((window for window in windows if window + 1 < model.max_tokens), default=0)
    if widest > _MAX_WINDOW:
        raise UnsupportedModel(
            f"its sliding window is too wide to check, unless --max-tokens is at most {widest}"
        )
    length = min(max(_LONG_PROBE_TOKENS, widest + TOKENS_PAST_WINDOW), model.max_tokens)
    longest = probes.pop(probes.index(max(probes, key=len)))
    probes.append((longest * (length // len(longest) + 1))[:length])
    # A text can contain the padding token. Models such as RoBERTa do not count that token when they number
    # the positions, so we add a probe that checks this case.
    if (padding_id := transformer.embeddings.padding_id) is not None:
        probes.append([probes[0][0], padding_id, *probes[0][1:]][: model.max_tokens])
    return probes
