"""From a file's, a benchmark's or a Hub dataset's name to its rows."""

import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import load_dataset

from trl_ext.data.benchmarks import BENCHMARKS, Benchmark
from trl_ext.errors import InputError, suggest
from trl_ext.row_files import SUFFIXES, TABLE_BATCH, Row, existing_file, file_rows, table_rows

logger = logging.getLogger("trl_ext")


@dataclass(frozen=True)
class DataSource:
    label: str
    version: Any
    """Changes whenever the rows do."""
    rows: Callable[[Collection[str]], Iterator[Row]]
    """Takes the names of columns that are expected."""


def is_file_name(source: str) -> bool:
    return Path(source).suffix.lower() in SUFFIXES or Path(source).expanduser().is_file()


def benchmark_of(name: str, config: str | None = None) -> Benchmark | None:
    """By its own name, or by its name and configuration on the Hub."""
    on_hub = (each for each in BENCHMARKS.values() if (each.hub_name, each.config) == (name, config or each.config))
    return BENCHMARKS.get(name) or (matches[0] if len(matches := list(on_hub)) == 1 else None)


def open_source(source: str | os.PathLike[str], split: str | None, config: str | None, held_out: bool) -> DataSource:
    name = os.fspath(source)
    if is_file_name(name):
        file = existing_file(name)
        if split not in (None, "train") or config is not None:
            raise InputError(f"{name} is a file, so it has no splits or configurations. Remove that setting.")
        with file.open("rb") as content:  # not its time stamp, which a quick edit or a copy may leave as it was
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        return DataSource(name, digest, lambda names: file_rows(file, names))

    benchmark = benchmark_of(name, config)
    if held_out:
        split = split or (benchmark.test_split if benchmark else "test")
    if benchmark and name in BENCHMARKS:
        if not (split := split or benchmark.train_split):
            raise InputError(
                f"`{name}` is only a test set, so training on it would spoil its scores. Evaluate on it, with "
                f"`load_held_out` or `eval_dataset_name`, or else ask for its split, `{benchmark.test_split}`."
            )
        name, config = benchmark.hub_name, config or benchmark.config
    elif benchmark and not split and benchmark.test_split == "train":
        logger.warning(f"{name} is a test set, though its split is named `train`. Training on it spoils its scores.")
    split = split or "train"
    try:
        dataset = load_dataset(name, config, split=split)
    except Exception as error:  # `datasets` lets each backend's own errors through
        cause = str(error.__cause__ or error).strip() or "it has no rows"
        hint = "" if "/" in name else suggest(name.lower(), BENCHMARKS)
        raise InputError(f"Cannot load the dataset {name}: {cause}{hint}") from error
    label = f"{name} ({f'{config}, ' if config else ''}split {split})"
    return DataSource(label, dataset._fingerprint, lambda _: table_rows(dataset.with_format("arrow").iter(TABLE_BATCH)))
