"""Counts the objective's denominators, so that its value does not depend on how rows are divided into passes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import cycle

from trl_ext.rollout import MAIN_TERM, Group, Problem, Rollout, Term


class Average(Enum):
    """What TRL's loss divides by."""

    ROWS = auto()
    GENERATION_TOKENS = auto()
    MICRO_BATCH_TOKENS = auto()


AVERAGE_BY_LOSS_TYPE = {
    "grpo": Average.ROWS,
    "dr_grpo": Average.ROWS,
    "sapo": Average.ROWS,
    "luspo": Average.ROWS,
    "dapo": Average.GENERATION_TOKENS,
    "cispo": Average.GENERATION_TOKENS,
    "vespo": Average.GENERATION_TOKENS,
    "bnpo": Average.MICRO_BATCH_TOKENS,
}


@dataclass(frozen=True)
class MicroBatch:
    """Where stock TRL would train a row."""

    step: int
    process: int


type Layout = Mapping[Problem, Sequence[MicroBatch]]
"""For each problem generated, the micro-batch of each of its rows."""


class Objective:
    """One generation's rollouts, with each term's weight folded into their advantages."""

    def __init__(self, groups: Sequence[Group], layout: Layout, average: Average) -> None:
        self._average = average
        group_size = len(next(iter(layout.values())))
        micro_batches = {micro_batch for places in layout.values() for micro_batch in places}
        self._kept_rows_per_micro_batch = len({g.problem for g in groups}) * group_size / len(micro_batches)

        tokens: Counter[Term] = Counter()
        problems: dict[Term, set[Problem]] = defaultdict(set)
        rows: Counter[tuple[Problem, Term]] = Counter()
        for group in groups:
            for rollout in group.rollouts:
                tokens[rollout.term] += rollout.num_actions
                problems[rollout.term].add(group.problem)
                rows[group.problem, rollout.term] += 1
        self.main_tokens = max(tokens[MAIN_TERM], 1)
        self.tokens_per_micro_batch = self.main_tokens / len(micro_batches)
        num_problems = len(set().union(*problems.values()))

        def weight(problem: Problem, term: Term) -> float:
            if average is Average.ROWS:
                return term.weight * group_size / rows[problem, term]
            share = len(problems[term]) / num_problems
            return term.weight * share * self.main_tokens / max(tokens[term], 1)

        self.micro_batch: dict[Rollout, MicroBatch] = {}
        """Its keys are the rollouts."""
        spare_places = cycle(layout.values())
        for group in groups:
            # Added rows train beside their problem's own, with which they share a prompt.
            places = layout.get(group.problem) or next(spare_places)
            for rollout, place in zip(group.rollouts, cycle(places)):
                advantage = rollout.advantage * weight(group.problem, rollout.term)
                self.micro_batch[replace(rollout, advantage=advantage)] = place

        self._pool_tokens: dict[Hashable, float] = defaultdict(float)
        for rollout in self.micro_batch:
            self._pool_tokens[self.pool(rollout)] += rollout.num_actions
        self._pool_tokens[None] = self.tokens_per_micro_batch

    def pool(self, rollout: Rollout) -> Hashable:
        """Rollouts can share a pass only within a pool, since a pass has one denominator."""
        own_denominator = self._average is Average.MICRO_BATCH_TOKENS and rollout.term == MAIN_TERM
        return self.micro_batch[rollout] if own_denominator else None

    def scale(self, rollouts: Sequence[Rollout], loss_rows: int) -> float:
        """Turns TRL's loss over one pass, padded to `loss_rows` rows, into that pass's part of the objective."""
        if self._average is Average.GENERATION_TOKENS or not rollouts:
            return 1.0
        if self._average is Average.ROWS:
            return loss_rows / self._kept_rows_per_micro_batch
        tokens = sum(rollout.num_actions for rollout in rollouts)
        return tokens / self._pool_tokens[self.pool(rollouts[0])] if tokens else 1.0


def moves_gradient(rollout: Rollout, is_regularised: bool) -> bool:
    """`is_regularised` says that the main term has a KL penalty or an entropy bonus."""
    if not rollout.num_actions or not rollout.is_scored:
        return False
    has_advantage = rollout.term.weight != 0 and rollout.has_advantage
    return has_advantage or (is_regularised and rollout.term == MAIN_TERM)
