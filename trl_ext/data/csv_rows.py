"""Rows of a table saved as text. Every cell stays a string."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from trl_ext.data.rows import Row, listed, plain_name

_SEPARATORS = ",;\t|"
_SEARCHED_LINES = 50


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    cells: list[str]
    is_spaced: bool
    """Whether a space follows its separators."""


def csv_rows(file: Path, encoding: str, names: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a trace can pass the default of 128 KiB
    with file.open(encoding=encoding) as text:
        top = list(islice(text, _SEARCHED_LINES))
    if not (header := _header(top, names)):
        return
    # pandas leaves its index unnamed
    columns = [plain_name(cell) or f"column_{number}" for number, cell in enumerate(header.cells, 1)]
    if repeated := [name for name, times in Counter(columns).items() if times > 1]:
        raise ValueError(f"line {header.line} names the column `{repeated[0]}` twice: {listed(columns)}. Rename one.")
    for number, line in enumerate(top[: header.line - 1], 1):
        if line.strip(f"{_SEPARATORS} \n"):
            yield Row(f"line {number}", {}, skipped="lines above the header")

    widths: list[int] = []  # of the header and the first row, either of which may end in a separator
    for number, cells in enumerate(_records(file, encoding, header), header.line):
        filled, place = [index for index, cell in enumerate(cells) if cell and not cell.isspace()], f"row {number}"
        if not filled:
            continue
        if len(widths) < 2:
            widths.append(len(cells))
        if number == header.line:
            continue
        if filled[-1] >= len(columns) or len(cells) > max(widths):
            remedy = f"Put quotes around text that holds {header.separator!r}"
            yield Row(place, {}, f"it has more cells than the header ({listed(header.cells)}). {remedy}")
        elif [cell.strip() for cell in cells[: len(columns)]] == header.cells:
            yield Row(place, {}, skipped="repeats of the header")
        elif cells == ["```"]:
            yield Row(place, {}, skipped="code fences")
        else:
            values = {name: cell or None for name, cell in zip_longest(columns, cells[: len(columns)])}
            yield Row(place, values, oddity="with fewer cells than the header" if len(cells) < len(columns) else None)


def _header(lines: list[str], names: Collection[str]) -> _Header | None:
    """The first line that has the most known names. Without any, the first with several cells."""
    found = []
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not line.startswith("sep="):  # a spreadsheet's note of the separator
                found.append(_Header(number, separator, cells, f"{separator} " in line))

    def rank(header: _Header) -> tuple[int, bool, int, int]:
        known = len({plain_name(cell) for cell in header.cells}.intersection(names))
        return min(known, 2), len(header.cells) > 1 and bool(names or header.line == 1), -header.line, len(header.cells)

    return max(found, key=rank, default=None)


def _records(file: Path, encoding: str, header: _Header) -> Iterator[list[str]]:
    """From the header on. Without `strict`, a quote that is never closed would swallow rows."""
    with file.open(encoding=encoding) as text:
        lines, start = islice(text, header.line - 1, None), header.line
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
        try:
            for cells in reader:
                yield cells
                start = header.line + reader.line_num
        except csv.Error as error:
            raise ValueError(
                f'line {start} has a quote that does not enclose a whole cell. Within a cell, write a quote as "".'
            ) from error
