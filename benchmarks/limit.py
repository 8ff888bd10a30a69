"""The fastest that float32 could be: the model's unpadded operations at the machine's matrix-product rate."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

_SIDE = 2048
_REPEATS = 3
_BLOCK_ROWS, _BLOCK_SIDE = 256, 512  # a product that stays in a core's cache


def operations(model, texts):
    """Multiplications and additions in a BERT-like encoder's products, those of attention included."""
    config = model.config
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    weights = 4 * width * width + 2 * width * config["intermediate_size"]
    lengths = np.array([len(tokens.ids) for tokens in model.tokenizer.encode(texts, [""] * len(texts))])
    return float(layers * (2 * weights * lengths + 4 * width * lengths**2).sum())


class ProductRate:
    """Operations a second on all cores, in whichever library and shape is fastest on this machine."""

    def __init__(self, cores):
        torch.set_num_threads(cores)
        left, right = np.random.default_rng(0).random((2, _SIDE, _SIDE), np.float32)
        session, pool = _product_session(right), ThreadPoolExecutor(cores)
        rows = np.array_split(left, cores)
        block = left[:_BLOCK_ROWS, :_BLOCK_SIDE].copy()
        block_session = _product_session(right[:_BLOCK_SIDE, :_BLOCK_SIDE].copy())
        blocks = range(_SIDE**3 // (_BLOCK_ROWS * _BLOCK_SIDE**2))  # as many operations as the large one

        def multiply_block(_):
            block_session.run(None, {"left": block})

        self._products = {
            "ONNX Runtime, in cache": lambda: list(pool.map(multiply_block, blocks)),
            "NumPy": lambda: left @ right,
            "torch": lambda: torch.from_numpy(left) @ torch.from_numpy(right),
            "ONNX Runtime": lambda: list(pool.map(lambda part: session.run(None, {"left": part}), rows)),
        }
        self.library = max(self._products, key=lambda name: max(self._measure(name) for _ in range(2)))

    def measure(self):
        return self._measure(self.library)

    def _measure(self, library):
        product = self._products[library]
        product()
        started = time.perf_counter()
        for _ in range(_REPEATS):
            product()
        seconds = time.perf_counter() - started
        time.sleep(0.15)  # a library's threads spin for a while
        return _REPEATS * 2 * _SIDE**3 / seconds


def _product_session(matrix):
    left = ir.val("left", ir.DataType.FLOAT, ["rows", len(matrix)])
    right = ir.val("right", const_value=ir.tensor(matrix))
    node = ir.node("MatMul", [left, right], outputs=[ir.val("product", ir.DataType.FLOAT)])
    graph = ir.Graph(
        [left], node.outputs, nodes=[node], initializers=[right], opset_imports={"": 13}, name="g"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString(), options
    )
