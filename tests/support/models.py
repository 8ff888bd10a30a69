"""Builds tiny models with seeded random weights, each with the files and architecture of a real model."""

import json
import os
from functools import partial
from pathlib import Path

import pytest

from tests.support import model_tokenizers as tokenizers

WIDTH = 32
MAX_TOKENS = 128
QUERY_PROMPT = "query: "

# Weights far larger than transformers' default, or attention and positions would barely show in a vector.
_SMALL = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": WIDTH, "intermediate_size": 64}
_SPREAD = 0.2


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A tiny BERT with its tokenizer and probe vectors cached, so that no worker has to import torch."""
    return _warm(build_tiny_model(tmp_path_factory.mktemp("tiny-model")))


def _warm(folder):
    from embedstream.backends import load_backend
    from embedstream.config.settings import ModelSettings

    load_backend(
        ModelSettings(model=str(folder), device="cpu", cache_dir=os.environ["EMBEDSTREAM_CACHE_DIR"])
    )
    return folder


@pytest.fixture(scope="session")
def wider_model(tmp_path_factory):
    """A second model, with other weights than `tiny_model` and 48 dimensions."""
    folder = build_tiny_model(tmp_path_factory.mktemp("wider-model"), seed=1)
    return _warm(
        write_modules(folder, dense=[{"out_features": 48}], prompts={"query": "q: ", "document": ""})
    )


@pytest.fixture
def without_kernels(tmp_path, monkeypatch):
    """As if embedstream had been installed with no C compiler."""
    from embedstream.backends.native import build, kernels

    monkeypatch.setattr(build, "HERE", tmp_path)
    kernels.load_kernels.cache_clear()


def build_tiny_model(folder, seed=0):
    """Laid out as MiniLM: BERT, mean pooling, Normalize. 32 dimensions, 128 tokens and a `query` prompt.

    Digits and the letters of most words are a token each. Another `seed` gives another fingerprint.
    """
    save_transformer(folder, "bert", tokenizers.word_piece(), seed=seed, max_position_embeddings=512)
    return write_modules(folder, prompts={"query": QUERY_PROMPT, "document": ""})


def build_qwen3(folder, overflow=False, **saving):
    """Causal, grouped keys, bfloat16, last-token pooling, and no sentence_bert_config.json.

    With `overflow`, the first MLP takes the token `import` past the range of float16.
    """
    import torch

    tokenizer = tokenizers.qwen_bpe()
    shape = {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256}
    module = build_module("qwen3", tokenizer, **shape)
    if overflow:
        # Only `import` has the first feature, and one unit of the MLP squares and amplifies it.
        with torch.no_grad():
            embeddings, layer = module.embed_tokens.weight, module.layers[0]
            embeddings[:, 0] = 0
            embeddings[tokenizer.convert_tokens_to_ids("import"), 0] = 8
            layer.self_attn.o_proj.weight[0] = 0
            for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
                projection.weight[0] = 0
                projection.weight[0, 0] = 30
            layer.mlp.down_proj.weight[:, 0] *= 500
    module.to(torch.bfloat16).save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    prompts = {"query": "Instruct: search\nQuery:", "document": ""}
    return write_modules(folder, {"pooling_mode_lasttoken": True}, max_tokens=None, prompts=prompts)


def build_distiluse(folder):
    """Cased DistilBERT, mean pooling, Dense with Tanh down to 24, and no Normalize."""
    save_transformer(folder, "distilbert", tokenizers.word_piece(lower_case=False), hidden_dim=64)
    return write_modules(folder, dense=[{"out_features": 24}], normalize=False)


def build_arctic(folder):
    """GTE with the XLM-R vocabulary and CLS pooling. Its config names remote code that needs xformers."""
    save_transformer(folder, "gte", tokenizers.unigram(), max_position_embeddings=8192)
    remote = {"AutoConfig": "configuration_gte.GteConfig", "AutoModel": "modeling_gte.GteModel"}
    edit_json(Path(folder, "config.json"), auto_map=remote, use_memory_efficient_attention="true")
    for name in ("configuration_gte.py", "modeling_gte.py"):
        Path(folder, name).write_text("import xformers\n")
    return write_modules(folder, {"pooling_mode_cls_token": True}, prompts={"query": QUERY_PROMPT})


def build_granite(folder):
    """RoBERTa, whose 130 positions hold 128 tokens, with CLS pooling."""
    save_transformer(folder, "roberta", tokenizers.roberta_bpe(), max_position_embeddings=MAX_TOKENS + 2)
    return write_modules(folder, {"pooling_mode_cls_token": True})


def build_xlm_roberta(folder):
    save_transformer(folder, "xlm-roberta", tokenizers.unigram(), max_position_embeddings=MAX_TOKENS + 2)
    return write_modules(folder)


def build_modernbert(folder, **config):
    """Every other layer attends within a sliding window."""
    ids = {"cls_token_id": 0, "sep_token_id": 2, "bos_token_id": 0, "eos_token_id": 2}
    shape = {"local_attention": 16, "global_attn_every_n_layers": 2, "num_hidden_layers": 3}
    save_transformer(folder, "modernbert", tokenizers.roberta_bpe(), **shape, **ids, **config)
    return write_modules(folder)


def build_embedding_gemma(folder):
    """Gemma3 made bidirectional, with a sliding window and two Dense layers without bias."""
    shape = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 16}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "use_bidirectional_attention": True}
    save_transformer(folder, "gemma3_text", tokenizers.gemma_bpe(), **shape, **layers)
    linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    dense = [{"out_features": 64, **linear}, {"out_features": WIDTH, **linear}]
    return write_modules(folder, dense=dense, prompts={"query": QUERY_PROMPT})


def build_decoder(model_type, folder, **config):
    """Llama or a relative, with grouped keys. It pools the last token, or the mean if it is bidirectional."""
    tokenizer = tokenizers.gemma_bpe() if model_type == "gemma3_text" else tokenizers.qwen_bpe()
    shape = {"num_key_value_heads": 2, "max_position_embeddings": 256}
    save_transformer(folder, model_type, tokenizer, **shape | config)
    is_causal = config.get("is_causal", model_type != "eurobert")
    return write_modules(folder, {"pooling_mode_lasttoken": True} if is_causal else None)


def build_nomic(folder):
    save_transformer(folder, "nomic_bert", tokenizers.word_piece())
    return write_modules(folder, normalize=False)


def build_mpnet(folder):
    """Has no attention hook, so it runs padded."""
    save_transformer(folder, "mpnet", tokenizers.roberta_bpe(), max_position_embeddings=MAX_TOKENS + 2)
    return write_modules(folder)


def build_t5(folder):
    """The encoder of an encoder-decoder, as sentence-t5 and GTR are."""
    import torch
    import transformers

    tokenizer = tokenizers.unigram()
    config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=WIDTH, d_kv=8, d_ff=64, num_layers=2, num_heads=4, pad_token_id=1
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.T5EncoderModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return write_modules(folder)


def _scaled_rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0, **parameters}}


_BIASES = {"attention_bias": True, "mlp_bias": True}
_BIDIRECTIONAL = {"is_causal": False}
_LLAMA3_ROPE = _scaled_rope(
    "llama3", original_max_position_embeddings=64, low_freq_factor=1.0, high_freq_factor=4.0
)
_YARN = _scaled_rope("yarn", original_max_position_embeddings=64)
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
_GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 9, "sliding_window": 20, "sliding_window_pattern": 2}

LOOK_ALIKES = {
    "bert": build_tiny_model,
    "qwen3": build_qwen3,
    "distiluse": build_distiluse,
    "arctic": build_arctic,
    "granite": build_granite,
    "xlm-roberta": build_xlm_roberta,
    "modernbert": build_modernbert,
    "embedding-gemma": build_embedding_gemma,
    "nomic": build_nomic,
    "mpnet": build_mpnet,
    "t5": build_t5,
    # Between them, the rest have each optional bias, each kind of window and each kind of RoPE scaling.
    "modernbert-biases": partial(build_modernbert, **_BIASES, norm_bias=True, hidden_activation="silu"),
    "llama": partial(build_decoder, "llama", **_LLAMA3_ROPE),
    "llama-bidirectional": partial(build_decoder, "llama", **_BIDIRECTIONAL, **_BIASES),
    "mistral": partial(build_decoder, "mistral", sliding_window=20, **_scaled_rope("linear")),
    "mistral-bidirectional": partial(build_decoder, "mistral", **_BIDIRECTIONAL, sliding_window=20),
    "qwen2": partial(build_decoder, "qwen2", **_QWEN_WINDOW, **_YARN),
    "qwen2-bidirectional": partial(build_decoder, "qwen2", **_BIDIRECTIONAL, **_scaled_rope("dynamic")),
    "qwen3-bidirectional": partial(
        build_decoder, "qwen3", **_BIDIRECTIONAL, **_QWEN_WINDOW, head_dim=16, attention_bias=True
    ),
    "eurobert": partial(build_decoder, "eurobert", **_BIASES),
    "gemma3": partial(build_decoder, "gemma3_text", **_GEMMA, attention_bias=True),
    "gemma3-not-causal": partial(build_decoder, "gemma3_text", **_GEMMA, **_BIDIRECTIONAL),
}
NATIVE_LOOK_ALIKES = [name for name in LOOK_ALIKES if name != "t5"]


def build_module(model_type, tokenizer, seed=0, **config):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {**_SMALL, "vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    if model_type == "distilbert":
        del sizes["intermediate_size"]
    module = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | config)
    )
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            noise = torch.randn(parameter.shape, generator=random) * _SPREAD
            parameter.copy_(noise if parameter.ndim > 1 else parameter + noise / 4)
    return module.eval()


def save_transformer(folder, model_type, tokenizer, seed=0, **config):
    build_module(model_type, tokenizer, seed, **config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_modules(folder, pooling=None, dense=(), normalize=True, max_tokens=MAX_TOKENS, **model_options):
    """Write the sentence-transformers files, in their old form. `pooling` and `dense` hold their keys."""
    import numpy as np
    from safetensors.numpy import save_file

    folder = Path(folder)
    pooling = pooling or {"pooling_mode_mean_tokens": True}
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH, **pooling})
    random, width = np.random.default_rng(0), WIDTH
    for options in dense:
        path, outputs = f"{len(modules)}_Dense", options["out_features"]
        modules.append(("Dense", path))
        write_json(folder / path / "config.json", {"in_features": width, **options})
        shapes = {"linear.weight": (outputs, width)}
        if options.get("bias", True):
            shapes["linear.bias"] = (outputs,)
        if options.get("use_residual") and outputs != width:
            shapes["residual.weight"] = (outputs, width)
        weights = {
            name: random.normal(0, _SPREAD, shape).astype(np.float32) for name, shape in shapes.items()
        }
        save_file(weights, folder / path / "model.safetensors")
        width = outputs
    if normalize:
        modules.append(("Normalize", f"{len(modules)}_Normalize"))
    write_json(
        folder / "modules.json",
        [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules)
        ],
    )
    if max_tokens:
        write_json(
            folder / "sentence_bert_config.json", {"max_seq_length": max_tokens, "do_lower_case": False}
        )
    write_json(folder / "config_sentence_transformers.json", model_options)
    return folder


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)
