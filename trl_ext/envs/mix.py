"""Several environments in one run."""

from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.envs.protocol import Env, Info, Step, close, reset, step
from trl_ext.envs.seeding import or_fresh, stream
from trl_ext.errors import InputError, require_number


class Mix:
    """Plays one of several environments. The seed picks it, so a group plays the same one."""

    def __init__(self, factories: Sequence[Callable[[], Env]], weights: Sequence[float] | None = None) -> None:
        if not (isinstance(factories, Sequence) and factories and all(map(callable, factories))):
            raise InputError(f"A mix needs a list of functions that each return an environment, not {factories!r}.")
        self.factories = factories
        self.weights = [1.0] * len(factories) if weights is None else list(weights)
        for weight in self.weights:
            require_number("weight", weight, 0)
        if len(self.weights) != len(factories) or not any(self.weights):
            raise InputError(f"A mix of {len(factories)} needs as many weights, not all zero, but has {self.weights}.")
        self._env: Any = None  # until `reset` picks one

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        self.close()
        choice = stream("mix", or_fresh(seed))
        picked: Env = self
        while isinstance(picked, Mix):  # left to itself, an inner mix would repeat the outer one's draw
            picked = choice.choices(picked.factories, picked.weights)[0]()
        self._env = picked
        text, info = reset(self._env, seed, options)
        return text, {"name": type(self._env).__name__, **info}

    def step(self, reply: str) -> Step:
        return step(self._env, reply)

    def close(self) -> None:
        played, self._env = self._env, None
        close(played)
