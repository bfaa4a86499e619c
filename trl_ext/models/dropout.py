"""Finds and suspends a model's training noise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def has_dropout(model: Any) -> bool:
    """Attention dropout and router jitter are often plain numbers in the config, with no module of their own."""
    config = model.config.get_text_config().to_dict()
    in_config = any(value for name, value in config.items() if name.endswith(("dropout", "jitter_noise", "layerdrop")))
    return in_config or any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Unlike `eval()` and `train()`, it leaves each module's mode as it found it."""
    paused = [module for module in model.modules() if module.training]
    for module in paused:
        module.training = False
    try:
        yield
    finally:
        for module in paused:
            module.training = True
