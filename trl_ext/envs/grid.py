"""Geometry that the grid games share."""

from collections.abc import Callable, Set

type Cell = tuple[int, int]  # row, column
DIRECTIONS = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}


def neighbours(cell: Cell) -> list[Cell]:
    return [(cell[0] + down, cell[1] + right) for down, right in DIRECTIONS.values()]


def reachable(start: Cell, passable: Set[Cell]) -> set[Cell]:
    found, frontier = {start}, [start]
    while frontier:
        new = [cell for cell in neighbours(frontier.pop()) if cell in passable and cell not in found]
        found.update(new)
        frontier += new
    return found


def draw(rows: int, columns: int, symbol: Callable[[Cell], str]) -> str:
    return "\n".join("".join(symbol((row, column)) for column in range(columns)) for row in range(rows))
