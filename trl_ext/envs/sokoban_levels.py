"""Sokoban levels, and reading them from the standard notation."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from textwrap import dedent

from trl_ext.envs.grid import Cell, neighbours, reachable
from trl_ext.envs.seeding import computed_once
from trl_ext.errors import InputError

_EXPECTED = """\
Expected a room closed by walls, with one player and as many boxes as targets, such as:

#####
#@$.#
#####

`#` is a wall, `@` the player, `$` a box, `.` a target, `*` a box on a target, `+` the player on a target, and a space,
`-` or `_` floor. Empty lines and lines that start with `;` separate levels."""


@dataclass(frozen=True)
class Level:
    rows: int
    columns: int
    floor: frozenset[Cell]  # every cell but the walls
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell


def read_levels(path: str | Path) -> list[str]:
    """The text of each level in a file, such as one of Boxoban's. All are checked."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
        parse_levels(text)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return [level for _, level in _split(text)]


def parse_levels(text: str) -> tuple[Level, ...]:
    if not isinstance(text, str) or not (levels := _parse_all(text)):
        raise InputError(f"There is no Sokoban level in {text!r:.80}. {_EXPECTED}")
    return levels


@computed_once
def _parse_all(text: str) -> tuple[Level, ...]:
    return tuple(_parse(line, level) for line, level in _split(text))


def _split(text: str) -> list[tuple[int, str]]:
    """Each level's first line number, and its text."""
    lines = enumerate((line.rstrip() for line in text.splitlines()), 1)
    runs = groupby(lines, key=lambda numbered: numbered[1].lstrip()[:1] not in ("", ";"))
    blocks = [list(run) for is_level, run in runs if is_level]
    return [(block[0][0], dedent("\n".join(line for _, line in block))) for block in blocks]


def _parse(first_line: int, text: str) -> Level:
    lines = text.split("\n")
    written = {(row, column): symbol for row, line in enumerate(lines) for column, symbol in enumerate(line)}

    def cells(symbols: str) -> frozenset[Cell]:
        return frozenset(cell for cell, symbol in written.items() if symbol in symbols)

    def malformed(fault: str) -> InputError:
        shown = "\n".join(line[:80] for line in lines[:20])
        return InputError(f"The Sokoban level at line {first_line} {fault}:\n\n{shown}\n\n{_EXPECTED}")

    floor, targets, boxes, players = cells(" -_.$*@+"), cells(".*+"), cells("$*"), cells("@+")
    if unknown := written.keys() - floor - cells("#"):
        raise malformed(f"has the unknown symbol {written[min(unknown)]!r} on line {first_line + min(unknown)[0]}")
    if len(players) != 1:
        raise malformed(f"has {len(players)} players")
    if len(boxes) != len(targets):
        raise malformed(f"has {len(boxes)} box(es) for {len(targets)} target(s)")
    if boxes == targets:
        raise malformed("has no box left to place")
    (player,) = players
    room = reachable(player, floor)
    if gaps := [cell for cell in room if any(beside not in written for beside in neighbours(cell))]:
        raise malformed(f"has a gap in its wall on line {first_line + min(gaps)[0]}")
    if (boxes ^ targets) - room:
        raise malformed("has a box or a target walled off from the player")
    return Level(len(lines), max(map(len, lines)), floor, targets, boxes, player)
