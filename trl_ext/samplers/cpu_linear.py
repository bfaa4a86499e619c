"""On a CPU, `F.linear` lays its weight out anew in every call, which for a few rows costs as much as the product."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from trl_ext.models.cpu_bfloat16 import lacks_bfloat16_kernels

SMALLEST_WEIGHT = 2**16
FEWEST_TOKENS = 8
"""For which the copies repay their making."""
_MOST_BYTES = 4 * 2**30
_TYPICAL_ROWS = 64


class PreparedLinears:
    """Float32 copies of a model's weights in oneDNN's own layout, LoRA added in. They hold until the weights change."""

    def __init__(self, model: nn.Module) -> None:
        is_served = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        layers = list(_layers(model)) if is_served else []
        layers = layers if 4 * sum(layer.weight.numel() for layer in layers) <= _MOST_BYTES else []
        self._forwards = {layer: _prepared(layer) for layer in layers}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del layer.forward


def _layers(module: nn.Module) -> Iterator[Any]:
    if _is_plain(module) or _is_mergeable(module):
        yield module
    elif type(module) is lora.Linear or not isinstance(module, BaseTunerLayer):  # others may alter their base's weight
        for child in module.children():
            yield from _layers(child)


def _is_plain(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module) or type(module.weight) is not nn.Parameter:
        return False
    dtype = _working_dtype(module.weight)
    gains = dtype == torch.float32 or (dtype == torch.bfloat16 and lacks_bfloat16_kernels())
    return module.weight.is_cpu and gains and module.weight.numel() >= SMALLEST_WEIGHT


def _is_mergeable(module: Any) -> bool:
    if type(module) is not lora.Linear or "forward" in vars(module) or not _is_plain(module.base_layer):
        return False
    return not (module.merged or module.disable_adapters or module.lora_variant or any(module.lora_bias.values()))


def _working_dtype(weight: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype


def _prepared(layer: Any) -> Callable[[Tensor], Tensor]:
    dtype = _working_dtype(layer.weight)
    weight = layer.weight.detach().to(dtype).float()
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A:
            with torch.autocast("cpu", enabled=False):
                up, down = layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float()
                weight = weight.addmm(up, down, alpha=layer.scaling[name])
    bias = None if layer.bias is None else layer.bias.to(dtype).float()
    product = partial(_product, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias)
    return product if dtype == torch.float32 else lambda inputs: product(inputs.to(dtype).float()).to(dtype)


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
