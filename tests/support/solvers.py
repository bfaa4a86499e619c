"""Solves the games from what they show, by breadth-first search."""

from collections import deque

import pytest

MOVES = {"Up": -1j, "Down": 1j, "Left": -1, "Right": 1}


def find(grid, symbols):
    return frozenset(x + y * 1j for y, row in enumerate(grid.split("\n")) for x, s in enumerate(row) if s in symbols)


def shortest(start, successors, solved):
    queue, seen = deque([(start, [])]), {start}
    while queue:
        state, path = queue.popleft()
        if solved(state):
            return path
        for action, following in successors(state):
            if following not in seen:
                seen.add(following)
                queue.append((following, [*path, action]))
    pytest.fail("no solution")


def solve_sokoban(grid):
    walls, targets, (start,) = find(grid, "#"), find(grid, "O√S"), find(grid, "PS")

    def successors(state):
        player, boxes = state
        for action, move in MOVES.items():
            to = player + move
            if to not in walls and (to not in boxes or to + move not in walls | boxes):
                yield action, (to, frozenset(box + move if box == to else box for box in boxes))

    return shortest((start, find(grid, "X√")), successors, lambda state: state[1] == targets)


def solve_lake(grid):
    safe, (start,), (goal,) = find(grid, "_G"), find(grid, "P"), find(grid, "G")
    return shortest(start, lambda at: [(a, at + m) for a, m in MOVES.items() if at + m in safe], lambda at: at == goal)
