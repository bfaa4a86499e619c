"""The training and held-out sets that a recipe names."""

from typing import Any

from datasets import Dataset

from trl_ext.cli.recipe_file import read_yaml_value
from trl_ext.collect.seeds import held_out_states, training_states
from trl_ext.data import load_problems, word_problems
from trl_ext.data.config import GENERATED_DATASET, DataConfig
from trl_ext.data.held_out import hold_out, without_held_out
from trl_ext.data.loading import hints_spelled, load_rows
from trl_ext.errors import InputError
from trl_ext.tools.crates import CRATES, crate_questions

_GENERATED = (GENERATED_DATASET, CRATES)
_COLUMN_OPTIONS = ("prompt_column", "answer_column", "answer_format", "trace_column")


def load_datasets(data: DataConfig) -> tuple[Dataset | None, Dataset | None]:
    if data.eval_size is not None and data.eval_size < 0:
        raise InputError(f"`eval_size` is {data.eval_size}, but must be 0 or more.")
    if data.train_size is not None and data.train_size < 1:
        raise InputError(f"`train_size` is {data.train_size}, but must be 1 or more.")
    if data.eval_dataset_config and not data.eval_dataset_name:
        raise InputError("`eval_dataset_config` needs `eval_dataset_name`.")
    for prefix in ("dataset", "eval_dataset"):
        if (columns := _columns(data, prefix)) and not getattr(data, f"{prefix}_name"):
            raise InputError(f"`{prefix}_{next(iter(columns))}` needs `{prefix}_name`.")
    if data.prompt_template and not (data.dataset_name or data.eval_dataset_name):
        raise InputError("`prompt_template` needs `dataset_name`.")
    if data.env and data.system_prompt is not None:
        raise InputError("`system_prompt` cannot be combined with `env`, which gives its own. Set the game's `system`.")

    if data.dataset_name:
        train, held_out = _split(data, _load(data, "dataset", data.dataset_train_split))
        return _first(train.shuffle(seed=0), data.train_size) if data.train_size else train, held_out
    if (
        data.dataset_config
        or data.dataset_train_split not in (None, "train")
        or (data.dataset_test_split and not data.eval_dataset_name)
    ):
        raise InputError("A dataset's configuration or split is set, but `dataset_name` is not.")
    states = training_states(data.train_size) if data.train_size else None
    if data.eval_dataset_name and data.eval_size != 0:
        return states, _first(_held_out(data, "eval_dataset"), data.eval_size)
    return states, held_out_states(data.eval_size) if data.eval_size else None


def _split(data: DataConfig, train: Dataset) -> tuple[Dataset, Dataset | None]:
    if data.eval_size == 0:
        return train, None
    if data.eval_dataset_name or data.dataset_test_split or (data.eval_size and data.dataset_name in _GENERATED):
        held_out = _held_out(data, "eval_dataset" if data.eval_dataset_name else "dataset")
        return without_held_out(train, held_out, whole_rows=_is_raw(data)), _first(held_out, data.eval_size)
    return hold_out(train, data.eval_size, whole_rows=_is_raw(data)) if data.eval_size else (train, None)


def _held_out(data: DataConfig, prefix: str) -> Dataset:
    return _load(data, prefix, data.dataset_test_split, held_out=True)


def _first(rows: Dataset, count: int | None) -> Dataset:
    return rows.take(min(count or len(rows), len(rows)))


def _load(data: DataConfig, prefix: str, split: str | None, held_out: bool = False) -> Dataset:
    """The dataset whose settings begin with `prefix`."""
    name, config, columns = getattr(data, f"{prefix}_name"), getattr(data, f"{prefix}_config"), _columns(data, prefix)
    spelled = {option: f"`{prefix}_{option}`" for option in _COLUMN_OPTIONS}
    # An evaluation set that names its own column of problems may lack those of the template.
    if data.prompt_template and not (prefix == "eval_dataset" and data.eval_dataset_prompt_column):
        columns["prompt_template"] = data.prompt_template
    if columns and (_is_raw(data) or name in _GENERATED):
        option = next(iter(columns))
        raise InputError(f"`{name}` is read as it is. Remove {spelled.get(option, f'`{option}`')}.")
    if name in _GENERATED:
        if config is not None:
            raise InputError(f"`{name}` has no configurations. Remove `{prefix}_config`.")
        split = split or ("test" if held_out else "train")
        if name == CRATES:
            return Dataset.from_list(crate_questions(split))
        return word_problems(split=split, system_prompt=data.system_prompt)
    if _is_raw(data):
        return load_rows(name, split=split, config=config, held_out=held_out)
    with hints_spelled(spelled):
        return load_problems(
            name, split=split, config=config, held_out=held_out, system_prompt=data.system_prompt, **columns
        )


def _columns(data: DataConfig, prefix: str) -> dict[str, Any]:
    return {name: value for name in _COLUMN_OPTIONS if (value := getattr(data, f"{prefix}_{name}", None))}


def _is_raw(data: DataConfig) -> bool:
    """Environments other than `tools` read their own columns."""
    return bool(data.env and "tools" not in _names(read_yaml_value(data.env)))


def _names(env: Any) -> list[Any]:
    if isinstance(env, list):
        return [name for part in env for name in _names(part)]
    return [env.get("name") if isinstance(env, dict) else env]
