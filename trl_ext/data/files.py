"""The rows of a file, one at a time, each value as it was written."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from datasets import ClassLabel, Features

from trl_ext.data.csv_rows import csv_rows
from trl_ext.data.json_rows import json_rows
from trl_ext.data.rows import Row
from trl_ext.errors import InputError

SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv")
TABLE_BATCH = 256


def is_file_name(source: str) -> bool:
    return Path(source).suffix.lower() in SUFFIXES or Path(source).expanduser().is_file()


def existing_file(path: str | os.PathLike[str], suffixes: Collection[str] = SUFFIXES) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if file.suffix.lower() not in suffixes:
        raise InputError(f"Cannot read {path}: save it as one of {', '.join(suffixes)}.")
    return file


def file_rows(file: Path, names: Collection[str]) -> Iterator[Row]:
    """`names` are columns that a row may have, which tell a header from a title, and a row from a wrapper."""
    try:
        if file.suffix.lower() == ".parquet":
            with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
                yield from table_rows(table.iter_batches(TABLE_BATCH, use_threads=False))
        else:
            with file.open("rb") as raw:  # Excel's "Unicode text" and PowerShell's `>` write UTF-16
                encoding = json.detect_encoding(raw.read(4))
            yield from (csv_rows if file.suffix.lower() in (".csv", ".tsv") else json_rows)(file, encoding, names)
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {file}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {file}: {error}") from error


def table_rows(batches: Iterable[Any]) -> Iterator[Row]:
    number, features = 0, Features()
    for batch in batches:
        if not number and b"huggingface" in (batch.schema.metadata or ()):
            features = Features.from_arrow_schema(batch.schema)
        columns = batch.to_pydict()
        for name, feature in features.items():
            if isinstance(feature, ClassLabel) and name == "answer":  # MMLU stores its letters so
                columns[name] = [None if n is None or n < 0 else feature.names[n] for n in columns[name]]
            elif "Json(" in repr(feature):  # how `datasets` stores values that differ in shape
                columns[name] = features.decode_column(columns[name], name)
        for values in zip(*columns.values(), strict=True):
            number += 1
            yield Row(f"row {number}", dict(zip(columns, values, strict=True)))
