"""Regret of ReMax and its baselines on bandits drawn from the prior."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

from trl_ext.control.bandits.posteriors import POSTERIORS, Posterior
from trl_ext.control.bandits.strategies import ReMax, softmax, thompson, ucb
from trl_ext.control.config import require_positive
from trl_ext.control.devices import derived_seed, pick_device
from trl_ext.control.files import stamped, write_results
from trl_ext.errors import InputError, require_choice, require_count
from trl_ext.fields import setting, use_plain_numbers

type Strategy = Callable[[Posterior], np.ndarray]
_BASELINES: dict[str, tuple[str, Strategy]] = {
    "softmax": ("Softmax", softmax),
    "ucb": ("UCB", ucb),
    "thompson": ("Thompson", thompson),
}
_ALGORITHMS = (*_BASELINES, "remax")


@dataclass(kw_only=True)
class BanditConfig:
    output_dir: str = setting(None, "the folder for the curves")
    priors: Sequence[str] = setting(tuple(POSTERIORS), "of the arms' means")
    algorithms: Sequence[str] = setting(_ALGORITHMS, "to compare")
    retries: Sequence[float] = setting(None, "ReMax's values of m (default: 2 3)")
    arms: int = setting(10, "of each bandit")
    rounds: int = setting(1000, "pulls on each bandit")
    instances: int = setting(256, "bandits, the same for every algorithm")
    remax_instances: int = setting(None, "how many of them ReMax plays, being far slower (default: at most 64)")
    seed: int = setting(0, "seeds the bandits and the play")
    device: str = setting(None, "the PyTorch device for ReMax (default: a GPU if there is one)")

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        for name, choices in (("priors", POSTERIORS), ("algorithms", _ALGORITHMS)):
            for value in self._listed(name):
                require_choice(name, value, choices)
        for name, least in (("arms", 2), ("rounds", 1), ("instances", 2), ("seed", 0)):
            require_count(name, getattr(self, name), least)
        self.output_dir = self.output_dir and os.path.expanduser(self.output_dir)
        if "remax" not in self.algorithms:
            for name in ("retries", "remax_instances", "device"):
                if getattr(self, name) is not None:
                    raise InputError(f"`{name}` applies only to the algorithm `remax`. Leave it out.")
            return
        self.retries = (2.0, 3.0) if self.retries is None else self.retries
        for value in self._listed("retries"):
            require_positive("retries", value)
        self.remax_instances = min(64, self.instances) if self.remax_instances is None else self.remax_instances
        require_count("remax_instances", self.remax_instances, least=2)
        if self.remax_instances > self.instances:
            raise InputError(f"`remax_instances` is {self.remax_instances}, but `instances` is only {self.instances}.")
        pick_device(self.device)

    def _listed(self, name: str) -> Sequence:
        values = getattr(self, name)
        if not (isinstance(values, list | tuple) and values and len(set(values)) == len(values)):
            raise InputError(f"`{name}` is {values!r}, but must list one or more different values.")
        return values


def run_bandits(config: BanditConfig) -> list[dict[str, Any]]:
    """A result for each prior and algorithm. With an `output_dir`, each is also a subfolder's `results.json`."""
    root = Path(config.output_dir) if config.output_dir else None
    if root:
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise InputError(f"{root} is not empty. Choose another `output_dir`.")
    results = []
    for prior in config.priors:
        random = np.random.default_rng(derived_seed(config.seed, prior))
        [means] = POSTERIORS[prior](config.instances, config.arms, random).sample(1)
        for name, label, strategy, instances in _contestants(config):
            random = np.random.default_rng(derived_seed(config.seed, f"{prior}/{name}"))
            posterior = POSTERIORS[prior](instances, config.arms, random)
            regrets = _play(strategy, posterior, means[:instances], config.rounds, f"{label}, {prior}")
            header = {"label": label, "task": f"{prior.capitalize()} bandit", "seed": config.seed}
            results.append(stamped({**header, "config": asdict(config), **_summary(regrets)}))
            if root:
                (folder := root / f"{prior}-{name}").mkdir()
                write_results(folder, results[-1])
    return results


def _contestants(config: BanditConfig) -> Iterator[tuple[str, str, Strategy, int]]:
    for name in config.algorithms:
        if name in _BASELINES:
            yield name, *_BASELINES[name], config.instances
            continue
        for m in config.retries:
            strategy = ReMax(m, (config.remax_instances, config.arms), pick_device(config.device))
            yield f"remax_{m}", f"ReMax (m = {m:g})", strategy, config.remax_instances


def _play(strategy: Strategy, posterior: Posterior, means: np.ndarray, rounds: int, title: str) -> np.ndarray:
    """`[rounds, instances]`: the regret so far."""
    chosen = np.empty((rounds, len(means)))
    for turn in trange(rounds, desc=title, unit="round", leave=False, delay=1):
        arms = strategy(posterior)
        chosen[turn] = means[np.arange(len(means)), arms]
        posterior.observe(arms, posterior.pay(chosen[turn]))
    return (means.max(axis=1) - chosen).cumsum(axis=0)


def _summary(regrets: np.ndarray) -> dict[str, Any]:
    instances = regrets.shape[1]
    means, errors = regrets.mean(axis=1).tolist(), (regrets.std(axis=1, ddof=1) / instances**0.5).tolist()
    history = [
        {"step": step, "regret": mean, "regret_low": mean - 1.96 * error, "regret_high": mean + 1.96 * error}
        for step, (mean, error) in enumerate(zip(means, errors, strict=True), 1)
    ]
    return {"instances": instances, "regret": means[-1], "standard_error": errors[-1], "log_history": history}
