"""Keeps what one part of a run draws, or seeds, from changing another's random numbers."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from trl_ext.engine.randomness import torch_generators_kept


@contextmanager
def global_generators_kept(device: torch.device) -> Iterator[None]:
    """Afterwards, those of Python, NumPy and torch are as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch_generators_kept(device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
