"""Where transformers' saving and loading of weights needs mending."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers import GenerationConfig

from trl_ext.overriding import overridden


@contextmanager
def whole_state_dict(accelerator: Any, is_wanted: bool) -> Iterator[None]:
    """With FSDP's sharded state dict, transformers writes no model. Only checkpoints should stay sharded."""
    if not is_wanted:
        yield
        return
    plugin = copy.copy(accelerator.state.fsdp_plugin)
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    plugin.set_state_dict_type("FULL_STATE_DICT")
    with overridden(accelerator.state, fsdp_plugin=plugin):
        yield


@contextmanager
def dtypes_kept(model: nn.Module) -> Iterator[None]:
    """PEFT widens QLoRA's bfloat16 adapters as it loads."""
    dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
    yield
    for name, weight in model.named_parameters():
        if weight.dtype != dtypes.get(name, weight.dtype):
            weight.data = weight.data.to(dtypes[name])


def load_renamed_weights(model: Any, folder: str) -> bool:
    """Some weights, such as experts', are saved under other names than they have. transformers would skip them."""
    names = set()
    for path in Path(folder).glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names |= set(file.keys())
    if names <= model.state_dict().keys():
        return False
    widest = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
    model.load_state_dict(type(model).from_pretrained(folder, dtype=widest).state_dict())
    return True


def accept_generation_defaults(model: Any) -> None:
    """Published models may have defaults that conflict, such as `top_p` without `do_sample`. transformers loads those,
    but would refuse to save the trained model."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        model.generation_config.__class__ = _LenientGenerationConfig


class _LenientGenerationConfig(GenerationConfig):
    def validate(self, strict: bool = False, *args: Any, **kwargs: Any) -> None:
        super().validate(False, *args, **kwargs)
