"""TRL trains in bfloat16 by default. On a CPU with no kernels for it, torch's products are 10 to 70 times slower."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS = {
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _ATTENTION,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


@cache
def lacks_bfloat16_kernels() -> bool:
    return not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def widened_products(accelerator: Accelerator, model: nn.Module) -> AbstractContextManager[Any]:
    """Where it helps, multiply bfloat16 values in float32 and round the result, as the hardware that has them does."""
    if accelerator.device.type != "cpu" or not lacks_bfloat16_kernels():
        return nullcontext()
    in_bfloat16 = accelerator.mixed_precision == "bf16" or next(model.parameters()).dtype == torch.bfloat16
    is_compiled = accelerator.state.dynamo_plugin.backend != "NO"  # dynamo compiles nothing under a dispatch mode
    return _Widened() if in_bfloat16 and not is_compiled else nullcontext()


class _Widened(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = func in _PRODUCTS or func is _aten.mm.out
        if types or not is_product or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        if func is _aten.mm.out:
            return kwargs["out"].copy_(torch.mm(*map(_widen, args)))
        result = func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})
        if func is _ATTENTION:
            return result[0].bfloat16(), result[1]  # the log-sum-exp is always float32
        return result.bfloat16() if isinstance(result, Tensor) else tuple(part.bfloat16() for part in result)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
