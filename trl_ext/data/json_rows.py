"""Rows of JSON. Arrow and pandas give a column one type, which rewrites `1.50` and long integers, so `json` parses."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from trl_ext.data.rows import Row, WrittenFloat, plain_name

_CHUNK = 1 << 20
_BLANK = re.compile(r"\s*")


def _integer(text: str) -> int | str:
    """One that 64 bits cannot hold stays text."""
    return int(text) if len(text) < 19 or (len(text) < 21 and abs(int(text)) < 2**63) else text


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_int=_integer, strict=False)
decode_json = _DECODER.decode


def json_rows(file: Path, encoding: str, names: Collection[str]) -> Iterator[Row]:
    """By what the file holds, not by its suffix: `Dataset.to_json` writes lines to any name."""
    with file.open(encoding=encoding, errors="replace") as text:
        opens_list = text.read(_CHUNK).lstrip().startswith("[")
    if opens_list:
        with file.open(encoding=encoding) as text:
            yield from _numbered(_list_items(text))
        return
    lines = _lines(file, encoding)
    first, second = next(lines, None), next(lines, None)
    if first and file.suffix.lower() == ".json" and not (first.values and second):
        yield from _numbered(_unwrapped(decode_json(file.read_text(encoding=encoding)), names))
    else:
        yield from filter(None, (first, second))
        yield from lines


def _lines(file: Path, encoding: str) -> Iterator[Row]:
    with file.open(encoding=encoding, errors="surrogateescape") as lines:  # so that a broken line costs only itself
        for number, line in enumerate(lines, 1):
            try:
                line.encode()  # fails on bytes that were not decoded
                text = line.lstrip("\ufeff").strip()
                if text.startswith(("#", "//", "```")):
                    yield Row(f"line {number}", {}, skipped="comments and code fences")
                elif text:
                    yield _row(f"line {number}", decode_json(text))
            except json.JSONDecodeError as error:
                yield Row(f"line {number}", {}, f"bad JSON ({error.msg}: character {error.pos + 1})")
            except UnicodeEncodeError:
                yield Row(f"line {number}", {}, "it is not UTF-8 text; save the file as UTF-8")


def _list_items(text: TextIO) -> Iterator[Any]:
    """The items of a list that need not fit in memory."""
    held, line = text.read(_CHUNK), 1
    start = held.index("[") + 1
    while True:
        try:
            start = _after_blank(held, start)
            item, end = (None, start) if held.startswith("]", start) else _DECODER.raw_decode(held, start)
            after = _after_blank(held, end)
            if held[after : after + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", held, after)
        except json.JSONDecodeError as error:
            # An item cut off by the end of the chunk fails there, or within the string that was cut.
            is_cut = error.pos > len(held) - 16 or error.msg.startswith("Unterminated")
            if not (is_cut and (more := text.read(max(_CHUNK, len(held) - start)))):
                raise ValueError(f"bad JSON in line {line + error.lineno - 1} ({error.msg})") from error
            held, start, line = held[start:] + more, 0, line + held.count("\n", 0, start)
            continue
        if end > start:
            yield item
        start = after + 1
        if held[after] == "]":
            if (held[start:] + text.read(_CHUNK)).strip():
                raise ValueError(f"more follows the list that ends in line {line + held.count(chr(10), 0, start)}")
            return


def _after_blank(text: str, start: int) -> int:
    return _BLANK.match(text, start).end()  # type: ignore[union-attr]  # it matches anywhere


def _unwrapped(document: Any, names: Collection[str]) -> Any:
    if not isinstance(document, dict) or not document:
        return [document]
    values = list(document.values())
    if all(isinstance(v, dict) and v.keys() == values[0].keys() and all(map(str.isdigit, v)) for v in values):
        return [{name: column[key] for name, column in document.items()} for key in values[0]]  # pandas' default
    if any(plain_name(key) in names for key in document):
        return [document]
    lists = {key: v for key, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    if len(lists) > 1:
        raise ValueError(f"it holds several lists of rows ({', '.join(lists)}). Save each in a file of its own.")
    return next(iter(lists.values()), [document])


def _numbered(items: Any) -> Iterator[Row]:
    return (_row(f"row {number}", item) for number, item in enumerate(items, start=1))


def _row(place: str, value: Any) -> Row:
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, "it is not an object")
