"""Runs what treats each token alone on a matrix of [all tokens, channels], and not [texts, tokens, channels].

Only on a matrix does ONNX Runtime add a bias as part of the product, which saves a pass over its result.
"""

import numpy as np
import onnx_ir as ir

_BY_ELEMENT = frozenset(["Add", "Sub", "Mul", "Div", "Gelu", "Relu", "Sigmoid", "Tanh", "Erf"])

_Leading = tuple[ir.SymbolicDim | int, ...]  # the sizes of a tensor's axes before the channels


def flatten_tokens(graph: ir.Graph) -> int:
    """Returns how many nodes it changed. Reshapes that nothing needs are left unused."""
    flattener, changed = _Flattener(graph), 0
    for node in list(graph):
        operands = _token_operands(node)
        # A product starts a flat stretch of the graph, and other operators only carry one on.
        if operands and (node.op_type == "MatMul" or any(each in flattener.flat for each in operands)):
            flattener.rewrite(node, operands)
            changed += 1
    return changed


class _Flattener:
    def __init__(self, graph: ir.Graph) -> None:
        self.flat: dict[ir.Value, ir.Value] = {}
        self._graph = graph
        self._targets: dict[_Leading | None, ir.Value] = {}

    def rewrite(self, node: ir.Node, operands: list[ir.Value]) -> None:
        target = self._target(operands[0], node)
        for index, value in enumerate(node.inputs):
            if value is not None and value in operands:
                if value not in self.flat:
                    rows = self._constant([-1, _channels(value)], node)
                    self.flat[value] = self._before(node, "Reshape", [value, rows])
                node.replace_input_with(index, self.flat[value])

        result, restored = node.outputs[0], ir.val(None)
        result.replace_all_uses_with(restored, replace_graph_outputs=True)
        self._graph.insert_after(node, ir.node("Reshape", [result, target], outputs=[restored]))
        restored.type, restored.shape, result.shape = result.type, result.shape, None
        if restored.is_graph_output():
            restored.name, result.name = result.name, restored.name
        self.flat[restored] = result

    def _target(self, value: ir.Value, node: ir.Node) -> ir.Value:
        """The shape [texts, tokens, -1], computed once for all tensors that have it."""
        leading = _leading(value)
        if leading not in self._targets:
            sizes = self._before(node, "Shape", [value], end=-1)
            self._targets[leading] = self._before(node, "Concat", [sizes, self._constant([-1], node)], axis=0)
        return self._targets[leading]

    def _constant(self, sizes: list[int], node: ir.Node) -> ir.Value:
        return self._before(node, "Constant", [], value=ir.tensor(np.array(sizes, np.int64)))

    def _before(
        self, node: ir.Node, op_type: str, inputs: list[ir.Value], **attributes: int | ir.TensorProtocol
    ) -> ir.Value:
        added = ir.node(op_type, inputs, attributes)
        self._graph.insert_before(node, added)
        return added.outputs[0]


def _token_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that hold a row for each token; none, if the node may let one token reach another."""
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or len(node.outputs) != 1 or not inputs:
        return []
    if node.op_type == "MatMul":
        operands, weight_axes = inputs[:1], 2
        if len(inputs[1].shape or ()) != weight_axes:
            return []
    elif node.op_type == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1:
        operands, weight_axes = inputs[:1], 1
    elif node.op_type in _BY_ELEMENT:
        operands, weight_axes = [value for value in inputs if value.const_value is None], 1
    else:
        return []
    weights = [value.const_value for value in inputs if value not in operands]
    if any(weight is None or len(weight.shape) > weight_axes for weight in weights):
        return []
    shapes = {_leading(value) for value in operands}
    return operands if len(shapes) == 1 and None not in shapes else []


def _leading(value: ir.Value) -> _Leading | None:
    """None unless the tensor has three axes, each of a size that is known or at least has a name."""
    sizes = tuple(value.shape or ())
    if len(sizes) != 3 or not isinstance(sizes[-1], int):
        return None
    unnamed = any(isinstance(size, ir.SymbolicDim) and size.value is None for size in sizes)
    return None if unnamed else sizes[:-1]


def _channels(value: ir.Value) -> int:
    assert value.shape is not None
    channels = value.shape[-1]
    assert isinstance(channels, int)
    return channels
