"""Any Gymnasium environment with discrete actions."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from trl_ext.control.config import CRAFTAX, MINATAR_GAMES
from trl_ext.control.envs import Step
from trl_ext.control.networks import Task
from trl_ext.errors import InputError, suggest
from trl_ext.secret_settings import without_secrets


class GymnasiumEnvs:
    def __init__(self, name: str, options: dict[str, Any], count: int) -> None:
        if options:
            _check_options(name, options)
        self._envs: Any = gym.vector.SyncVectorEnv(
            [lambda: _make(name, options)] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
        )
        actions: Any = self._envs.single_action_space
        self._first_action = int(actions.start)
        flattening: Any = self._envs.envs[0]
        seen = flattening.env.observation_space
        self.task = Task("gymnasium", gym.spaces.flatdim(seen), int(actions.n), _is_image(seen))

    def reset(self, seed: int) -> Tensor:
        return _floats(self._envs.reset(seed=seed)[0])

    def step(self, actions: Tensor) -> Step:
        observations, rewards, terminated, truncated, info = self._envs.step(actions.cpu().numpy() + self._first_action)
        step = Step(_floats(observations), _floats(rewards), torch.from_numpy(terminated | truncated))
        if len(rows := np.flatnonzero(truncated & ~terminated)):
            step.cut_short = torch.from_numpy(rows), _floats(np.stack(info["final_obs"][rows]))
        return step

    def state(self) -> dict[str, Tensor]:
        return {}  # only pickle could store an arbitrary environment

    def restore(self, state: dict[str, Tensor]) -> None:
        """The episodes of the last `reset` go on."""

    def close(self) -> None:
        self._envs.close()


def _check_options(name: str, options: dict[str, Any]) -> None:
    """Environments seldom check their arguments, so a bad one raises anything, and perhaps only at the first step."""
    try:
        with _make(name, options) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            env.step(env.action_space.sample())
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} does not run with `env_kwargs` {without_secrets(options)}. The cause: {error!r}"
        ) from error


def _make(name: str, options: dict[str, Any]) -> gym.Env:
    if not gym.envs.registration.ENV_ID_RE.fullmatch(name.split(":")[-1]):  # after any module
        raise _unknown(name)
    try:
        env = gym.make(name, **options)
    except gym.error.UnregisteredEnv:
        raise _unknown(name) from None
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:  # the last: an unknown argument
        raise InputError(f"Gymnasium cannot make {name!r}: {' '.join(str(error).split())}") from error
    if not isinstance(env.action_space, gym.spaces.Discrete):
        kind = type(env.action_space).__name__
        kind = "continuous" if kind == "Box" else kind
        raise InputError(f"{name} has {kind} actions, but RePPO needs one `Discrete` choice, with a Q for each action.")
    space = env.observation_space
    if not space.is_np_flattenable:
        raise InputError(f"{name}'s observations, {type(space).__name__}, do not flatten to a vector of fixed size.")
    return gym.wrappers.TransformObservation(
        env, lambda seen: as_vector(space, seen), gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(space),))
    )


def _unknown(name: str) -> InputError:
    games = [*MINATAR_GAMES, CRAFTAX]
    return InputError(
        f"`env` is {name!r}, but must be a Gymnasium id or one of: {', '.join(games)}."
        + suggest(name, [*games, *gym.registry])
    )


def as_vector(space: gym.Space, observation: Any) -> np.ndarray:
    """Discrete parts become one-hot, and an image's bytes are scaled to [0, 1]."""
    if isinstance(space, gym.spaces.Dict):
        return np.concatenate([as_vector(part, observation[key]) for key, part in space.items()])
    if isinstance(space, gym.spaces.Tuple):
        return np.concatenate([as_vector(part, seen) for part, seen in zip(space, observation, strict=True)])
    vector = np.asarray(gym.spaces.flatten(space, observation), dtype=np.float32)
    return vector / 255 if _is_image(space) else vector


def _is_image(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and int(space.high.max()) == 255


def _floats(array: np.ndarray) -> Tensor:
    if not np.isfinite(array).all():
        raise InputError("The environment gave an observation or a reward that is NaN or infinite.")
    return torch.tensor(array, dtype=torch.float32)
