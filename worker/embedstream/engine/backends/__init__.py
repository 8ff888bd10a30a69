"""Picks the runtime for a model and loads it. Only the chosen one is imported."""

import ctypes
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from embedstream.engine.backends.base import Backend
from embedstream.engine.backends.child import Child, ChildFailed
from embedstream.errors import ModelError, SettingsError
from embedstream.model import Model, load_model
from embedstream.settings import ModelSettings

log = logging.getLogger(__name__)

# Unless it finds this as it is imported, ONNX Runtime reports each model and its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# An export holds every attention score at once, and a second copy of the weights on disk.
# Past these sizes torch is the better runtime.
_MOST_EXPORTED_TOKENS = 1024
_MOST_EXPORTED_BYTES = 2_500_000_000


def load_backend(settings: ModelSettings) -> tuple[Model, Backend, str]:
    """The model, its loaded runtime, and the fingerprint of the vectors that they give."""
    _check_settings(settings)
    if not _native_is_wanted(settings):
        return _load_library(load_model(settings), settings)

    from embedstream.engine.backends.native.backend import NativeBackend
    from embedstream.engine.backends.native.errors import Declined, NoKernels

    with Child() as child:
        call = partial(_call_apart, child)
        model = load_model(settings, call)
        try:
            if not model.has_torch_weights:
                raise Declined("it has only ONNX weights")
            return model, NativeBackend(model, settings, call), model.fingerprint()
        except Declined as error:
            declined = error.with_traceback(None)
    why = f"The native backend cannot run {model.name}: {declined}."
    if settings.backend == "native" or settings.dtype == "int16":
        flag = "--backend native" if settings.backend == "native" else "--dtype int16"
        raise ModelError(f"{why}\nLeave out {flag}, to have another runtime run it.")
    lacks_kernels = isinstance(declined, NoKernels)
    log.log(logging.WARNING if lacks_kernels else logging.INFO, "%s", why)
    model, backend, fingerprint = _load_library(model, settings)
    if lacks_kernels:
        backend.missing = f"The native backend would be faster, but {declined}."
    return model, backend, fingerprint


def _check_settings(settings: ModelSettings) -> None:
    backend, dtype, cuda = settings.backend, settings.dtype, settings.device.startswith("cuda")
    if dtype == "int8" and (backend == "torch" or cuda):
        raise SettingsError(
            "--dtype int8 runs on the CPU, in the native backend or ONNX Runtime.\n"
            "Leave out --backend torch and --device cuda, or give --dtype bfloat16."
        )
    if backend != "native" and dtype != "int16":
        return
    clashes = {
        f"--backend {backend}": backend not in ("auto", "native"),
        f"--dtype {dtype}": dtype in ("float16", "bfloat16"),
        f"--device {settings.device}": cuda,
        "--onnx-file": settings.onnx_file,
    }
    if clash := next((flag for flag, clashing in clashes.items() if clashing), None):
        asked = "--backend native" if backend == "native" else "--dtype int16"
        raise SettingsError(
            f"{asked} cannot be used with {clash}. The native backend runs a checkpoint on the CPU, in "
            "int16, int8 or float32.\nLeave out one of the two."
        )


def _native_is_wanted(settings: ModelSettings) -> bool:
    if settings.backend == "native" or settings.dtype == "int16":
        return True
    if settings.backend != "auto" or settings.onnx_file or settings.dtype in ("float16", "bfloat16"):
        return False
    return settings.dtype == "int8" or not _runs_on_gpu(settings)


def _call_apart(child: Child, function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps torch out of this process, unless it is here already or no other process can do the work."""
    if "torch" not in sys.modules:
        try:
            return child.call(function, *arguments)
        except ChildFailed as error:
            log.warning("Importing transformers in the worker, since a child process failed: %s.", error)
    return function(*arguments)


def _load_library(model: Model, settings: ModelSettings) -> tuple[Model, Backend, str]:
    """torch or ONNX Runtime."""
    if settings.backend == "torch":
        return _load_torch(model, settings)
    own_graph = bool(
        settings.onnx_file or not model.has_torch_weights or (settings.backend == "onnx" and model.onnx_files)
    )
    if own_graph or settings.dtype == "int8" or settings.backend == "onnx":
        return _load_onnx(model, settings, own_graph)
    if _export_is_faster(model, settings):
        from embedstream.engine.backends.onnx_cache import NotMade

        try:
            return _load_onnx(model, settings, own_graph=False, device="cpu")
        except NotMade as error:
            log.warning("%s Using torch instead.", error.cause)
    return _load_torch(model, settings)


def _load_torch(model: Model, settings: ModelSettings) -> tuple[Model, Backend, str]:
    fingerprint = model.fingerprint()  # refuses damaged files before the slow import
    from embedstream.engine.backends.torch_backend import TorchBackend

    return model, TorchBackend(model, settings), fingerprint


def _load_onnx(
    model: Model, settings: ModelSettings, own_graph: bool, device: str | None = None
) -> tuple[Model, Backend, str]:
    if missing := _missing_packages():
        raise ModelError(
            f"With these settings {model.name} needs the onnx extra: {missing[0]} is not installed.\n"
            "In embedstream's checkout, run: pip install '.[onnx]' (for a GPU, '.[onnx-gpu]')."
        )
    from embedstream.engine.backends.onnx_loading import load_onnx

    return model, *load_onnx(model, settings, own_graph, device or _onnx_device(settings))


def _export_is_faster(model: Model, settings: ModelSettings) -> bool:
    if settings.dtype not in ("auto", "float32") or settings.trust_remote_code or _missing_packages():
        return False
    if model.max_tokens > _MOST_EXPORTED_TOKENS or _runs_on_gpu(settings):
        return False
    _ = model.head  # a model that does not say how to pool is refused before its weights are downloaded
    folder = model.fetch_torch()
    weights = list(folder.glob("*.safetensors")) or list(folder.glob("pytorch_model*.bin"))
    widening = 2 if model.architecture.trained_dtype in ("bfloat16", "float16") else 1
    return widening * sum(file.stat().st_size for file in weights) <= _MOST_EXPORTED_BYTES


def _onnx_device(settings: ModelSettings) -> str:
    from embedstream.engine.backends.onnx_session import has_cuda_provider, require_cuda_provider

    if settings.device.startswith("cuda"):
        require_cuda_provider()
    if settings.device != "auto":
        return settings.device
    if settings.dtype == "int8" or not _driver_sees_gpu():
        return "cpu"
    if not has_cuda_provider():
        log.warning("There is a GPU, but this ONNX Runtime is the CPU build. Install the onnx-gpu extra.")
        return "cpu"
    return "cuda"


def _missing_packages() -> list[str]:
    return [name for name in ("onnxruntime", "onnx", "onnxscript") if find_spec(name) is None]


def _runs_on_gpu(settings: ModelSettings) -> bool:
    if settings.device == "auto":
        return _driver_sees_gpu() and _torch_sees_gpu()
    return settings.device.startswith("cuda")


def _driver_sees_gpu() -> bool:
    """Asks NVIDIA's driver, which answers at once; importing torch to ask takes seconds."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def _torch_sees_gpu() -> bool:
    import torch

    return torch.cuda.is_available()
