"""Divides rollouts into forward passes by their tokens, and the passes among processes."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trl_ext.rollout import Rollout


@dataclass(frozen=True)
class Planner:
    max_tokens: int
    """For one pass. A rollout that is longer by itself runs alone."""
    packed: bool
    num_processes: int

    def tokens(self, rollouts: Sequence[Rollout]) -> int:
        """How many tokens a pass over these rollouts forwards."""
        if self.packed:
            return sum(map(len, {r.prompt_ids for r in rollouts})) + sum(map(_continuation_length, rollouts))
        return len(rollouts) * max(map(_length, rollouts), default=0)

    def split(self, rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
        """Passes within the budget, of similar size, and enough of them to occupy every process."""
        if not rollouts:
            return []
        return self._split_packed(rollouts) if self.packed else self._split_padded(rollouts)

    def deal(self, passes: Iterable[list[Rollout]]) -> list[list[list[Rollout]]]:
        """`[round][process]`. Passes of similar size run side by side, and empty ones fill the last round."""
        ordered = sorted(passes, key=self.tokens, reverse=True)
        ordered += [[] for _ in range(-len(ordered) % self.num_processes)]
        return [ordered[start : start + self.num_processes] for start in range(0, len(ordered), self.num_processes)]

    def _split_packed(self, rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
        total = self.tokens(rollouts)
        limit = min(self.max_tokens, math.ceil(total / self.num_processes))
        pieces: list[list[Rollout]] = []
        by_prompt: dict[tuple[int, ...], list[Rollout]] = {}
        for rollout in rollouts:
            by_prompt.setdefault(rollout.prompt_ids, []).append(rollout)
        for prompt, mates in by_prompt.items():
            size = math.inf
            for rollout in mates:
                if size + _continuation_length(rollout) > limit:
                    pieces.append([])
                    size = len(prompt)
                pieces[-1].append(rollout)
                size += _continuation_length(rollout)

        # Largest piece first, each into the lightest pass.
        count = math.ceil(total / (self.max_tokens * self.num_processes)) * self.num_processes
        passes: list[list[Rollout]] = [[] for _ in range(count)]
        loads = [(0, index) for index in range(count)]
        for piece in sorted(pieces, key=self.tokens, reverse=True):
            if loads[0][0] and loads[0][0] + self.tokens(piece) > self.max_tokens:
                heapq.heappush(loads, (0, len(passes)))
                passes.append([])
            load, index = loads[0]
            passes[index] += piece
            heapq.heapreplace(loads, (load + self.tokens(piece), index))
        return [rows for rows in passes if rows]

    def _split_padded(self, rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
        ordered = sorted(rollouts, key=_length, reverse=True)
        share = math.ceil(len(ordered) / self.num_processes)
        passes, start = [], 0
        while start < len(ordered):
            rows = max(1, min(share, self.max_tokens // _length(ordered[start])))
            passes.append(ordered[start : start + rows])
            start += rows
        return passes


def _length(rollout: Rollout) -> int:
    return len(rollout.prompt_ids) + rollout.trained_length


def _continuation_length(rollout: Rollout) -> int:
    return max(rollout.trained_length - 1, 0)
