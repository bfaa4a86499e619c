"""From problems to scored groups, for training, evaluation and a teacher's play alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from trl_ext.collect.batch import Batch, Completion, RowFacts, Sampled
from trl_ext.collect.episode import Episode
from trl_ext.collect.multi_turn import MultiTurn
from trl_ext.collect.reward_functions import Score, total_rewards
from trl_ext.collect.single_turn import SingleTurn
from trl_ext.processes import ALONE, Processes
from trl_ext.rollout import Group, Problem, Source
from trl_ext.samplers.protocol import Sample, Sampler

type Propose = Callable[[Problem], Sequence[list[int]]]


@dataclass(frozen=True)
class Collector:
    """Every process makes the same calls, each with its own share of a batch's episodes."""

    turns: SingleTurn | MultiTurn
    score_rows: Score
    reward_weights: Tensor
    processes: Processes = ALONE
    masks_cut_replies: bool = False
    shares_rows: bool = True
    """Whether every process needs each problem's dataset row, as plugins do."""

    def sample(
        self,
        sampler: Sampler,
        version: int,
        episodes: Sequence[Episode],
        group_size: int,
        propose: Propose | None = None,
    ) -> Sampled:
        """Plays the episodes to their end. `propose` supplies replies in place of a group's first samples."""
        with closing(self.turns):
            self.turns.begin(episodes)
            problems = self.problems([e.row for e in episodes], [e.tokens for e in episodes], group_size)
            first = self.processes.index * len(episodes)
            supplied: dict[Episode, Sample] = {}
            for group, replies in enumerate(map(propose, problems) if propose else ()):
                places = enumerate(replies, start=group * group_size - first)
                supplied |= {episodes[row]: Sample(ids) for row, ids in places if 0 <= row < len(episodes)}
            if supplied:
                self.turns.advance(supplied)
            self._play(sampler, version, episodes)
        completions = [
            replace(each, rollout=replace(each.rollout, source=Source.EXTERNAL)) if each.episode in supplied else each
            for each in self.turns.completions(episodes)
        ]
        return Sampled(problems, completions)

    def restore(self, episodes: Sequence[Episode], replies: Sequence[list[int]]) -> Sampled:
        """Single replies that were sampled earlier, ready to be scored. Each is a group by itself."""
        self.turns.begin(episodes)
        problems = self.problems([e.row for e in episodes], [e.tokens for e in episodes], 1)
        self.turns.advance({episode: Sample(ids) for episode, ids in zip(episodes, replies, strict=True)})
        return Sampled(problems, self.turns.completions(episodes))

    def _play(self, sampler: Sampler, version: int, episodes: Sequence[Episode]) -> None:
        ready: Any = range(len(episodes))
        try:
            sampler.sync(version)
            while True:
                sampler.submit({row: self.turns.request(episodes[row]) for row in ready if not episodes[row].is_over})
                if (ready := sampler.poll()) is None:
                    return
                self.turns.advance({episodes[row]: sample for row, sample in ready.items()})
        finally:
            sampler.release()

    def problems(self, rows: Sequence[Mapping[str, Any]], prompts: Sequence[Sequence[int]], size: int) -> list[Problem]:
        """One for each group of the whole batch, from the process that holds the group's first row."""
        leaders = range(-self.processes.index * len(rows) % size, len(rows), size)
        return self.processes.gather([Problem(rows[i] if self.shares_rows else {}, tuple(prompts[i])) for i in leaders])

    def score(self, sampled: Sampled) -> Batch:
        own = sampled.completions
        shared = self.processes.gather([(each.rollout, _facts(each), each.has_failed) for each in own])
        rollouts, facts, failures = zip(*shared, strict=True)
        rewards = self._rewards(own).masked_fill(torch.tensor(failures)[:, None], math.nan)
        size = len(rollouts) // len(sampled.problems)
        scored = [
            replace(r, reward=total, action_mask=r.action_mask & (not (self.masks_cut_replies and row.is_cut)))
            for r, row, total in zip(rollouts, facts, total_rewards(rewards, self.reward_weights, size), strict=True)
        ]
        groups = list(map(Group, sampled.problems, batched(scored, size, strict=True), strict=True))
        by_row = dict(enumerate(own, start=self.processes.index * len(own)))
        return Batch(groups, rewards, list(facts), by_row, self.processes)

    def _rewards(self, completions: Sequence[Completion]) -> Tensor:
        # A reward function takes whole groups, and could not read a failed episode. Another stands in for it.
        whole = next((each for each in completions if not each.has_failed), None)
        shown = [whole if each.has_failed and whole else each for each in completions]
        rows = [each.row for each in shown]
        if any(each.still_thinking is not None for each in shown):
            rows = [each.row | {"still_thinking": each.still_thinking} for each in shown]
        return self.score_rows(rows, [each.reply for each in shown], [each.token_ids for each in shown], whole is None)


def _facts(completion: Completion) -> RowFacts:
    turns = [] if completion.has_failed else completion.episode.turns
    entropies = [float(turn.sample.entropies.sum()) for turn in turns if turn.sample.entropies is not None]
    return RowFacts(completion.rollout.num_actions, completion.is_cut, sum(entropies) if entropies else math.nan)
