"""Keeps a model's own sampling defaults out of `generate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import GenerationConfig


@contextmanager
def without_generation_defaults(model: Any) -> Iterator[None]:
    """`generate` fills each setting that is `None` from the model, and for many, such as `suppress_tokens`, only
    `None` means off. Stop tokens go too, so the caller says where a reply ends."""
    config = model.generation_config  # changed in place, since a PEFT model and its base share it
    own, config.__dict__ = vars(config), vars(config) | vars(GenerationConfig())
    try:
        yield
    finally:
        config.__dict__ = own
