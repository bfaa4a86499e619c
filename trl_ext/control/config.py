"""RePPO's settings, and the paper's values for each family of environments."""

import json
import math
import os
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from trl_ext.errors import InputError, require_choice, require_count, require_flag, require_number
from trl_ext.fields import setting, use_plain_numbers

CRAFTAX = "Craftax-Symbolic-v1"
# The paper tunes RND's learning rate and reward scale for each game.
_RND_BY_GAME = {"Asterix": (1e-3, 1.0), "Breakout": (3e-3, 1.0), "Freeway": (3e-4, 1.5), "SpaceInvaders": (1e-4, 1.0)}
MINATAR_GAMES = tuple(_RND_BY_GAME)
ALGORITHMS = {"reppo": "RePPO", "ppo_v": "PPO-V", "ppo_q": "PPO-Q", "rnd": "RND"}

_FAMILIES = ("minatar", "craftax", "gymnasium")
_DEFAULTS: dict[str, tuple[Any, Any, Any]] = {
    "total_steps": (10_000_000, 1_000_000_000, 500_000),
    "num_envs": (1024, 1024, 16),
    "rollout_length": (128, 64, 128),
    "epochs": (3, 4, 4),
    "minibatch_size": (1024, 8192, 256),
    "learning_rate": (3e-4, 2e-4, 1e-3),
    "anneal_learning_rate": (False, True, False),
    "value_clip": (0.2, 0.2, 10.0),
    "max_grad_norm": (0.5, 1.0, 0.5),
    "eval_interval": (5, 500, 25),
    "save_interval": (5, 100, 25),
}


def require_positive(name: str, value: float) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"`{name}` is {value!r}, but must be a finite number above 0.")


