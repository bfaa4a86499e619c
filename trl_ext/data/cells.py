"""The values of a row, whichever format it came in."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from trl_ext.errors import InputError
from trl_ext.row_files import DECODER, plain_name

_MESSAGES = re.compile(r"""\[\s*\{.*["'](?:role|from)["']:""", re.DOTALL)
# NumPy, and so `Dataset.to_csv`, prints a list without commas. Python would join its strings into one.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w}])(\s+(?=['"{\w-]))?""")


def by_plain_name(row: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(column): value for column, value in row.items()}


def cell(row: Mapping[str, Any], name: str) -> Any:
    """A dot reaches into an object, as in `extra_info.question`."""
    if name in row or "." not in name:
        return row.get(name)
    head, _, rest = name.partition(".")
    return cell(row[head], rest) if isinstance(row.get(head), dict) else None


def as_text(value: Any) -> str:
    """A single value as written. A missing one is empty: pandas writes it as NaN."""
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None or value != value else str(value)


def listed(columns: Iterable[str], most: int = 20) -> str:
    names = [f"{name:.60}" for name in columns]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def unpacked(column: str, value: Any, may_be_text: bool) -> Any:
    """A list or object that a table holds as text. Where the column `may_be_text`, only a list of messages is read."""
    if not isinstance(value, str) or not (_MESSAGES.match(value) if may_be_text else value.startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return DECODER.decode(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(parsed := ast.literal_eval(_ITEM.sub(lambda m: m[1] + "," * bool(m[2]), value)), list | dict):
            return parsed
    raise InputError(f"has {value!r:.60} in `{column}`, which is no readable list or object. Write it as JSON")
