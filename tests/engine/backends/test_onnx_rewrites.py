"""Each rewrite of an export leaves its arithmetic as it was, and leaves alone what it does not understand."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, ShapeInferencePass

from embedstream.engine.backends.onnx_flatten import flatten_tokens
from embedstream.engine.backends.onnx_fuse import fuse_attention

WIDTH, HEADS = 8, 2


class Layer:
    """A graph under construction, from `tokens` of [texts, tokens, WIDTH]."""

    def __init__(self):
        self.tokens = ir.val("tokens", ir.DataType.FLOAT, ["texts", "length", WIDTH])
        self.graph = ir.Graph([self.tokens], [], nodes=[], opset_imports={"": 23}, name="layer")
        self._chance = np.random.default_rng(0)

    def op(self, kind, *inputs, **attributes):
        values = [each if isinstance(each, ir.Value) else self._constant(each) for each in inputs]
        self.graph.append(node := ir.node(kind, values, attributes))
        return node.outputs[0]

    def weights(self, *shape):
        return self._chance.normal(size=shape).astype(np.float32)

    def product(self, value):
        return self.op("MatMul", value, self.weights(WIDTH, WIDTH) / 3)

    def linear(self, value):
        return self.op("Add", self.product(value), self.weights(WIDTH))

    def attend(self, query, key, value):
        query, key, value = (self.op("Reshape", each, [0, 0, HEADS, 4]) for each in (query, key, value))
        query, value = (self.op("Transpose", each, perm=[0, 2, 1, 3]) for each in (query, value))
        scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 2, 3, 1]))
        mask = self.op("ReduceMean", scores, [1])
        shares = self.op("Softmax", self.op("Add", self.op("Mul", scores, np.float32(0.5)), mask))
        mixed = self.op("Transpose", self.op("MatMul", shares, value), perm=[0, 2, 1, 3])
        return self.op("Reshape", mixed, [0, 0, WIDTH])

    def rewritten(self, output, rewrite):
        """What `rewrite` returns, once the graph is seen to give the same before and after it."""
        output.dtype = ir.DataType.FLOAT
        self.graph.outputs.append(output)
        model = ShapeInferencePass()(ir.Model(self.graph, ir_version=10)).model
        samples = [self.weights(texts, length, WIDTH) for texts, length in [(1, 1), (3, 5), (5, 3), (8, 8)]]
        expected = _run(model, samples)
        answer = rewrite(model.graph)
        for found, wanted in zip(_run(RemoveUnusedNodesPass()(model).model, samples), expected, strict=True):
            assert found.shape == wanted.shape
            np.testing.assert_allclose(found, wanted, atol=1e-4)
        return answer

    def count(self, kind):
        return sum(node.op_type == kind for node in self.graph)

    def _constant(self, array):
        value = ir.val(f"weight_{len(self.graph.initializers)}", const_value=ir.tensor(np.asarray(array)))
        self.graph.register_initializer(value)
        return value


def _run(model, samples):
    session = onnxruntime.InferenceSession(ir.to_proto(NameFixPass()(model).model).SerializeToString())
    return [session.run(None, {"tokens": sample})[0] for sample in samples]


@pytest.fixture
def layer():
    return Layer()


def test_a_stretch_that_treats_tokens_alone_is_reshaped_only_at_its_ends(layer):
    inner = layer.linear(layer.op("Gelu", layer.linear(layer.tokens)))
    output = layer.op("LayerNormalization", layer.op("Add", inner, layer.tokens), layer.weights(WIDTH))
    assert layer.rewritten(output, flatten_tokens) == 7
    assert layer.count("Reshape") == 2


@pytest.mark.parametrize(
    "mix",
    [
        lambda layer, rows: layer.op("Sub", rows, layer.op("ReduceMean", rows, [1])),
        lambda layer, rows: layer.op("Sub", rows, layer.op("ReduceMean", rows, [0])),
        lambda layer, rows: layer.op("Mul", rows, layer.op("ReduceMean", rows, [0, 1], keepdims=0)),
        lambda layer, rows: layer.op("Add", rows, layer.weights(2, 1, 1, WIDTH)),
        lambda layer, rows: layer.op("MatMul", rows, layer.op("Transpose", rows, perm=[0, 2, 1])),
        lambda layer, rows: layer.op("MatMul", rows, layer.weights(WIDTH)),
        lambda layer, rows: layer.op("LayerNormalization", rows, layer.weights(WIDTH), axis=1),
        lambda layer, rows: layer.op("Softmax", rows, axis=1),
    ],
)
def test_what_reaches_across_tokens_or_texts_is_not_flattened(layer, mix):
    assert layer.rewritten(mix(layer, layer.product(layer.tokens)), flatten_tokens) == 1


def test_fused_attention_needs_no_bias_on_keys_or_values(layer):
    query, key, value = (layer.linear(layer.tokens) for _ in range(3))
    assert layer.rewritten(layer.linear(layer.attend(query, key, value)), fuse_attention) == 1
    (attention,) = (node for node in layer.graph if node.op_type == "Attention")
    assert [each.producer().op_type for each in attention.inputs[:3]] == ["Add", "MatMul", "MatMul"]


@pytest.mark.parametrize(
    "follow",
    [
        lambda layer, mixed: layer.product(mixed),
        lambda layer, mixed: layer.linear(layer.op("Tanh", mixed)),
        lambda layer, mixed: layer.op("Add", layer.linear(mixed), mixed),
        lambda layer, mixed: layer.op("Add", layer.product(mixed), layer.tokens),
    ],
)
def test_the_values_keep_their_bias_unless_one_biased_product_alone_follows(layer, follow):
    query, key, value = (layer.linear(layer.tokens) for _ in range(3))
    assert layer.rewritten(follow(layer, layer.attend(query, key, value)), fuse_attention) == 1
    (attention,) = (node for node in layer.graph if node.op_type == "Attention")
    assert attention.inputs[2] is value
