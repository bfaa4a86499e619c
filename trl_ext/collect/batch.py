"""What the collector hands on: each process's completions, and the scored groups of all of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trl_ext.collect.episode import Episode
from trl_ext.processes import Processes
from trl_ext.rollout import Group, Problem, Rollout, Source


@dataclass(frozen=True, eq=False)
class Completion:
    """A finished episode. The first three fields are as reward functions see them."""

    row: dict[str, Any]
    reply: Any
    token_ids: list[int]
    rollout: Rollout
    """Not scored yet."""
    is_cut: bool
    """Whether it ended at a length limit."""
    still_thinking: bool | None
    episode: Episode
    """Where TRL sampled the completion, it holds only the dataset's row."""

    @property
    def has_failed(self) -> bool:
        return self.episode.failure is not None


@dataclass(frozen=True)
class Sampled:
    problems: list[Problem]
    """One for each group, over all processes."""
    completions: list[Completion]
    """This process's. Every process has as many, and a group may straddle two."""


class RowFacts(NamedTuple):
    length: int
    """Of what was sampled or supplied, without observations."""
    is_cut: bool
    entropy: float
    """Summed over the sampled tokens, or NaN if the sampler gives none."""


@dataclass(frozen=True)
class Batch:
    """Rows are numbered over all processes, group by group. Every process holds the same, but for `own`."""

    groups: list[Group]
    rewards: Tensor
    """`[rows, reward functions]`, NaN where a function gave no score."""
    facts: list[RowFacts]
    own: dict[int, Completion]
    """This process's completions, by row."""
    processes: Processes

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group.rollouts]

    @property
    def group_size(self) -> int:
        return len(self.groups[0].rollouts)

    @property
    def sampled_rows(self) -> list[int]:
        """Those that the policy wrote, and no plugin supplied."""
        return [row for row, rollout in enumerate(self.rollouts) if rollout.source is Source.POLICY]

    @property
    def entropy(self) -> float | None:
        """The mean over every sampled token, as it was sampled."""
        known = [facts for facts in self.facts if not math.isnan(facts.entropy)]
        return sum(facts.entropy for facts in known) / sum(facts.length for facts in known) if known else None

    def gather[T](self, read: Callable[[Completion], T]) -> list[T]:
        """A value for each row. Every process must call it."""
        values = dict(self.processes.gather([(row, read(completion)) for row, completion in self.own.items()]))
        return [values[row] for row in range(len(values))]

    def followed_by(self, later: Self) -> Self:
        own = self.own | {len(self.facts) + row: completion for row, completion in later.own.items()}
        rewards = torch.cat([self.rewards, later.rewards])
        return replace(
            self, groups=self.groups + later.groups, rewards=rewards, facts=self.facts + later.facts, own=own
        )


def rollout_of(episode: Episode, keeps_entropies: bool = False, **arrays: np.ndarray) -> Rollout:
    sample = episode.turns[0].sample if episode.turns else None
    for name in ("old_logps", "sampler_logps", *["entropies"] * keeps_entropies):
        if getattr(sample, name, None) is not None:
            arrays[name] = episode.per_token(lambda turn: getattr(turn.sample, name))  # noqa: B023
    if sample is not None and sample.support_ids is not None:  # only for single turns
        arrays["support_ids"] = sample.support_ids
    ids = episode.completion_ids
    return Rollout(
        tuple(episode.tokens[: episode.prompt_length]),
        torch.from_numpy(np.fromiter(ids, np.int64, len(ids))),
        torch.from_numpy(episode.per_token(lambda turn: True, bool)),
        math.nan,
        **{name: torch.from_numpy(values) for name, values in arrays.items()},  # type: ignore[arg-type]
    )
