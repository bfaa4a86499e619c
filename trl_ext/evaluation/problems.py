"""The sets of distinct problems that an evaluation is asked for."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from datasets import Dataset

from trl_ext.collect.episode_config import LoopConfig
from trl_ext.collect.seeds import DEFAULT_HELD_OUT_STATES, held_out_states
from trl_ext.data.benchmarks import BENCHMARKS
from trl_ext.data.config import GENERATED_DATASET
from trl_ext.data.loading import default_reward, hints_spelled, load_held_out, load_rows
from trl_ext.data.prompts import has_images, with_system_prompt
from trl_ext.data.sources import is_file_name
from trl_ext.data.word_problems import word_problems
from trl_ext.envs.factory import reward_named
from trl_ext.envs.mix import Mix
from trl_ext.envs.protocol import Env, close
from trl_ext.envs.tool_env import ToolEnv
from trl_ext.errors import InputError, suggest
from trl_ext.evaluation.config import EvalConfig
from trl_ext.measures import problem_key
from trl_ext.streams import rows_of
from trl_ext.tools.crates import CRATES, crate_questions

_COLUMNS = [f.name for f in fields(EvalConfig) if f.name.startswith(("prompt_", "answer_"))]
_LOADING = ("dataset_split", "dataset_config", *_COLUMNS)
_HINTS = {name: f"`{name}` (the flag `--{name}`)" for name in (*_COLUMNS, "reward")}
_HINTS |= {"dataset_answer_column": _HINTS["answer_column"], "reward_funcs": _HINTS["reward"]}


@dataclass
class ProblemSet:
    name: str
    rows: Dataset
    reward: Callable[..., Any] | None
    """`None` in an environment."""
    places: dict[str, list[int]] = field(default_factory=dict)
    """The rows that hold each problem."""

    def row(self, key: str) -> dict[str, Any]:
        return self.rows[self.places[key][0]]


def problem_sets(dataset: Any, reward: Any, env: Callable[[], Env] | None, config: EvalConfig) -> list[ProblemSet]:
    has_env = env is not None
    if has_env:
        config.refuse("with `env`, which gives its own", "system_prompt")
        if reward is not None:
            raise InputError("`reward` has no effect with `env`, whose return is the reward. Remove it.")
    else:
        config.refuse("without `env`", *(f.name for f in fields(LoopConfig)))
        if dataset is None:
            raise InputError("There is nothing to evaluate on. Give a dataset, an environment, or both.")
        if config.temperature == 0 and config.num_samples > 1:
            raise InputError("At `temperature` 0 all samples of a problem are the same. Set `num_samples` to 1.")
    if dataset is None:
        dataset = {"states": held_out_states(config.eval_size or DEFAULT_HELD_OUT_STATES)}
    sources = _named(dataset)
    if not any(isinstance(s, str | os.PathLike) and s not in (GENERATED_DATASET, CRATES) for s in sources.values()):
        config.refuse("unless the dataset is a file or on the Hub", *_LOADING)

    sets: list[ProblemSet] = []
    for name, source in sources.items():
        rows = _load(name, source, env, config)
        origin = source if isinstance(source, str | os.PathLike) else ""
        with hints_spelled(_HINTS):
            chosen = None if has_env else reward or default_reward(origin, rows)
        function = reward_named(chosen) if isinstance(chosen, str) else chosen
        if not (has_env or callable(function)):
            raise InputError(f"`reward` is {reward!r:.80}, but must be one function, or its name.")
        sets += _distinct(name, rows, function, config)
    return sets


def _named(dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, Mapping):
        return {str(name): source for name, source in dataset.items()}
    is_several = isinstance(dataset, list | tuple) and not all(isinstance(row, Mapping) for row in dataset)
    named: dict[str, Any] = {}
    for source in dataset if is_several else [dataset]:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "problems"
        name = Path(name).stem if is_file_name(name) else name
        if name in named:
            raise InputError(f"Two datasets would be called `{name}`. Rename one, or give a mapping from names.")
        named[name] = source
    return named


def _load(name: str, source: Any, env: Callable[[], Env] | None, config: EvalConfig) -> Dataset:
    if isinstance(source, str) and source == GENERATED_DATASET:
        return word_problems(split="test", system_prompt=config.system_prompt)
    if isinstance(source, str) and source == CRATES:
        source = crate_questions("test")
    if isinstance(source, str | os.PathLike):
        if env is not None and source not in BENCHMARKS and not _asks_questions(env):
            config.refuse("with this `env`, which reads the rows as they are", *_COLUMNS)
            return load_rows(os.fspath(source), split=config.dataset_split, config=config.dataset_config, held_out=True)
        options = {option.removeprefix("dataset_"): getattr(config, option) for option in _LOADING}
        with hints_spelled(_HINTS):
            return load_held_out(source, system_prompt=config.system_prompt, **options)
    rows = Dataset.from_list(list(source)) if isinstance(source, list | tuple) else source
    if not isinstance(rows, Dataset) or not len(rows):
        raise InputError(f"`{name}` is {source!r:.80}, but must be a name, a file, or a `Dataset` or list with rows.")
    if config.system_prompt is None or "prompt" not in rows.column_names:
        return rows

    def opened(prompt: Any) -> dict[str, Any]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return {"prompt": with_system_prompt(messages, config.system_prompt)}

    return rows.map(opened, input_columns="prompt", remove_columns="prompt", keep_in_memory=True)


def _asks_questions(env: Callable[[], Env]) -> bool:
    part: Any = env()
    close(part)
    while part is not None and not isinstance(part, ToolEnv):  # wrappers keep what they wrap as `env`
        if isinstance(part, Mix):
            return any(map(_asks_questions, part.factories))
        part = getattr(part, "__dict__", {}).get("env")
    return part is not None


def _distinct(name: str, rows: Dataset, reward: Any, config: EvalConfig) -> Iterator[ProblemSet]:
    column, sets = config.split_by, {}
    if column is not None and column not in rows.column_names:
        raise InputError(f"`split_by` is `{column}`, which {name} lacks.{suggest(column, rows.column_names)}")
    for index, row in enumerate(rows_of(rows)):
        if reward is not None and has_images(row):  # an environment reads its own columns
            raise InputError(f"Row {index} of {name} has an image, and trl-ext reads text only. Remove such rows.")
        part = name if column is None else f"{name}/{row[column]}"
        if part not in sets:
            sets[part] = ProblemSet(part, rows, reward)
        if config.system_prompt is not None and "prompt" in row:  # so that it can be paired with one without
            row["prompt"] = row["prompt"][1:]
        places, key = sets[part].places, problem_key(row)
        if key in places or len(places) != config.eval_size:
            places.setdefault(key, []).append(index)
    yield from sets.values()
