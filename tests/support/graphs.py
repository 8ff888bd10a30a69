"""Small ONNX graphs with one oddity each, beside the tiny model's tokenizer and no other weights."""

import json
import shutil

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.models import WIDTH

TEXTS = ("a", "The quick brown fox, and 12 lazy dogs.", "three more words")


class Sketch:
    """Its `rows` are each token's row of `table`: hidden states that a test can work out for itself."""

    def __init__(
        self, tiny_model, folder, shape=("texts", "tokens"), index=TensorProto.INT64, dtype=np.float32
    ):
        self.folder = shutil.copytree(
            tiny_model, folder / "model", ignore=shutil.ignore_patterns("*.safetensors")
        )
        size = json.loads((self.folder / "config.json").read_text())["vocab_size"]
        self.table = np.random.default_rng(0).normal(size=(size, WIDTH)).astype(dtype)
        self._nodes, self._weights, self._inputs, self._outputs = [], [], [], []
        self.ids, self.mask = (self.input(name, index, shape) for name in ("input_ids", "attention_mask"))
        self.rows = self.op("Gather", self.table, self.ids)

    def input(self, name, kind, shape):
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"value_{len(self._nodes)}_{index}" for index in range(outputs)]
        inputs = [each if isinstance(each, str) else self._weight(each) for each in inputs]
        self._nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def save(self, file="onnx/model.onnx", pooling_file=True, **outputs):
        kind = helper.np_dtype_to_tensor_dtype(self.table.dtype)
        nodes = self._nodes + [
            helper.make_node("Identity", [value], [name]) for name, value in outputs.items()
        ]
        described = [helper.make_tensor_value_info(name, kind, None) for name in outputs]
        graph = helper.make_graph(nodes, "sketch", self._inputs, described, self._weights)
        (self.folder / file).parent.mkdir(exist_ok=True)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8),
            self.folder / file,
        )
        if not pooling_file:
            (self.folder / "modules.json").unlink()
        return self.folder

    def mean_rows(self, loaded):
        """What mean pooling and normalizing make of `rows`, for TEXTS."""
        means = np.stack([self.table[each.ids].astype(np.float32).mean(0) for each in loaded.tokens(TEXTS)])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    def _weight(self, array):
        self._weights.append(numpy_helper.from_array(np.asarray(array), f"weight_{len(self._weights)}"))
        return self._weights[-1].name
