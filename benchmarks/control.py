"""The experiments and timings of docs/control-results.md."""

import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Literal
from unittest.mock import patch

import torch

from trl_ext.control import RePPOConfig, train_reppo
from trl_ext.control.grid_encoder import GridEncoder
from trl_ext.control.ppo_learner import PPOLearner

from .timing import now, timed, with_range

PAIR = {"reppo": {}, "ppo_v": {"algorithm": "ppo_v"}}
CONTROLS = {
    "ppo_v_entropy": {"algorithm": "ppo_v", "entropy_bonus": 0.01},
    "ppo_v_lam": {"algorithm": "ppo_v", "lam": 0.8},
    "ppo_q": {"algorithm": "ppo_q"},
    "no_baseline": {"use_baseline": False},
    "no_replacement": {"replace_q": False},
}
STEPS_PER_UPDATE = 1024 * 128
SHORT = 10 * STEPS_PER_UPDATE
# Each has its games, its methods and its steps.
EXPERIMENTS = {
    "breakout": (["Breakout"], PAIR, 10_000_000),
    "games": (["Asterix", "Freeway", "SpaceInvaders"], PAIR, SHORT),
    "sweep": (["Breakout"], {f"m_{m}": {"retries": m} for m in (0.8, 1.0, 1.2, 1.4, 2.0, 3.0)}, SHORT),
    "controls": (["Breakout"], CONTROLS, SHORT),
}


def control_runs(
    root: Path,
    experiments: Sequence[Literal[*EXPERIMENTS]],
    seeds: Sequence[int] = (0, 1, 2),
    total_steps: int | None = None,
):
    """Trains each experiment's runs, or continues them where they stopped. --total_steps replaces their budgets."""
    for experiment in experiments:
        games, methods, steps = EXPERIMENTS[experiment]
        for seed, game, name in product(seeds, games, methods):
            settings = {"env": game, "seed": seed, "total_steps": total_steps or steps, **methods[name]}
            train_reppo(RePPOConfig(output_dir=root / experiment / f"{game}-{name}-{seed}", resume=True, **settings))
        yield f"Finished {root / experiment}."


def control_table(folder: Path):
    """The finished runs of one experiment: the mean over seeds, and their range."""
    finals = defaultdict(list)
    for path in sorted(folder.glob("*/results.json")):
        run = json.loads(path.read_text(encoding="utf-8"))
        config, last = run["config"], run["log_history"][-1]
        if last["step"] + config["num_envs"] * config["rollout_length"] > config["total_steps"]:
            finals[run["task"], run["label"]].append(last)
    for (task, label), logs in finals.items():
        row = {"Game": task, "Method": label, "Seeds": len(logs)}
        for column, name in {"Greedy return": "eval_return", "Training return": "return", "Entropy": "entropy"}.items():
            values = [log[name] for log in logs if name in log]
            row[column] = with_range(values, ".3g") if values else "none ended"
        yield row | {"Capped": f"{fmean(log['eval_capped'] for log in logs):.0%}"}


def control_speed(env: str = "Breakout", updates: int = 3, convolution: bool = False):
    """RePPO's steps a second at the paper's settings, on the cores that it is given, as by `taskset -c 0,1`.

    --updates are timed, after one that compiles the game. --convolution uses the GPU's torso, and not the lookup.
    """
    update, marks = PPOLearner.update, []

    def marked(*inputs):
        metrics, seconds = timed(update, *inputs)
        marks.append((now(), time.process_time(), seconds))
        return metrics

    torso = patch.object(GridEncoder, "forward", GridEncoder.by_convolution) if convolution else nullcontext()
    steps = updates * STEPS_PER_UPDATE
    with tempfile.TemporaryDirectory() as folder, patch.object(PPOLearner, "update", marked), torso:
        train_reppo(RePPOConfig(output_dir=folder, env=env, total_steps=steps + STEPS_PER_UPDATE, eval_episodes=0))
    wall, cpu = marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1]
    yield {
        "Cores": len(os.sched_getaffinity(0)),
        "Threads": torch.get_num_threads(),
        "Steps a second": f"{steps / wall:,.0f}",
        "A second of CPU time": f"{steps / cpu:,.0f}",
        "In the learner": f"{sum(mark[2] for mark in marks[1:]) / wall:.0%}",
    }
