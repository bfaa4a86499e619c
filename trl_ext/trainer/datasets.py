"""The rows that a trainer reads: those for environments, the user's, and those that a plugin chooses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from datasets import Dataset

from trl_ext.collect.seeds import FIRST_HELD_OUT_SEED
from trl_ext.data import checks
from trl_ext.data.held_out import count_held_out
from trl_ext.errors import InputError
from trl_ext.rollout import Problem


def rows_for_new_states(args: Any) -> Dataset:
    """Empty rows that drive TRL's loop in a run without a dataset."""
    if args is None or args.max_steps <= 0:
        raise InputError("With `env` and no `train_dataset`, nothing else ends the run: set `max_steps`.")
    # Whole optimizer steps an epoch, and few epochs.
    micro_steps = args.steps_per_generation * args.num_iterations
    generations = math.lcm(args.gradient_accumulation_steps, micro_steps) // micro_steps * min(args.max_steps, 1000)
    return Dataset.from_dict({"seed": [None] * (generations * args.generation_batch_size // args.num_generations)})


def with_held_out_seeds(dataset: Any) -> Any:
    """Rows without a seed get one by their place, so that every evaluation meets the same states."""

    def seed(row: dict[str, Any], index: int) -> dict[str, Any]:
        return {"seed": FIRST_HELD_OUT_SEED + index if row.get("seed") is None else row["seed"]}

    return dataset.map(seed, with_indices=True) if None in _seeds(dataset) else dataset


def _seeds(dataset: Any) -> list[Any]:
    return checks.column_of(dataset, "seed") if "seed" in checks.first_row(dataset, "evaluation set") else [None]


def named_datasets(trainer: Any) -> dict[str, Any]:
    named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
    held_out = {f"evaluation set {name}".strip(): rows for name, rows in named.items() if rows is not None}
    return {"training set": trainer.train_dataset, **held_out}


def check_datasets(trainer: Any) -> None:
    functions = dict(zip(trainer.reward_func_names, trainer.reward_funcs, strict=True))
    for name, dataset in named_datasets(trainer).items():
        row = checks.first_row(dataset, name)
        checks.check_text_only(row | {"prompt": None}, f"The {name}")
        if trainer._env is not None:
            checks.check_columns(row | dict.fromkeys(checks.EPISODE_COLUMNS), name, functions)
        # These two build the prompts, and may give the reward functions further arguments.
        elif trainer.rollout_func is None and trainer.environment_factories is None:
            checks.check_columns(_visible_columns(trainer, row), name, functions)
            checks.check_prompts(dataset, name, trainer._template.encode, trainer._context_length)
    # The sets are the caller's own choice, and TRL would train on them as they are.
    whole_rows = bool(trainer._env or trainer.rollout_func or trainer.environment_factories)
    is_checked = trainer.eval_dataset is not None and trainer.accelerator.is_main_process
    if is_checked and (count := count_held_out(trainer.train_dataset, trainer.eval_dataset, whole_rows=whole_rows)):
        trainer._reporter.warn(
            f"{count:,} training rows are also in the evaluation set, so its scores are not those of unseen problems. "
            "To drop them, train on `trl_ext.data.without_held_out(train_dataset, eval_dataset)`."
        )


def training_problems(trainer: Any) -> Iterator[Problem]:
    """An episode's prompt is not known until its environment is reset."""
    for row in checks.rows_of(trainer.train_dataset):
        prompt_ids = () if trainer._env else tuple(trainer._template.encode(row["prompt"]))
        yield Problem(_visible_columns(trainer, row), prompt_ids)


def own_rows(trainer: Any, problems: Sequence[int]) -> list[dict[str, Any]]:
    """This process's share of the rows of these problems' groups."""
    size, processes = trainer.num_generations, trainer._processes
    share, spare = divmod(len(problems) * size, processes.count)
    if spare:
        raise ValueError(f"{trainer._stages.names('choose')} must choose rows that the processes can share equally.")
    own = [problems[row // size] for row in range(processes.index * share, (processes.index + 1) * share)]
    read = {problem: _visible_columns(trainer, trainer.train_dataset[problem]) for problem in dict.fromkeys(own)}
    return [dict(read[problem]) for problem in own]


def _visible_columns(trainer: Any, row: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": row["prompt"]} if trainer.args.remove_unused_columns and "prompt" in row else row
