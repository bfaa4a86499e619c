"""What every reader gives, and how its names and values are read."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any


@dataclass(slots=True)
class Row:
    place: str
    """Such as "line 3", counting from 1."""
    values: dict[str, Any]
    fault: str | None = None
    """Why it cannot be read. The caller decides whether that costs the row or the file."""
    skipped: str | None = None
    """What it is, if it is no data: a title, say."""
    oddity: str | None = None
    """What the user should know of a row that can be read."""


class WrittenFloat(float):
    """Keeps `1.50` from becoming `1.5`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def as_text(value: Any) -> str | None:
    """A single value as written, or `None` for a missing one."""
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for a missing value
        return None
    return str(value)


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Final Answer` and `finalAnswer` are `final_answer`."""
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", column.strip()).lower()


def by_plain_name(row: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(column): value for column, value in row.items()}


def listed(columns: Any, most: int = 20) -> str:
    names = [f"{name:.60}" for name in columns]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
