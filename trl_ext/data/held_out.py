"""Keeps held-out problems out of training."""

import hashlib
import json
import logging
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy
from datasets import Dataset, IterableDataset

from trl_ext.errors import InputError
from trl_ext.streams import rows_of

logger = logging.getLogger("trl_ext")


def hold_out(rows: Dataset, count: int, *, whole_rows: bool = False) -> tuple[Dataset, Dataset]:
    """The rows to train on, and `count` distinct problems that are not among them."""
    keys = _keys(rows, whole_rows)
    if count >= (distinct := len(set(keys))):
        raise InputError(f"`eval_size` is {count}, but there are only {distinct} distinct problems. Lower it.")
    # Not by the run's seed, so that runs are compared on the same problems. Checkpoints resume in this order.
    order = numpy.random.default_rng(0).permutation(len(keys)).tolist()
    held: dict[bytes, int] = {}
    for index in order:
        if len(held) < count:
            held.setdefault(keys[index], index)
    kept = [index for index in order if keys[index] not in held]
    if repeats := len(keys) - len(kept) - count:
        logger.warning(f"Left out {repeats:,} training rows that repeat a held-out problem.")
    return rows.select(kept), rows.select(held.values())


def without_held_out(train: Any, held_out: Any, *, whole_rows: bool = False) -> Any:
    """`train` without the problems of `held_out`, which is a dataset or a dictionary of them.

    Rows hold the same problem if their prompts agree, apart from system messages and spacing. An environment builds
    its prompt from any column, so for one, set `whole_rows`.
    """
    held = _held_keys(held_out, whole_rows)
    if isinstance(train, IterableDataset):
        return train.filter(lambda row: _key(row, whole_rows) not in held)
    kept = [index for index, key in enumerate(_keys(train, whole_rows)) if key not in held]
    if len(kept) == len(train):
        return train
    if not kept:
        raise InputError(
            "Every training problem is also in the evaluation set, so none is left to train on. Evaluate on other "
            "problems. In a recipe, `eval_size` alone holds some out of the training set."
        )
    logger.warning(f"Left out {len(train) - len(kept):,} training rows that the evaluation set also holds.")
    return train.select(kept) if isinstance(train, Dataset) else [train[index] for index in kept]


def count_held_out(train: Any, held_out: Any, *, whole_rows: bool = False) -> int:
    """How many rows `without_held_out` would drop. Of a stream, only the first rows are read."""
    return sum(map(_held_keys(held_out, whole_rows).__contains__, _keys(train, whole_rows)))


def _held_keys(held_out: Any, whole_rows: bool) -> set[bytes]:
    parts = held_out.values() if isinstance(held_out, Mapping) else [held_out]
    return {key for part in parts for key in _keys(part, whole_rows)}


def _keys(rows: Any, whole_rows: bool) -> list[bytes]:
    if not whole_rows and isinstance(rows, Dataset) and not rows.format["type"] and "prompt" in rows.column_names:
        rows = rows.select_columns("prompt")  # traces are slow to read
    return [_key(row, whole_rows) for row in rows_of(rows)]


def _key(row: Mapping[str, Any], whole_rows: bool) -> bytes:
    if whole_rows or not (prompt := row.get("prompt")):
        texts = [json.dumps(dict(row), sort_keys=True, default=str)]
    else:
        texts = [prompt] if isinstance(prompt, str) else [str(m["content"]) for m in prompt if m["role"] != "system"]
    words = unicodedata.normalize("NFC", " ".join(texts)).split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).digest()
