"""Loads a transformers model that computes in float32, but keeps its matmul weights in their stored 16 bits.

In float32, a model of 0.6 billion parameters takes 2.4 GB, which is nearly twice what the worker needs to run
it. So each matmul's weights are converted to float32 only while they are used. The conversion is exact, and
the results equal those of a model that was loaded in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

_NARROW_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


class _ToFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def load_with_narrow_weights(load_in_float32: Callable[[], Any], stored_type: str | None) -> Any:
    """`stored_type` is safetensors' name for the type of every matmul's weights, or None if they differ."""
    if not (narrow := _NARROW_TYPES.get(stored_type or "")):
        return load_in_float32()

    # transformers loads each tensor in the type of the empty parameter that the model's class has created.
    def narrow_weight(owner: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_wide_weight = isinstance(owner, nn.Linear) and name == "weight" and parameter.dtype != narrow
        return nn.Parameter(parameter.to(narrow)) if is_wide_weight else None

    with nn.modules.module.register_module_parameter_registration_hook(narrow_weight):
        module = load_in_float32()
    for linear in [each for each in module.modules() if isinstance(each, nn.Linear)]:
        register_parametrization(linear, "weight", _ToFloat32(), unsafe=True)
    return module
