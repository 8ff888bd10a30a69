"""Describes a model as data: which operations each layer has, and the tensors that they use.

Each file in models/ builds such a description. One forward pass runs every model on the CPU
(native/c/forward.c), and one runs every model on a GPU (torch/fused/encoder.py).
"""

from dataclasses import dataclass, field
from enum import IntEnum

from embedstream.backends.families.errors import UnsupportedModel
from embedstream.model.weights import Tensor

# transformers' names for the two kinds of layer. Some models have a separate RoPE table for each kind.
FULL, SLIDING = "full_attention", "sliding_attention"


class Activation(IntEnum):
    """The values are those of the C enum in native/c/kernels.h."""

    GELU = 0
    GELU_TANH = 1
    RELU = 2
    SILU = 3


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    def split(self, count: int) -> list["Linear"]:
        """Splits a fused projection into `count` projections, each with an equal share of the outputs."""
        biases = self.bias.split(count) if self.bias else [None] * count
        return [Linear(weight, bias) for weight, bias in zip(self.weight.split(count), biases, strict=True)]


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    bias: Tensor | None
    epsilon: float
    subtracts_mean: bool  # true for a LayerNorm, and false for an RMSNorm
    gain_offset: float = 0  # a constant that is added to the stored gain


@dataclass(frozen=True)
class ResidualNorms:
    """The norms around attention or around the MLP.

    If `f` is the attention or the MLP, the hidden states become `on_sum(x + on_output(f(on_input(x))))`.
    """

    on_input: Norm | None = None
    on_output: Norm | None = None
    on_sum: Norm | None = None


@dataclass(frozen=True)
class Reach:
    """How many tokens before and after itself a token can attend to. None means all of them."""

    left: int | None = None
    right: int | None = None


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    norms: ResidualNorms
    # `query_norm` and `key_norm` are RMSNorms that are applied to each head, before RoPE.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rope: str | None = None  # FULL or SLIDING, which names the layer's RoPE table
    reach: Reach = field(default_factory=Reach)


@dataclass(frozen=True)
class Mlp:
    """Computes `down(activation(up(x)))`, or with a gate, `down(activation(gate(x)) * up(x))`."""

    up: Linear
    down: Linear
    norms: ResidualNorms
    gate: Linear | None = None


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: Mlp


@dataclass(frozen=True)
class Embeddings:
    words: Tensor
    positions: Tensor | None = None
    token_types: Tensor | None = None
    norm: Norm | None = None
    scale: float = 1  # multiplies the word embeddings
    # Some model families number positions from padding_id + 1, and do not count padding tokens. For those
    # families, this is the padding token's id. It is None for families that number positions from 0.
    padding_id: int | None = None


@dataclass(frozen=True)
class Transformer:
    embeddings: Embeddings
    layers: list[Layer]  # all of the same size
    head_size: int
    activation: Activation
    final_norm: Norm | None = None
    attention_scale: float | None = None  # multiplies the scores; the default is 1 / sqrt(head_size)
    relative_bias: Tensor | None = None  # MPNet's relative position bias, as [buckets, heads]
    # The longest text that the model can run. For a longer text, the model either has no position encodings,
    # or has encodings that would depend on the other texts in the batch.
    max_tokens: int | None = None

    def check_fits(self, tokens: int) -> None:
        if tokens > (self.max_tokens or tokens):
            raise UnsupportedModel(f"it has positions for {self.max_tokens} tokens, not {tokens}")

    @property
    def is_bert_family(self) -> bool:
        """Only BERT and its close relatives have a table of position embeddings. The others use RoPE."""
        return self.embeddings.positions is not None

    @property
    def vocab_size(self) -> int:
        return self.embeddings.words.shape[0]

    @property
    def width(self) -> int:
        return self.embeddings.words.shape[1]

    @property
    def n_heads(self) -> int:
        return self.layers[0].attention.query.weight.shape[0] // self.head_size

    @property
    def n_kv_heads(self) -> int:
        return self.layers[0].attention.key.weight.shape[0] // self.head_size

    @property
    def matmul_type(self) -> str | None:
        """The type in which the weights of every matmul are stored, or None if their types differ."""
        parts = [vars(part).values() for layer in self.layers for part in (layer.attention, layer.mlp)]
        types = {each.weight.dtype for fields in parts for each in fields if isinstance(each, Linear)}
        return types.pop() if len(types) == 1 else None

    @property
    def rope_names(self) -> list[str]:
        return sorted({name for layer in self.layers if (name := layer.attention.rope)})
