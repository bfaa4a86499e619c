"""The rows of a JSON, CSV or Parquet file, one at a time, each value as it was written.

Arrow and pandas give a column one type, which rewrites `007`, `1.50` and long integers, so `json` and `csv` parse.
"""

import csv
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

import pyarrow.parquet
from datasets import ClassLabel, Features

from trl_ext.errors import InputError

TYPED_SUFFIXES = (".jsonl", ".json", ".parquet")
SUFFIXES = (*TYPED_SUFFIXES, ".csv", ".tsv")
TABLE_BATCH = 256
MOST_CHARACTERS = 50_000_000
MOST_DEPTH = 32
_TOO_LONG = f"it passes the limit of {MOST_CHARACTERS:,} characters for one row"
_TOO_DEEP = f"it passes the limit of {MOST_DEPTH} levels of lists and objects within one another"
_CHUNK = 1 << 20
_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_LIST_MARK = re.compile(r"\s*(?:(?P<end>(?:[\[,]\s*)?\])|[\[,])\s*")


@dataclass(slots=True)
class Row:
    place: str
    """Such as "line 3", counting from 1."""
    values: Any
    """A dictionary, unless there is a `fault`."""
    fault: str | None = None
    """Why it cannot be read. The caller decides whether that costs the row or the file."""
    skipped: str | None = None
    """What it is, if it is no data: a title, say."""
    separator: str = ","
    """Spreadsheets use another one where the comma is the decimal mark."""


class _WrittenFloat(float):
    """Keeps `1.50` from becoming `1.5`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _integer(text: str) -> int | str:
    """One that 64 bits cannot hold stays text."""
    return int(text) if len(text) < 21 and abs(int(text)) < 2**63 else text


DECODER = json.JSONDecoder(parse_float=_WrittenFloat, parse_int=_integer, strict=False)


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Final Answer` and `finalAnswer` are `final_answer`."""
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", column.strip()).lower()


def existing_file(path: str | os.PathLike[str], suffixes: Collection[str] = SUFFIXES) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if file.suffix.lower() not in suffixes:
        raise InputError(f"Cannot read {path}: save it as one of {', '.join(suffixes)}.")
    return file


