"""Divides rollouts into forward passes by their tokens, and the passes among processes."""

import bisect
import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

from torch import Tensor

from trl_ext.processes import Processes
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
        if not self.packed:
            return self._cut_evenly(sorted(rollouts, key=_length, reverse=True))
        groups: dict[tuple[int, ...], list[Rollout]] = {}
        for rollout in rollouts:
            groups.setdefault(rollout.prompt_ids, []).append(rollout)
        whole = self._fit_groups(list(groups.values()))
        if self.num_processes == 1:
            return whole
        # Cutting a group repeats its prompt, which is worth it only if it spares the other processes a longer wait.
        return min(whole, self._cut_evenly([r for mates in groups.values() for r in mates]), key=self._duration)

    def shard(self, passes: Iterable[list[Rollout]]) -> list[tuple[list[Rollout], ...]]:
        """`[round][process]`. Passes of similar size run side by side, and empty ones fill the last round."""
        ordered = sorted(passes, key=self.tokens, reverse=True)
        ordered += [[] for _ in range(-len(ordered) % self.num_processes)]
        return list(batched(ordered, self.num_processes, strict=True))

    def _duration(self, passes: list[list[Rollout]]) -> int:
        """In tokens. The processes meet after every pass, so a round lasts as long as its largest."""
        return sum(max(map(self.tokens, shares)) for shares in self.shard(passes))

    def _fit_groups(self, groups: list[list[Rollout]]) -> list[list[Rollout]]:
        """Cuts only the groups that are too large for a pass, or for one process's share."""
        total = sum(map(self.tokens, groups))
        limit = min(self.max_tokens, math.ceil(total / self.num_processes))
        pieces = [piece for mates in groups for piece in self._cut(mates, limit)]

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

    def _cut_evenly(self, ordered: list[Rollout]) -> list[list[Rollout]]:
        """As few rounds as the budget allows, cut at the lowest limit that needs no more."""
        count = math.ceil(len(self._cut(ordered, self.max_tokens)) / self.num_processes) * self.num_processes
        limit = bisect.bisect_left(range(self.max_tokens), True, key=lambda n: len(self._cut(ordered, n)) <= count)
        return self._cut(ordered, limit)

    def _cut(self, ordered: list[Rollout], limit: int) -> list[list[Rollout]]:
        """Runs of at most `limit` tokens. Packed rows come prompt by prompt, and padded ones longest first."""
        passes: list[list[Rollout]] = []
        size = math.inf
        for rollout in ordered:
            if passes and self.packed:
                shares_prompt = rollout.prompt_ids == passes[-1][-1].prompt_ids
                size += _continuation_length(rollout) + (0 if shares_prompt else len(rollout.prompt_ids))
            elif passes:
                size += _length(passes[-1][0])
            if size > limit:
                passes.append([])
                size = self.tokens([rollout])
            passes[-1].append(rollout)
        return passes


def shared_results(
    rollouts: Sequence[Rollout],
    rounds: Iterable[Sequence[list[Rollout]]],
    forward: Callable[[list[Rollout]], Tensor],
    processes: Processes,
) -> dict[Rollout, Tensor]:
    """Each process runs its own passes, and all get every result. `forward` gives `[rollouts, longest completion]`."""
    index = {rollout: position for position, rollout in enumerate(rollouts)}
    results = []
    for own in (shares[processes.index] for shares in rounds):
        rows = zip(own, forward(own).detach().cpu(), strict=False)
        results += [(index[rollout], row[: len(rollout.completion_ids)].clone()) for rollout, row in rows]
    return {rollouts[position]: values for position, values in processes.gather(results)}


def _length(rollout: Rollout) -> int:
    return len(rollout.prompt_ids) + rollout.trained_length


def _continuation_length(rollout: Rollout) -> int:
    return max(rollout.trained_length - 1, 0)
