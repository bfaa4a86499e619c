"""The batch of environments that the learner plays, whichever library runs it."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

from torch import Tensor

from trl_ext.control.config import RePPOConfig
from trl_ext.control.networks import Task
from trl_ext.errors import InputError


@dataclass
class Step:
    """Where an episode `ends`, the observation is the next episode's first."""

    observations: Tensor
    rewards: Tensor
    ends: Tensor
    # The rows that a time limit cut short, and their last observations, whose value still counts.
    cut_short: tuple[Tensor, Tensor] | None = None


class Envs(Protocol):
    task: Task

    def reset(self, seed: int) -> Tensor: ...

    def step(self, actions: Tensor) -> Step: ...

    def state(self) -> dict[str, Tensor]:
        """Empty if the episodes under way cannot be stored."""

    def restore(self, state: dict[str, Tensor]) -> None:
        """After a `reset`."""

    def close(self) -> None: ...


def make_envs(config: RePPOConfig, count: int) -> Envs:
    if config.family == "gymnasium":
        from trl_ext.control.gymnasium_envs import GymnasiumEnvs

        return GymnasiumEnvs(config.env, config.env_kwargs, count)

    package = "gymnax" if config.family == "minatar" else "craftax"
    if not (find_spec(package) and find_spec("jax")):
        # Craftax asks for pygame, which needs a compiler here and serves only its scripts for playing by hand.
        command = "pip install '.[control]'" + " imageio && pip install --no-deps craftax" * (package == "craftax")
        raise InputError(f"{config.env} needs `{package}` and `jax`. From the source, run: {command}")
    # JAX would otherwise take three quarters of the GPU that PyTorch trains on.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from trl_ext.control.jax_envs import JaxEnvs, craftax, minatar

    return JaxEnvs(minatar(config.env) if config.family == "minatar" else craftax(), count)
