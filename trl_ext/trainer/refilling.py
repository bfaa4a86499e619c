"""Lets a plugin choose the problems, and generate further rounds before a batch is trained on."""

import math
from collections.abc import Sequence
from typing import Any

from trl_ext.engine.objective import Layout
from trl_ext.rollout import Group
from trl_ext.trainer.generation import GeneratingTrainer, Metrics


class RefillingTrainer(GeneratingTrainer):
    _rows_before = 0
    """Of this generation's earlier rounds, over all processes."""

    def _opening_rows(self, loaded: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """This process's rows of a generation's first round, which gives the batch its micro-batches."""
        if not self._stages.using("choose"):
            return loaded
        rows = self._own_rows(self._stages.choose([]))
        if len(rows) != len(loaded):
            raise ValueError(f"{self._stages.names('choose')} must begin by choosing one whole batch of problems.")
        self._earlier_metrics = self._swap_metrics()  # each round logs apart, until `_refilled` adds them up
        return rows

    def _own_rows(self, problems: Sequence[int]) -> list[dict[str, Any]]:
        size = self.num_generations
        share, spare = divmod(len(problems) * size, self.accelerator.num_processes)
        if spare:
            raise ValueError(f"{self._stages.names('choose')} must choose rows that the processes can share equally.")
        first = self.accelerator.process_index * share
        own = [problems[row // size] for row in range(first, first + share)]
        read = {problem: self._visible_columns(self.train_dataset[problem]) for problem in dict.fromkeys(own)}
        return [dict(read[problem]) for problem in own]

    def _refilled(self, first_round: list[Group]) -> list[Group]:
        if not (self.model.training and self._stages.using("choose")):
            return first_round
        metrics = self._earlier_metrics
        groups, sizes, logged = list(first_round), [len(first_round)], [self._swap_metrics(metrics)]
        try:
            while problems := self._stages.choose(groups):
                self._rows_before = len(groups) * self.num_generations
                self._swap_metrics()
                groups += self._gather_groups([self._generate_and_score_completions(self._own_rows(problems))])[0]
                sizes.append(len(problems))
                logged.append(self._swap_metrics(metrics))
        finally:
            self._rows_before = 0
        _add_rounds(metrics, logged, sizes)
        return groups


def _add_rounds(metrics: Metrics, rounds: Sequence[Metrics], sizes: Sequence[int]) -> None:
    """A metric with one value a round is a mean over its groups, and rounds differ in size."""
    for name in dict.fromkeys(name for logged in rounds for name in logged):
        values = [value for logged in rounds for value in logged[name]]
        if name == "num_tokens":  # a running count
            metrics[name] = values[-1:]
        elif all(len(logged[name]) == 1 for logged in rounds):
            metrics[name].append(_weighted_mean(values, sizes))
        else:
            metrics[name] += values


def _weighted_mean(values: Sequence[float], weights: Sequence[int]) -> float:
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if not math.isnan(value)]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs) if pairs else math.nan


def with_refills_in_place(layout: Layout, kept: Sequence[Group]) -> Layout:
    """Problems of later rounds take the micro-batches of those that were dropped."""
    problems = dict.fromkeys(group.problem for group in kept)
    later = (problem for problem in problems if problem not in layout)
    return {problem if problem in problems else next(later, problem): places for problem, places in layout.items()}
