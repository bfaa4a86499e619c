"""The jobs that `growth` and `commands` measure.

Each prepares a case, and returns its work: a function to call, or the arguments of `trl-ext`. Libraries are imported
late, since their time and memory belong to the work that needs them.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from .tiny_inputs import CONTEXT, PROMPTS_PER_STEP, Inputs, Size

REPLIES_PER_COMPLETION = 4
HALF_EQUAL = f"{__name__}:half_equal"
TRAINING = {
    "GRPO": {},
    "RL-PLUS": {"method": ["rl_plus"]},
    "RePO": {"method": ["repo"]},
    "EI": {"method": ["ei"]},
    "Dynamic sampling": {"dynamic_sampling": True},
    "Episodes": {"env": "sokoban"},
    "StarPO-S": {"env": "sokoban", "method": ["starpo"], "filter_keep_fraction": 0.5},
    "Tools": {"env": "tools"},
    "RAPO": {"env": "tools", "method": ["rapo"]},
}


@dataclass(frozen=True)
class Case:
    inputs: Inputs
    size: Size
    folder: Path
    """For the job's output."""
    restart_clock: Callable[[], None] = lambda: None
    """For work of which only the end is to be measured."""


def matching(only, cases):
    """Those of the cases, which are pairs of names, in which the regular expression `only` is found."""
    if not (found := [case for case in cases if re.search(only, " ".join(case))]):
        raise SystemExit(f"No case matches `{only}`. They are: {'; '.join(map(' '.join, cases))}.")
    return found


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def half_equal(prompts, **_):
    """Every other group has equal rewards. A random model would earn nothing, and its update would be skipped."""
    groups = [len(list(rows)) for _, rows in groupby(prompts)]
    return [float(row % 2 and not group % 2) for group, size in enumerate(groups) for row in range(size)]


def make_recipe(case, feature, **settings):
    """Two steps of a feature of `TRAINING`. RAPO also needs `step_buffer`."""
    inputs, size = case.inputs, case.size
    recipe = {
        "model_name_or_path": inputs.model,
        "dataset_name": inputs.problems(size),
        "reward_funcs": ["math", HALF_EQUAL],
        "output_dir": str(case.folder),
        "num_generations": size.group,
        "per_device_train_batch_size": size.group,
        "gradient_accumulation_steps": PROMPTS_PER_STEP,
        "max_completion_length": size.completion,
        "max_steps": 2,
        "shuffle_dataset": False,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
        "dtype": "float32",
        "logging_steps": 1,
        "save_strategy": "no",
    } | TRAINING[feature]
    if "env" in recipe:
        recipe |= {"max_turns": size.turns, "max_turn_length": size.completion // REPLIES_PER_COMPLETION}
        recipe |= {"max_completion_length": CONTEXT, "gradient_accumulation_steps": PROMPTS_PER_STEP // 2}
        recipe["reward_funcs"] = [HALF_EQUAL]
    if recipe.get("env") == "sokoban":
        del recipe["dataset_name"]
        recipe["train_size"] = size.data
    elif "env" in recipe:
        tools = {"search": {"corpus": inputs.corpus(size), "k": 1}, "max_result_characters": 200}
        recipe["env"] = {"name": "tools", "guide": ["search"] * (size.turns - 1), **tools}
    return recipe | settings


def make_trainer(recipe):
    """As a user would in Python."""
    from trl_ext import DynamicSampling, EpisodeConfig, GRPOTrainer, training_states
    from trl_ext.data import load_problems
    from trl_ext.envs.factory import env_factory, reward_named
    from trl_ext.presets import config_class_for

    given = dict(recipe)
    model, rewards = given.pop("model_name_or_path"), list(map(reward_named, given.pop("reward_funcs")))
    dataset = given.pop("dataset_name", None)
    rows = load_problems(dataset) if dataset else training_states(given.pop("train_size"))
    env = env_factory(given.pop("env")) if "env" in given else None
    plugins = [DynamicSampling()] if given.pop("dynamic_sampling", False) else []
    episodes = None
    if env and "method" not in given:  # a method's config has these fields itself
        episodes = EpisodeConfig(max_turns=given.pop("max_turns"), max_turn_length=given.pop("max_turn_length"))
    config = config_class_for(given.pop("method", []))(model_init_kwargs={"dtype": given.pop("dtype")}, **given)
    return GRPOTrainer(model, rewards, config, rows, env=env, episodes=episodes, plugins=plugins)


def trained(recipe, save=False):
    trainer = make_trainer(recipe)
    trainer.train()
    if save:
        trainer.save_model()
    return trainer


def buffer_building(case):
    return ["buffer", case.inputs.trajectories(case.size), *flags(encoder=case.inputs.model, output_dir=case.folder)]


def evaluation(case, **settings):
    size = case.size
    defaults = {"model_name_or_path": case.inputs.model, "use_cpu": True, "dtype": "float32", "output_dir": case.folder}
    defaults |= {"num_samples": size.group, "eval_size": size.data // 100, "max_completion_length": size.completion}
    if "env" not in settings:
        defaults["dataset_name"] = case.inputs.problems(size)
    return ["eval", *flags(**defaults | settings)]


def loading(case):
    return partial(_load, case.inputs.problems(case.size), case.folder)


def _load(file, cache):
    import datasets

    from trl_ext.data import load_problems

    datasets.config.HF_DATASETS_CACHE = cache  # an empty one, so that the file is converted
    load_problems(file)


def grading(case):
    return partial(_grade, case.inputs.problems(case.size), case.size.data // 10)


def _grade(file, count):
    from trl_ext.rewards import math_reward

    rows = list(map(json.loads, Path(file).read_text(encoding="utf-8").splitlines()[:count]))
    math_reward([row["trace"] for row in rows], [row["answer"] for row in rows])
