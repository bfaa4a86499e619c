"""Keeps what one part of a run draws, or seeds, from changing another's random numbers."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from transformers.training_args import ParallelMode

type Generators = dict[str, Any]
"""One process's global generators, laid out as in transformers' `rng_state.pth`."""


def torch_generators_kept(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards, the CPU's generator and this device's are as they were."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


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


def generator_states(args: Any) -> Generators:
    states: Generators = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if (kind := args.device.type) != "cpu":
        module = torch.get_device_module(kind)
        is_distributed = args.parallel_mode == ParallelMode.DISTRIBUTED
        states[kind] = module.get_rng_state_all() if is_distributed else module.get_rng_state()
    return states


def set_generator_states(states: Generators) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    for kind in states.keys() - {"python", "numpy", "cpu"}:
        module = torch.get_device_module(kind)
        (module.set_rng_state_all if isinstance(states[kind], list) else module.set_rng_state)(states[kind])


@contextmanager
def evaluation_draws_undone(rng: random.Random, device: torch.device, is_training: bool) -> Iterator[None]:
    """An evaluation after a save, or one that is cut short, would draw numbers that the resumed run does not."""
    state = rng.getstate()
    with global_generators_kept(device) if is_training else nullcontext():
        try:
            yield
        finally:
            if is_training:
                rng.setstate(state)