@dataclass(kw_only=True)
class RePPOConfig:
    """A setting left at `None` takes its value from the environment and the algorithm."""

    output_dir: str = field(metadata={"help": "the run's folder"})
    env: str = setting("Breakout", f"{', '.join(MINATAR_GAMES)}, {CRAFTAX} or a Gymnasium id")
    env_kwargs: dict = setting(None, "arguments of `gymnasium.make`, as JSON or YAML")
    algorithm: str = setting("reppo", ", ".join(ALGORITHMS))
    seed: int = setting(0, "seeds the weights, the environments and the actions")
    label: str = setting(None, "the curve's name in plots; runs that share it count as seeds")

    retries: float = setting(None, "RePPO's m, any real above 0 (default: 1.2)")
    replace_q: bool = setting(None, "RePPO: false leaves the taken action's Q in place of its return")
    use_baseline: bool = setting(None, "RePPO: false subtracts no baseline from the expected improvement")
    advantage_policy: str = setting(None, "RePPO: the policy that retries, `current` or `rollout`")
    entropy_bonus: float = setting(0.0, "the weight of entropy in the loss; the paper's baselines use 0 and 0.01")
    rnd_learning_rate: float = setting(None, "RND: the predictor's learning rate")
    rnd_reward_scale: float = setting(None, "RND: intrinsic reward for a unit of prediction error")

    total_steps: int = setting(None, "environment steps, rounded down to whole updates")
    num_envs: int = setting(None, "environments played side by side")
    rollout_length: int = setting(None, "steps of each environment in an update")
    epochs: int = setting(None, "passes over each rollout")
    minibatch_size: int = setting(None, "transitions in an optimiser step")
    learning_rate: float = setting(None, "Adam's")
    anneal_learning_rate: bool = setting(None, "lower it linearly to 0")
    gamma: float = setting(0.99, "the discount")
    lam: float = setting(None, "lambda of the returns")
    clip: float = setting(0.2, "PPO's bound on the probability ratio")
    value_clip: float = setting(None, "how far an update is rewarded for moving a value")
    max_grad_norm: float = setting(None, "gradients are scaled down to this norm")

    eval_interval: int = setting(None, "updates between greedy evaluations; the last update also has one")
    eval_episodes: int = setting(100, "episodes in an evaluation; 0 turns evaluation off")
    max_eval_steps: int = setting(10_000, "an evaluation episode ends here, with the return so far")
    save_interval: int = setting(None, "updates between checkpoints")
    resume: bool = setting(False, "continue the run in `output_dir`, if there is one")
    device: str = setting(None, "a PyTorch device (default: a GPU if there is one)")

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        require_choice("algorithm", self.algorithm, ALGORITHMS)
        if not isinstance(self.env, str):
            raise InputError("`env` must be a name. Give your own environment one with `gymnasium.register`.")
        self.output_dir = os.path.expanduser(self.output_dir)
        self._fill(self._family_defaults)
        self._fill({"lam": self._usual_lam})
        retrying = "rollout" if self.family == "craftax" else "current"
        reppo = {"retries": 1.2, "replace_q": True, "use_baseline": True, "advantage_policy": retrying}
        self._fill(reppo, self.algorithm == "reppo", "the algorithm `reppo`")
        rate, scale = _RND_BY_GAME.get(self.env, (3e-4, 1.0))
        self._fill(
            {"rnd_learning_rate": rate, "rnd_reward_scale": scale}, self.algorithm == "rnd", "the algorithm `rnd`"
        )
        self._fill({"env_kwargs": {}}, self.family == "gymnasium", "Gymnasium environments")
        self._check_values()
        self._check_sizes()
        self._check_evaluation()

    @property
    def family(self) -> str:
        return "minatar" if self.env in MINATAR_GAMES else "craftax" if self.env == CRAFTAX else "gymnasium"

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_length

    @property
    def num_updates(self) -> int:
        return self.total_steps // self.steps_per_update

    @property
    def _family_defaults(self) -> dict[str, Any]:
        return {name: values[_FAMILIES.index(self.family)] for name, values in _DEFAULTS.items()}

    @property
    def _usual_lam(self) -> float:
        return 0.8 if self.algorithm == "reppo" or self.family == "craftax" else 0.95

    def _fill(self, defaults: dict[str, Any], applies: bool = True, owner: str = "") -> None:
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value if applies else None)
            elif not applies:
                raise InputError(f"`{name}` applies only to {owner}. Leave it out.")

    def _check_values(self) -> None:
        positive = ["learning_rate", "clip", "value_clip", "max_grad_norm"]
        flags = ["anneal_learning_rate", "resume"]
        if self.algorithm == "reppo":
            positive.append("retries")
            flags += ["replace_q", "use_baseline"]
            require_choice("advantage_policy", self.advantage_policy, ["current", "rollout"])
        if self.algorithm == "rnd":
            positive += ["rnd_learning_rate", "rnd_reward_scale"]
        for name in positive:
            require_positive(name, getattr(self, name))
        for name in flags:
            require_flag(name, getattr(self, name))
        require_number("gamma", self.gamma, 0, 1)
        require_number("lam", self.lam, 0, 1)
        require_number("entropy_bonus", self.entropy_bonus, 0)
        if self.env_kwargs is not None:
            try:  # as stored, so that a resumed run compares equal
                self.env_kwargs = json.loads(json.dumps({**self.env_kwargs}))
            except TypeError as error:
                raise InputError(f"`env_kwargs` must be a JSON object: {error}.") from None

    def _check_sizes(self) -> None:
        for name in ("total_steps", "num_envs", "rollout_length", "epochs"):
            require_count(name, getattr(self, name))
        for name in ("eval_interval", "max_eval_steps", "save_interval"):
            require_count(name, getattr(self, name))
        require_count("seed", self.seed, least=0)
        require_count("eval_episodes", self.eval_episodes, least=0)
        require_count("minibatch_size", self.minibatch_size, least=2)  # one advantage alone normalises to 0
        update = (
            f"{self.steps_per_update:,} steps (`num_envs` {self.num_envs} x `rollout_length` {self.rollout_length})"
        )
        if not self.num_updates:
            raise InputError(f"`total_steps` is {self.total_steps:,}, but one update takes {update}.")
        if self.steps_per_update % self.minibatch_size:
            raise InputError(f"`minibatch_size` is {self.minibatch_size}, but must divide an update's {update}.")

    def _check_evaluation(self) -> None:
        usual = {"eval_interval": self._family_defaults["eval_interval"], "max_eval_steps": RePPOConfig.max_eval_steps}
        for name, value in usual.items():
            if not self.eval_episodes and getattr(self, name) != value:
                raise InputError(f"`{name}` has no effect with `eval_episodes` 0. Leave it out.")

    def describe(self) -> str:
        """The default label. It is not stored, so that a copy with other settings gets its own."""
        details = {
            f"m = {self.retries or 0:g}": self.algorithm == "reppo",
            "no Q-replacement": self.replace_q is False,
            "no baseline": self.use_baseline is False,
            f"entropy {self.entropy_bonus:g}": self.entropy_bonus > 0,
            f"λ = {self.lam:g}": self.lam != self._usual_lam,
        }
        shown = ", ".join(text for text, applies in details.items() if applies)
        return ALGORITHMS[self.algorithm] + (f" ({shown})" if shown else "")
