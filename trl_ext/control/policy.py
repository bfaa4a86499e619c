"""A trained policy, for use outside the training loop."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from trl_ext.control.files import POLICY, read_tensors, write_tensors
from trl_ext.control.gymnasium_envs import as_vector
from trl_ext.control.networks import ActorCritic, Task
from trl_ext.errors import InputError


class Policy:
    """Takes one observation as its environment gives it. `space` is needed where that is not an array."""

    def __init__(self, network: ActorCritic) -> None:
        self.network = network

    @torch.no_grad()
    def probabilities(self, observation: Any, space: gym.Space | None = None) -> np.ndarray:
        task = self.network.task
        if space is None and task.sees_image:  # a flat one, such as Atari's RAM, would otherwise pass unscaled
            space = gym.spaces.Box(0, 255, (task.inputs,), np.uint8)
        seen = np.array(observation, dtype=np.float32) if space is None else as_vector(space, observation)
        shape = (10, 10, task.inputs) if task.family == "minatar" else (task.inputs,)
        if seen.shape != shape:
            advice = " Pass the environment's `observation_space` too." * (task.family == "gymnasium" and space is None)
            raise InputError(f"The observation has shape {seen.shape}, but this policy takes {shape}.{advice}")
        if task.family == "minatar":
            seen = np.packbits(seen > 0, axis=-1, bitorder="little")[..., 0]
        return self.network.logits(torch.from_numpy(seen)[None])[0].softmax(dim=0).numpy()

    def act(self, observation: Any, space: gym.Space | None = None) -> int:
        """The likeliest action, counted from 0."""
        return int(self.probabilities(observation, space).argmax())


def save_policy(network: ActorCritic, folder: Path) -> None:
    write_tensors(folder / POLICY, network.state_dict(), {"task": asdict(network.task), "algorithm": network.algorithm})


def load_policy(run: str | Path) -> Policy:
    """From a run's folder, onto the CPU."""
    weights, header = read_tensors(Path(run, POLICY).expanduser())
    with torch.device("meta"):
        network = ActorCritic(Task(**header["task"]), header["algorithm"])
    network.load_state_dict(weights, assign=True)
    return Policy(network)
