"""The training loop: play, update, evaluate, save."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm import tqdm

from trl_ext.atomic_write import PARTIAL_SUFFIX
from trl_ext.control.config import RePPOConfig
from trl_ext.control.devices import derived_seed, pick_device
from trl_ext.control.envs import make_envs
from trl_ext.control.files import CHECKPOINT, read_tensors, write_results, write_tensors
from trl_ext.control.playing import Player, evaluate
from trl_ext.control.policy import save_policy
from trl_ext.control.ppo_learner import PPOLearner
from trl_ext.errors import InputError
from trl_ext.secret_settings import without_secrets

_LOCK = ".lock"
_FREE_ON_RESUME = {"output_dir", "resume", "device", "label", "save_interval", "eval_interval"}


def train_reppo(config: RePPOConfig) -> dict[str, Any]:
    """Train RePPO or a baseline into `config.output_dir`, and return what its `results.json` holds."""
    folder, device = Path(config.output_dir), pick_device(config.device)
    with ExitStack() as stack:
        envs = stack.enter_context(closing(make_envs(config, config.num_envs)))
        eval_envs = (
            stack.enter_context(closing(make_envs(config, config.eval_episodes))) if config.eval_episodes else None
        )
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
        except Timeout:
            raise InputError(f"Another process is training in {folder}. Choose another `output_dir`.") from None
        saved, history, label = _saved_run(config, folder)
        config = replace(config, label=config.label or label)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derived_seed(config.seed, "weights"))
            learner = PPOLearner(config, envs.task, device)
        player = Player(envs, derived_seed(config.seed, "environments", len(history)), device)
        if saved:
            learner.restore(_part(saved, "learner/"))
            player.restore(_part(saved, "player/"))

        size, last = config.steps_per_update, config.num_updates
        bar = tqdm(desc=config.label, total=last * size, initial=len(history) * size, unit="step", unit_scale=True)
        stack.enter_context(bar)
        shown: dict[str, float] = {}
        for update in range(len(history) + 1, last + 1):
            log = _train_once(config, learner, player, update)
            if eval_envs and (update % config.eval_interval == 0 or update == last):
                seed = derived_seed(config.seed, "evaluation", update)
                log |= evaluate(learner.network, eval_envs, seed, config.max_eval_steps, device)
            history.append(log)
            shown |= {name: log[name] for name in ("return", "entropy", "eval_return") if name in log}
            bar.set_postfix(shown, refresh=False)
            bar.update(size)
            if update % config.save_interval == 0 and update < last:
                _save(config, learner, player, history)
        return _save(config, learner, player, history)


def _train_once(config: RePPOConfig, learner: PPOLearner, player: Player, update: int) -> dict[str, float]:
    started = time.perf_counter()
    generator = torch.Generator(player.device).manual_seed(derived_seed(config.seed, "update", update))
    rollout = player.roll_out(learner.network, config.rollout_length, generator)
    log = {"step": update * config.steps_per_update, "episodes": len(rollout.episode_returns)}
    metrics = {"return": float(rollout.episode_returns.mean())} if log["episodes"] else {}
    metrics |= learner.update(rollout, update - 1, generator)
    if not all(map(math.isfinite, metrics.values())):
        raise InputError(
            f"Update {update} is not finite, and was not saved. "
            "Scale down the environment's rewards and observations, or lower `learning_rate`."
        )
    return {**log, **metrics, "seconds": time.perf_counter() - started}


def _save(config: RePPOConfig, learner: PPOLearner, player: Player, history: list[dict]) -> dict[str, Any]:
    folder, run = Path(config.output_dir), {"config": without_secrets(asdict(config)), "log_history": history}
    parts = {"learner": learner.state(), "player": player.state()}
    # First, because the other two can be written again from it.
    write_tensors(folder / CHECKPOINT, {f"{p}/{k}": v for p, state in parts.items() for k, v in state.items()}, run)
    save_policy(learner.network, folder)
    return write_results(folder, {"label": config.label, "task": config.env, "seed": config.seed, **run})


def _saved_run(config: RePPOConfig, folder: Path) -> tuple[dict[str, Tensor], list[dict], str]:
    """Its tensors, history and label, or those of a new run."""
    if not any(path.name != _LOCK and path.suffix != PARTIAL_SUFFIX for path in folder.iterdir()):
        return {}, [], config.describe()
    if not (folder / CHECKPOINT).exists():
        raise InputError(f"{folder} is not empty, and holds no run to resume. Choose another `output_dir`.")
    if not config.resume:
        raise InputError(f"{folder} already holds a run. Continue it with `resume`, or choose another `output_dir`.")
    tensors, run = read_tensors(folder / CHECKPOINT)
    # A longer budget only extends a run, unless the learning rate's schedule depends on it.
    free = _FREE_ON_RESUME | (set() if config.anneal_learning_rate else {"total_steps"})
    free |= set() if config.eval_episodes else {"max_eval_steps"}
    stored = without_secrets(run["config"])
    for name, value in without_secrets(asdict(config)).items():
        if name not in free and value != stored[name]:
            raise InputError(f"`{name}` is {value!r}, but the run in {folder} has {stored[name]!r}.")
    if len(run["log_history"]) > config.num_updates:
        done = run["log_history"][-1]["step"]
        raise InputError(
            f"`total_steps` is {config.total_steps:,}, but the run in {folder} has already taken {done:,}."
        )
    return tensors, run["log_history"], run["config"]["label"]


def _part(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
