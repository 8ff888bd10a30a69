"""Replaces spelt-out attention with ONNX's own Attention operator, which needs no transposes.

Only this exact arithmetic is replaced; anything else, such as rotary positions, stays as it is:

    merge(softmax(split(q) @ split(k)^T * scale + terms) @ split(v))

Two biases go with it. The keys' adds the same to all of a query's scores, which softmax ignores. The
values' comes through a weighted mean unchanged, so it joins the bias of the product that follows.
"""

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_HEADS_FIRST = [0, 2, 1, 3]  # [texts, tokens, heads, size] <-> [texts, heads, tokens, size]
_KEYS_LAST = [0, 2, 3, 1]


class _NoMatch(Exception):
    pass


@dataclass
class _Attention:
    query: ir.Value  # [texts, tokens, heads * size], as are the next two
    key: ir.Value
    value: ir.Value
    terms: list[ir.Value]  # added to the scores: the mask, and perhaps a position bias
    scale: float
    heads: int
    last: ir.Node


def fuse_attention(graph: ir.Graph) -> int:
    """Returns how many were replaced. The old nodes are left unused."""
    fused = 0
    sums: dict[tuple[ir.Value, ir.Value], ir.Value] = {}  # layers share their terms
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        try:
            found = _match(softmax)
        except _NoMatch:
            continue
        mask, *others = found.terms
        for term in others:
            if (mask, term) not in sums:
                add = ir.node("Add", [mask, term])
                graph.insert_before(found.last, add)
                sums[mask, term] = add.outputs[0]
            mask = sums[mask, term]
        with contextlib.suppress(_NoMatch):
            found.key, _ = _before_bias(found.key)
        with contextlib.suppress(_NoMatch):
            found.value = _move_value_bias(graph, found)
        attention = ir.node(
            "Attention",
            [found.query, found.key, found.value, mask],
            {"q_num_heads": found.heads, "kv_num_heads": found.heads, "scale": found.scale},
        )
        graph.insert_before(found.last, attention)
        old, new = found.last.outputs[0], attention.outputs[0]
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new)
        fused += 1
    return fused


def _match(softmax: ir.Node) -> _Attention:
    _require(softmax.attributes.get_int("axis", -1) in (-1, 3))
    step, terms, scale = _producer(softmax.inputs[0]), [], 1.0
    while step.op_type == "Add":
        terms.append(_value(step.inputs[1]))
        step = _producer(step.inputs[0])
    if step.op_type in ("Mul", "Div"):
        factor = _value(step.inputs[1]).const_value
        if factor is None or factor.size != 1:
            raise _NoMatch
        scale = factor.numpy().item() ** (1 if step.op_type == "Mul" else -1)
        step = _producer(step.inputs[0])
    _require(step.op_type == "MatMul" and bool(terms))

    weighted = _only_user(softmax, "MatMul")
    _require(weighted.inputs[0] is softmax.outputs[0])
    transposed = _only_user(weighted, "Transpose")
    _require(_permutation(transposed) == _HEADS_FIRST)
    last = _only_user(transposed, "Reshape")
    _require(len(last.outputs[0].shape or ()) == 3)

    query, heads = _before_split(step.inputs[0], _HEADS_FIRST)
    key, key_heads = _before_split(step.inputs[1], _KEYS_LAST)
    value, value_heads = _before_split(weighted.inputs[1], _HEADS_FIRST)
    _require(heads == key_heads == value_heads)
    return _Attention(query, key, value, terms, scale, heads, last)


def _move_value_bias(graph: ir.Graph, found: _Attention) -> ir.Value:
    """The values without their bias."""
    value, bias = _before_bias(found.value)
    product = _only_user(found.last, "MatMul")
    addition = _only_user(product, "Add")
    _, next_bias = _before_bias(addition.outputs[0])
    moved = next_bias + bias @ _constant(product.inputs[1], axes=2)
    name = f"{addition.outputs[0].name}_bias"
    graph.register_initializer(joined := ir.val(name, const_value=ir.tensor(moved, name=name)))
    addition.replace_input_with(1, joined)
    return value


def _before_bias(biased: ir.Value) -> tuple[ir.Value, Floats]:
    """A product's result as it was before a bias was added, and that bias."""
    addition = _producer(biased)
    _require(addition.op_type == "Add" and _producer(addition.inputs[0]).op_type == "MatMul")
    return _value(addition.inputs[0]), _constant(addition.inputs[1], axes=1)


def _constant(value: ir.Value | None, axes: int) -> Floats:
    tensor = _value(value).const_value
    if tensor is None or len(tensor.shape) != axes or 1 in tensor.shape:
        raise _NoMatch
    return tensor.numpy()


def _before_split(split: ir.Value | None, permutation: list[int]) -> tuple[ir.Value, int]:
    """The tensor as it was before it was split into heads, and how many heads those are."""
    step, order = _producer(split), [0, 1, 2, 3]
    while step.op_type == "Transpose":
        order = [_permutation(step)[axis] for axis in order]
        step = _producer(step.inputs[0])
    _require(step.op_type == "Reshape" and order == permutation)
    whole = _value(step.inputs[0])
    before, after = list(whole.shape or ()), list(step.outputs[0].shape or ())
    _require(len(before) == 3 and len(after) == 4)
    width, heads, size = before[2], after[2], after[3]
    if not isinstance(width, int) or not isinstance(size, int):
        raise _NoMatch
    _require(not isinstance(heads, int) or heads * size == width)
    return whole, width // size


def _permutation(transpose: ir.Node) -> list[int]:
    permutation = list(transpose.attributes.get_ints("perm", ()))
    _require(len(permutation) == 4)
    return permutation


def _only_user(node: ir.Node, op_type: str) -> ir.Node:
    users = node.outputs[0].consumers()
    _require(len(users) == 1 and users[0].op_type == op_type)
    return users[0]


def _producer(value: ir.Value | None) -> ir.Node:
    node = _value(value).producer()
    if node is None:
        raise _NoMatch
    return node


def _value(value: ir.Value | None) -> ir.Value:
    if value is None:
        raise _NoMatch
    return value


def _require(condition: bool) -> None:
    if not condition:
        raise _NoMatch
