"""From rows to a dataset on disk, a batch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets import Dataset, Features, Json, Value
from datasets.fingerprint import Hasher
from filelock import FileLock

from trl_ext.data.rows import as_text
from trl_ext.drafts import drafted

_BATCH = 500
_BLOCK_BYTES = 4 << 20  # opening the file brings a few pages of each block into memory
_LONGEST_TYPE = 5000  # objects with new keys in each row would otherwise take quadratic space
_TEXT, _JSON = "text", "json"  # for columns whose values fit no one Arrow type
_MISFIT = (pyarrow.ArrowException, OverflowError, TypeError, UnicodeError)

type Rows = Callable[[], Iterable[dict[str, Any]]]


def stored(key: Any, rows: Rows, summary: Callable[[], str] = str) -> tuple[Dataset, str]:
    """`key` is all that the rows depend on. Processes that ask for the same one share one conversion and one file."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "trl_ext")
    folder.mkdir(parents=True, exist_ok=True)
    name = Hasher.hash(repr((key, _code(), datasets.__version__)))
    table, note = folder / f"{name}.arrow", folder / f"{name}.txt"
    with FileLock(folder / f"{name}.lock"):
        if not (table.exists() and note.exists()):
            with drafted(table) as draft:
                kinds: dict[str, Any] = {}
                while not _write(rows(), draft, kinds):
                    pass
                note.write_text(summary(), encoding="utf-8")
    return Dataset.from_file(str(table)), note.read_text(encoding="utf-8")


@cache
def _code() -> str:
    """Another version of the loader may read the same file differently."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("data/*.py"), *package.glob("rewards/*.py")])
    return Hasher.hash_bytes([file.read_bytes() for file in files])


def _write(rows: Iterable[dict[str, Any]], file: Path, kinds: dict[str, Any]) -> bool:
    """Whether the first batch's types held to the end. If not, `kinds` now has those that do, for a second pass."""
    tables = (_table(batch, kinds) for batch in _batches(rows))
    held = [next(tables)]
    first_kinds, schema, size = dict(kinds), _schema(kinds), held[0].nbytes
    with pyarrow.ipc.new_stream(str(file), schema) as writer:

        def flush() -> None:
            # Not `Table.cast`, which breaks a list of nulls even where its type stays the same.
            writer.write_table(pyarrow.table(pyarrow.concat_tables(held).combine_chunks().columns, schema=schema))
            held.clear()

        for table in tables:
            if kinds == first_kinds:
                if size > _BLOCK_BYTES:
                    flush()
                    size = 0
                held.append(table)
                size += table.nbytes
        flush()
    return kinds == first_kinds


def _table(batch: list[dict[str, Any]], kinds: dict[str, Any]) -> Any:
    names = dict.fromkeys([*kinds, *(name for row in batch for name in row)])
    return pyarrow.table({name: _array(name, [row.get(name) for row in batch], kinds) for name in names})


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch = []
    for row in rows:
        batch.append(row)
        if len(batch) == _BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def _array(name: str, values: list[Any], kinds: dict[str, Any]) -> Any:
    """Widens `kinds[name]` until it holds the values."""
    kind = kinds.get(name, pyarrow.null())
    if not isinstance(kind, str):
        try:
            array = pyarrow.array(values)
            if array.type != kind:
                both = [pyarrow.schema({name: each}) for each in (kind, array.type)]
                kind = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
                array = pyarrow.array(values, kind)
            if len(str(kind)) < _LONGEST_TYPE:
                kinds[name] = kind
                return array
        except _MISFIT:
            pass
        kind = _JSON if pyarrow.types.is_nested(kind) else _TEXT
    kinds[name] = _JSON if any(isinstance(value, list | dict) for value in values) else kind
    if kinds[name] == _TEXT:
        return pyarrow.array([_encodable(as_text(value)) for value in values], pyarrow.string())
    return pyarrow.array([None if v is None else json.dumps(v, default=str) for v in values], pyarrow.string())


def _encodable(text: str | None) -> str | None:
    """JSON can hold half of a surrogate pair."""
    return text and text.encode(errors="backslashreplace").decode()


def _schema(kinds: Mapping[str, Any]) -> Any:
    typed = Features.from_arrow_schema(pyarrow.schema({n: k for n, k in kinds.items() if not isinstance(k, str)}))
    mixed = {_TEXT: Value("string"), _JSON: Json()}
    return Features({name: typed[name] if name in typed else mixed[kind] for name, kind in kinds.items()}).arrow_schema
