"""MinAtar through gymnax, and Craftax. They run on JAX's default device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from trl_ext.control.config import CRAFTAX
from trl_ext.control.envs import Step
from trl_ext.control.networks import Task

_STICKINESS = 0.1


@dataclass(frozen=True)
class JaxGame:
    """Pure functions of one environment."""

    task: Task
    reset: Callable[[jax.Array], Any]  # key → state
    step: Callable[[jax.Array, Any, jax.Array], tuple[Any, jax.Array, jax.Array]]  # → state, reward, end
    observe: Callable[[Any], jax.Array]
    envs_per_reset: int = 1


@cache  # the same object finds its compiled functions again
def minatar(name: str) -> JaxGame:
    import gymnax

    env, params = gymnax.make(f"{name}-MinAtar", use_minimal_action_set=True)

    def reset(key: jax.Array) -> Any:
        return env.reset_env(key, params)[1], jnp.int32(0)

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, jax.Array, jax.Array]:
        board, previous = state
        sticking, playing = jax.random.split(key)
        action = jnp.where(jax.random.bernoulli(sticking, _STICKINESS), previous, action)
        _, board, reward, end, _ = env.step_env(playing, board, action, params)
        # gymnax stops every game at a time limit. In the paper only Freeway has one, as its own rule.
        return (board, action), reward, env.is_truncated(board, params) if name == "Freeway" else end

    def observe(state: Any) -> jax.Array:
        planes = env.get_obs(state[0]).astype(jnp.uint8)
        return sum((planes[..., bit] << bit for bit in range(1, planes.shape[-1])), planes[..., 0])

    return JaxGame(Task("minatar", env.obs_shape[-1], env.num_actions), reset, step, observe)


@cache
def craftax() -> JaxGame:
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(CRAFTAX, auto_reset=False)
    params = env.default_params
    return JaxGame(
        Task("craftax", env.observation_space(params).shape[0], env.num_actions),
        reset=lambda key: env.reset_env(key, params)[1],
        step=lambda key, state, action: env.step_env(key, state, action, params)[1:4],
        observe=env.get_obs,
        envs_per_reset=16,  # a new world costs far more than a step, and few episodes end at once
    )


class JaxEnvs:
    def __init__(self, game: JaxGame, count: int) -> None:
        self.task, self._game, self._count = game.task, game, count

    def reset(self, seed: int) -> Tensor:
        self._state, observations = _reset(self._game, self._count, jax.random.PRNGKey(seed))
        return torch.from_dlpack(observations)

    def step(self, actions: Tensor) -> Step:
        self._state, outcome = _step(self._game, self._state, actions.int().cpu().numpy())
        observations, rewards, ends = map(torch.from_dlpack, outcome)
        return Step(observations, rewards, ends)

    def state(self) -> dict[str, Tensor]:
        leaves = jax.tree.leaves_with_path(self._state)
        return {jax.tree_util.keystr(path): torch.from_numpy(np.array(leaf)) for path, leaf in leaves}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._state = jax.tree.map_with_path(
            lambda path, _: jnp.asarray(state[jax.tree_util.keystr(path)].numpy()), self._state
        )

    def close(self) -> None:
        """JAX holds nothing but arrays."""


@partial(jax.jit, static_argnums=(0, 1))
def _reset(game: JaxGame, count: int, key: jax.Array) -> tuple[Any, jax.Array]:
    key, starting = jax.random.split(key)
    states = jax.vmap(game.reset)(jax.random.split(starting, count))
    # Types taken from Python numbers are "weak", and would make the second step compile again.
    states = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), states)
    return (key, states), jax.vmap(game.observe)(states)


@partial(jax.jit, static_argnums=0)
def _step(game: JaxGame, state: Any, actions: jax.Array) -> tuple[Any, tuple[jax.Array, ...]]:
    key, playing, starting = jax.random.split(state[0], 3)
    states, rewards, ends = jax.vmap(game.step)(jax.random.split(playing, len(actions)), state[1], actions)
    ends = ends.astype(bool)
    spares = -(-len(actions) // game.envs_per_reset)
    fresh = jax.vmap(game.reset)(jax.random.split(starting, spares))
    # Ended episodes take the fresh starts in turn, and share them only if too many end at once.
    turns = (jnp.cumsum(ends) - 1) % spares

    def restarted(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(ends.reshape(-1, *[1] * (old.ndim - 1)), new[turns], old).astype(old.dtype)

    states = jax.tree.map(restarted, fresh, states)
    return (key, states), (jax.vmap(game.observe)(states), rewards.astype(jnp.float32), ends)
