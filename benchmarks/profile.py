"""Where the cores' time goes on the mix: by thread in the whole worker, and by operator in a forward pass."""

import contextlib
import json
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.workers import WholeWorker
from embedstream.engine.backends import load_backend, onnx_session
from embedstream.engine.batcher import Batcher
from embedstream.engine.pieces import Piece
from embedstream.settings import ModelSettings

_TEXTS = 600
_PROFILED_TEXTS = 400
_OTHER = "other operators"
_GROUPS = {
    "products with weights": ("MatMul", "Gemm", "MatMulIntegerToFloat"),
    "attention": ("Attention",),
    "GELU, normalizing and sums": ("Gelu", "LayerNormalization", "Add"),
    "scaling activations": ("QuantizeLinear", "ReduceMax", "ReduceMin", "Max", "Mul", "ConstantOfShape"),
}


def measure(bench):
    texts, results = bench.corpus["mixed"], {}
    for dtype in ("float32", "int8"):
        threads = _by_thread(bench, dtype, texts[: bench.scaled(_TEXTS)])
        results[dtype] = {
            "threads": threads,
            "operators": _by_operator(bench, dtype, texts[:_PROFILED_TEXTS]),
        }
        bench.say(f"Profile, {dtype}: {results[dtype]}")
    return results


def _by_thread(bench, dtype, texts):
    """Shares of all cores. The lanes are the busiest threads, one for each core."""
    with contextlib.closing(WholeWorker(bench.redis, bench.models[0], "--dtype", dtype)) as worker:
        before = _thread_seconds(worker.process.pid)
        core_seconds = worker.embed(texts)[0] * bench.cores
        spent = sorted((_thread_seconds(worker.process.pid) - before).values(), reverse=True)
    return {
        "lanes": sum(spent[: bench.cores]) / core_seconds,
        "tokenizer and event loop": sum(spent[bench.cores :]) / core_seconds,
        "brokers, benchmark and idle": 1 - sum(spent) / core_seconds,
    }


def _thread_seconds(pid):
    return Counter({each.id: each.user_time + each.system_time for each in psutil.Process(pid).threads()})


def _by_operator(bench, dtype, texts):
    """Shares of the operators' time, from ONNX Runtime's own profiler."""
    usual_options = onnx_session._options
    with tempfile.TemporaryDirectory() as folder:

        def profiling_options(plain, threads):
            options = usual_options(plain, threads)
            options.enable_profiling, options.profile_file_prefix = not plain, f"{folder}/profile"
            return options

        with mock.patch.object(onnx_session, "_options", profiling_options):
            model, backend, _ = load_backend(ModelSettings(model=bench.models[0], dtype=dtype, device="cpu"))
        batcher = Batcher(backend.default_batch_tokens, backend.pads)
        encoded = model.tokenizer.encode(texts, [model.prompt_for(None)] * len(texts))
        batcher.add(Piece(None, tokens, len(tokens.ids), 0, 0) for tokens in encoded)
        while batch := batcher.take():
            backend.forward([piece.tokens for piece in batch])
        written = Path(backend._session._session.end_profiling())
        return operator_shares(json.loads(written.read_text()))


def operator_shares(events):
    group_of = {operator: group for group, operators in _GROUPS.items() for operator in operators}
    spent = Counter(dict.fromkeys([*_GROUPS, _OTHER], 0))
    for event in events:
        if event["cat"] == "Node":
            spent[group_of.get(event["args"]["op_name"], _OTHER)] += event["dur"]
    return {group: time / spent.total() for group, time in spent.items()}
