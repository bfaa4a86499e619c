"""From rows to a dataset on disk, a batch at a time."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import batched, chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets import Dataset
from datasets.fingerprint import Hasher
from filelock import FileLock

from trl_ext.atomic_write import atomic_write
from trl_ext.data.cells import as_text

_BATCH = 1000
_LONGEST_TYPE = 5000  # objects with new keys in each row would otherwise take quadratic space


def stored(key: Any, rows: Callable[[], Iterable[dict[str, Any]]], summary: Callable[[], str]) -> tuple[Dataset, str]:
    """`key` is all that the rows depend on. Processes that ask for the same one share one conversion and one file."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "trl_ext")
    folder.mkdir(parents=True, exist_ok=True)
    name = Hasher.hash(repr((key, _code(), datasets.__version__)))
    table, note = folder / f"{name}.arrow", folder / f"{name}.txt"
    with FileLock(folder / f"{name}.lock"):
        if not (table.exists() and note.exists()):
            with atomic_write(table) as unfinished:
                types: dict[str, Any] = {}
                while not _write(rows(), unfinished, types):
                    pass
                note.write_text(summary(), encoding="utf-8")
    return Dataset.from_file(str(table)), note.read_text(encoding="utf-8")


@cache
def _code() -> str:
    """Another version of the loader may read the same file differently."""
    package = Path(__file__).parents[1]
    files = sorted([package / "row_files.py", *package.glob("data/*.py"), *package.glob("rewards/*.py")])
    return Hasher.hash_bytes([file.read_bytes() for file in files])


def _write(rows: Iterable[dict[str, Any]], file: Path, types: dict[str, Any]) -> bool:
    """Whether the first batch's types held to the end. If not, `types` now has those that do, for a second pass."""
    tables = (
        pyarrow.table({name: _array(name, batch, types) for name in dict.fromkeys(chain(types, *batch))})
        for batch in batched(rows, _BATCH, strict=False)
    )
    first = next(tables)
    first_types = dict(types)
    with pyarrow.ipc.new_stream(str(file), first.schema) as writer:
        for table in chain([first], tables):
            if types == first_types:
                writer.write_table(table)
    return types == first_types


def _array(name: str, batch: Iterable[dict[str, Any]], types: dict[str, Any]) -> Any:
    """Widens `types[name]` until it holds the values. Those that fit no one Arrow type are kept as text or JSON."""
    values, known = [row.get(name) for row in batch], types.get(name, pyarrow.null())
    if not isinstance(known, str):
        with suppress(pyarrow.ArrowException, OverflowError, TypeError, UnicodeError):
            array = pyarrow.array(values)
            both = [pyarrow.schema({name: each}) for each in (known, array.type)]
            wider = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
            if len(str(wider)) < _LONGEST_TYPE:
                types[name] = wider
                return array if array.type == wider else pyarrow.array(values, wider)
        known = "json" if pyarrow.types.is_nested(known) else "text"
    types[name] = "json" if any(isinstance(value, list | dict) for value in values) else known
    if types[name] == "json":
        return pyarrow.array([None if v is None else json.dumps(v, default=str) for v in values], pyarrow.json_())
    # JSON can hold half of a surrogate pair.
    texts = [None if v is None or v != v else as_text(v).encode(errors="backslashreplace") for v in values]
    return pyarrow.array(texts, pyarrow.string())
