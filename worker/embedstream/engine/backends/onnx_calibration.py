"""Makes the int8 graph: watches the float32 one on the probe texts, and spares its most fragile products."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, RemoveUnusedNodesPass

from embedstream.engine.backends.accuracy import cosines
from embedstream.engine.backends.onnx_backend import Reader, probe_batch
from embedstream.engine.backends.onnx_cache import FAST, WEIGHTS, Failure, Quantize
from embedstream.engine.backends.onnx_int8 import Plan, make_plan, quantize, weight_products
from embedstream.engine.backends.onnx_session import Graph, Session
from embedstream.engine.cores import usable_cores
from embedstream.model import Model
from embedstream.model.tokens import Tokens

_WANTED_MEAN_COSINE = 0.997
_SPARED_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
_LEAST_OPSET = 11


def calibrate(model: Model, order: Quantize, folder: Path) -> Failure | None:
    """Leaves the first graph that is close enough, or else the last. Loading refuses one that is not."""
    cores, probes = usable_cores(order.settings), probe_batch(model)
    if _load(order.source).opset_imports[""] < _LEAST_OPSET:
        return Failure(f"the graph's operator set is older than {_LEAST_OPSET}.", lasting=True)
    session = Session(order.source, plain=True, threads=cores)
    reader = Reader.choose(model, order.settings, session)
    expected = reader.one_by_one(session, probes)
    session.close()
    plans = _make_plans(order, probes, folder, cores)
    if not plans:
        return Failure("the graph has no plain product with float32 weights.", lasting=True)

    fragile_first = sorted(plans, key=lambda name: -plans[name].error)
    for share in _SPARED_SHARES:
        chosen = {name: plans[name] for name in fragile_first[int(share * len(plans)) :]}
        quantized = _load(order.source)
        quantize(quantized.graph, chosen, order.pairs_saturate)
        session = Session(_save(quantized, order.source, folder), threads=cores)
        close = cosines(reader.one_by_one(session, probes), expected).mean() >= _WANTED_MEAN_COSINE
        session.close()
        if close:
            break
    return None


def _make_plans(order: Quantize, probes: list[Tokens], folder: Path, cores: int) -> dict[str, Plan]:
    watched = _load(order.source)
    products = weight_products(watched.graph)
    if not products:
        return {}
    for nodes in products.values():
        activation = nodes[0].inputs[0]
        assert activation is not None
        if not activation.is_graph_output():
            activation.dtype = ir.DataType.FLOAT
            watched.graph.outputs.append(activation)
    session = Session(_save(watched, order.source, folder), plain=True, threads=cores)
    runs = [session.run_whole([tokens.ids], list(products)) for tokens in probes]
    session.close()
    plans = {}
    for (name, nodes), *values in zip(products.items(), *runs, strict=True):
        samples = np.concatenate([each.reshape(-1, each.shape[-1]) for each in values])
        plans[name] = make_plan(nodes, samples, order.pairs_saturate)
    return plans


def _load(graph: Graph) -> ir.Model:
    model = ir.load(graph.path, format="protobuf")
    LiftConstantsToInitializersPass()(model)
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor):
            # The library refuses a link that leaves the graph's folder, as the hub cache's links do.
            file = (graph.path.parent / tensor.location).resolve()
            value.const_value = ir.ExternalTensor(
                file.name,
                tensor.offset,
                tensor.length,
                tensor.dtype,
                shape=tensor.shape,
                name=value.name or "",
                base_dir=file.parent,
            )
    return model


def _save(model: ir.Model, source: Graph, folder: Path) -> Graph:
    RemoveUnusedNodesPass()(model)
    (folder / WEIGHTS).unlink(missing_ok=True)
    ir.save(model, folder / FAST, external_data=WEIGHTS)
    return replace(source, path=folder / FAST, data=())