def file_rows(file: Path, names: Collection[str]) -> Iterator[Row]:
    """`names` are columns that a row may have, which tell a header from a title, and a row from a wrapper."""
    suffix = file.suffix.lower()
    try:
        if suffix == ".parquet":
            with pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False) as table:
                yield from table_rows(table.iter_batches(TABLE_BATCH, use_threads=False))
            return
        with file.open("rb") as raw:
            encoding = json.detect_encoding(start := raw.read(_CHUNK))
        opening = start.decode(encoding, "replace").lstrip()[:1]
        is_lines = suffix == ".jsonl" and opening != "["  # where a broken line costs only itself
        with file.open(encoding=encoding, errors="surrogateescape" if is_lines else "strict") as text:
            if suffix not in TYPED_SUFFIXES:
                yield from _csv_rows(text, names)
            elif is_lines or (opening != "[" and _holds_lines(text)):
                yield from (_line_row(f"line {n}", line) for n, line in enumerate(_lines(text), 1) if line.strip())
            elif opening:
                items = _list_items(text) if opening == "[" else _unwrapped(DECODER.decode(text.read()), names)
                yield from (_row(f"row {number}", item) for number, item in enumerate(items, 1))
    except UnicodeError as error:
        raise InputError(f"Cannot read {file}: it is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"Cannot read {file}: {_TOO_DEEP}.") from error
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {file}: {error}") from error


def table_rows(batches: Iterable[Any]) -> Iterator[Row]:
    numbers = count(1)
    for batch in batches:
        columns = batch.to_pydict()
        features = Features.from_arrow_schema(batch.schema) if b"huggingface" in (batch.schema.metadata or ()) else None
        for name, feature in features.items() if features else ():
            if isinstance(feature, ClassLabel) and name == "answer":  # MMLU stores its letters so
                columns[name] = [None if n is None or n < 0 else feature.names[n] for n in columns[name]]
            elif "Json(" in repr(feature):  # how `datasets` stores values that differ in shape
                columns[name] = Features({name: feature}).decode_column(columns[name], name)
        for values in zip(*columns.values(), strict=True):
            yield _row(f"row {next(numbers)}", dict(zip(columns, values, strict=True)))


def _row(place: str, values: Any) -> Row:
    if not isinstance(values, dict):
        return Row(place, values, "it is not an object")
    level: list[Any] = [values]
    size = 0
    for _ in range(MOST_DEPTH):
        outer, level = level, []
        for each in outer:
            for value in each.values() if isinstance(each, dict) else each:
                if isinstance(value, str):
                    size += len(value)
                elif isinstance(value, (list, dict)):
                    level.append(value)
        if not level:
            return Row(place, values, _TOO_LONG if size > MOST_CHARACTERS else None)
    return Row(place, values, _TOO_DEEP)


def _lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS:
            raise ValueError(f"line {number} is too long: {_TOO_LONG}.")
        yield line


def _holds_lines(text: TextIO) -> bool:
    """`Dataset.to_json` writes lines under any suffix."""
    start = text.read(MOST_CHARACTERS)
    text.seek(0)
    return bool(re.match(r"\s*\{.*\}\s*\n\s*\{", start))


def _line_row(place: str, line: str) -> Row:
    line = line.lstrip("\ufeff").strip()  # files that were joined keep their byte-order marks
    if not line or line.startswith(("#", "//", "```")):
        return Row(place, {}, skipped="comments and code fences")
    try:
        line.encode()  # fails on bytes that were not decoded
        return _row(place, DECODER.decode(line))
    except json.JSONDecodeError as error:
        return Row(place, {}, f"bad JSON ({error.msg}: character {error.pos + 1})")
    except UnicodeEncodeError:
        return Row(place, {}, "it is not UTF-8 text; save the file as UTF-8")


def _list_items(text: TextIO) -> Iterator[Any]:
    """The items of a list that need not fit in memory. Where one fails to parse, the rest of it may be still unread."""
    held, start, line = text.read(_CHUNK), 0, 1
    while not ((mark := _LIST_MARK.match(held, start)) and mark["end"]):
        try:
            if not mark:
                raise json.JSONDecodeError("Expecting ',' or ']'", held, len(held) - len(held[start:].lstrip()))
            item, start = DECODER.raw_decode(held, mark.end())
        except json.JSONDecodeError as error:
            is_full = len(held) - start > MOST_CHARACTERS
            if is_full or not (more := text.read(max(_CHUNK, len(held) - start))):
                fault = f"bad JSON in line {line + error.lineno - 1} ({error.msg})"
                raise ValueError(f"{fault}, or else {_TOO_LONG}" if is_full else fault) from error
            held, start, line = held[start:] + more, 0, line + held.count("\n", 0, start)
        else:
            yield item
    if (held[mark.end() :] + text.read(_CHUNK)).strip():
        raise ValueError(f"more follows the list that ends in line {line + held.count('\n', 0, start)}")


def _unwrapped(document: Any, names: Collection[str]) -> list[Any]:
    if not isinstance(document, dict) or not document:
        return [document]
    values = list(document.values())
    if all(isinstance(v, dict) and v.keys() == values[0].keys() and all(map(str.isdigit, v)) for v in values):
        return [{name: column[key] for name, column in document.items()} for key in values[0]]  # pandas' default
    lists = {key: v for key, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    if not lists or any(plain_name(key) in names for key in document):
        return [document]
    if len(lists) > 1:
        raise ValueError(f"it holds several lists of rows ({', '.join(lists)}). Save each in a file of its own.")
    return next(iter(lists.values()))


def _csv_rows(text: TextIO, names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MOST_CHARACTERS)  # a trace can pass the default of 128 KiB
    lines = _lines(text)
    if not (top := list(islice(lines, _TITLE_LINES))):
        return
    above, separator, header = _header(top, names)
    columns = [plain_name(cell) or f"column_{n}" for n, cell in enumerate(header, 1)]  # pandas' index has no name
    if len(set(columns)) < len(columns):
        raise ValueError(f"line {above + 1} names the column `{max(columns, key=columns.count)}` twice. Rename one.")
    for number, line in enumerate(top[:above], 1):
        if line.strip(f"{_SEPARATORS} \n"):
            yield Row(f"line {number}", {}, skipped="lines above the header")

    # Without `strict`, a quote that is never closed would swallow rows.
    is_spaced, body = f"{separator} " in top[above], chain(top[above + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    width, lines_read = 0, 0
    try:
        for number, cells in enumerate(reader, above + 2):
            place, lines_read = f"row {number}", reader.line_num
            if not "".join(cells).strip():
                continue
            width = width or max(len(cells), top[above].count(separator) + 1)  # either may end in a separator
            if cells == ["```"] or [cell.strip() for cell in cells[: len(header)]] == header:
                yield Row(place, {}, skipped="code fences and repeats of the header")
            elif len(cells) > width or "".join(cells[len(header) :]).strip():
                fault = f"it has more cells than the header ({', '.join(header):.300})"
                yield Row(place, {}, f"{fault}. Put quotes around text that holds {separator!r}")
            elif any(name in names for name in columns[len(cells) :]):
                yield Row(place, {}, "it has fewer cells than the header. Put quotes around text of several lines")
            else:
                values = {name: cell or None for name, cell in zip_longest(columns, cells[: len(header)])}
                yield Row(place, values, separator=separator)
    except csv.Error as error:
        raise ValueError(
            f"line {above + lines_read + 2} has a quote that does not enclose a whole cell of at most "
            f'{MOST_CHARACTERS:,} characters. Within a cell, write a quote as "".'
        ) from error


def _header(lines: list[str], names: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line that has the most known names, or else several cells: its index, separator and cells."""
    ranked = []
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            reader = csv.reader([line[:_CHUNK].rstrip(f"{separator} \n")], delimiter=separator, skipinitialspace=True)
            if (cells := [cell.strip() for cell in next(reader)]) and not line.startswith("sep="):  # Excel's note
                known = len({plain_name(cell[:100]) for cell in cells}.intersection(names))
                is_table = len(cells) > 1 and bool(names or index == 0)
                ranked.append(((min(known, 2), is_table, -index, len(cells)), (index, separator, cells)))
    return max(ranked, key=lambda each: each[0])[1] if ranked else (0, ",", [])
