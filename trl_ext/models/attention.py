"""The seam through which our layouts replace a model's attention. The rest of the model runs as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

_IMPLEMENTATION = "trl_ext"


@dataclass(frozen=True)
class AttentionCall:
    """One layer's inputs. Tensors are `[1, heads, tokens, head size]`, with fewer heads for shared keys."""

    layer: int
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    dropout: float
    window: int | None


type Attend = Callable[[AttentionCall], Tensor]
"""Returns `[1, tokens, heads, head size]`."""


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast, rotary embeddings promote queries and keys to float32 and leave the values alone.
    query, key = query.to(value.dtype), key.to(value.dtype)
    return attend(AttentionCall(module.layer_idx, query, key, value, scaling, dropout, sliding_window)), None


AttentionInterface.register(_IMPLEMENTATION, _dispatch)


@contextmanager
def custom_attention(model: nn.Module) -> Iterator[None]:
    """Make `model(..., attend=f)` use `f` in every layer. Checkpointing needs this around the backward pass too."""
    config: Any = model.config
    original = config._attn_implementation
    config._attn_implementation = _IMPLEMENTATION
    try:
        # cuDNN's kernel is left out: it builds a graph for each new shape, and our shapes rarely repeat.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        config._attn_implementation = original


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Converted once, since the kernels would convert a boolean mask, and keep the copy, in every layer."""
    width = visible.size(-1)
    visible = F.pad(visible, (0, -width % 8))  # CUDA's kernel needs rows that start at multiples of 8
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[..., :width]
