"""Texts as unit vectors, by a sentence-transformers model."""

import os
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch

from trl_ext.errors import InputError

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_FSDP_LOADING = "FSDP_CPU_RAM_EFFICIENT_LOADING"

type Device = str | torch.device | None


class Encoder:
    """A thread-safe encoder in float32 that leaves the global generators alone.

    Args:
        name: A Hub name or a folder.
        device: By default, a GPU if there is one.
        last_tokens: Read this many tokens from the end of a text, in place of the model's usual number from its start.
            A model with fewer positions keeps its own limit.
    """

    def __init__(self, name: str, device: Device = None, last_tokens: int | None = None) -> None:
        with _generators_kept(), _unsharded():
            from sentence_transformers import SentenceTransformer
            from sentence_transformers.util import get_device_name

            try:
                model: Any = SentenceTransformer(os.path.expanduser(name), device="cpu")
            except Exception as error:  # the Hub client and each file format raise their own
                raise InputError(f"Cannot load the encoder {name}: {error}") from error
        self.device = torch.device(get_device_name() if device is None else device)
        self._model = model.to(self.device, torch.float32)
        self._lock = threading.Lock()  # a fast tokenizer is reconfigured by each call
        if last_tokens is not None and model.transformers_model is not None:
            model.tokenizer.truncation_side = "left"
            positions = getattr(model.transformers_model.config, "max_position_embeddings", 0)
            model.max_seq_length = last_tokens if positions >= last_tokens else min(model.max_seq_length, last_tokens)

    def __call__(self, texts: Sequence[str], role: Literal["query", "document"] | None = None) -> torch.Tensor:
        """(texts, width), on the encoder's device. Equal texts are encoded once, so they tie exactly.

        `role` adds the prompt that the model has for it, if any.
        """
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        encode = getattr(self._model, f"encode_{role}" if role else "encode")
        with self._lock, torch.autocast(self.device.type, enabled=False):
            vectors = encode(
                [text.encode(errors="replace").decode() for text in rows],
                batch_size=8 if self.device.type == "cpu" else 128,  # on a CPU, padding costs more than batching saves
                convert_to_tensor=True,
                normalize_embeddings=True,
                show_progress_bar=False,
            )
        return vectors[[rows[text] for text in texts]]


@contextmanager
def _generators_kept() -> Iterator[None]:
    """Importing the library and loading a model both draw random numbers."""
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(state)


@contextmanager
def _unsharded() -> Iterator[None]:
    """Once a run is set up for ZeRO-3 or FSDP, `from_pretrained` leaves each rank a part of any model, or none."""
    from transformers.integrations import deepspeed

    zero, fsdp = deepspeed._hf_deepspeed_config_weak_ref, os.environ.pop(_FSDP_LOADING, None)
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero
        if fsdp is not None:
            os.environ[_FSDP_LOADING] = fsdp
