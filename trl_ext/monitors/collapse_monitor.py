"""Feeds the collapse detector, passes its warnings on, and may end the run."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, override

import torch

from trl_ext.collect.batch import Batch, Completion
from trl_ext.collect.episode_config import EpisodeConfig
from trl_ext.functional import reasoning_information
from trl_ext.monitors.collapse import CollapseDetector
from trl_ext.monitors.episodes import Successes
from trl_ext.monitors.monitor import BatchEvent, Monitor
from trl_ext.monitors.reasoning_span import reasoning_span
from trl_ext.monitors.rewards import group_spread
from trl_ext.rollout import Rollout

# Each reasoning is scored under every context, so the cost grows with their product.
_MOST_GROUPS_COMPARED = 8

type Reasoning = tuple[tuple[int, ...], list[int]]
"""The context up to the opening tag, and the tokens inside the tags."""


@dataclass(eq=False)
class CollapseMonitor(Monitor):
    config: EpisodeConfig
    tokenizer: Any
    context_length: int | None
    successes: Successes | None
    """`None` without an environment."""
    detector: CollapseDetector = field(default_factory=CollapseDetector)
    _held_out: list[bool] = field(default_factory=list)
    _is_in_train = _ends_run = False

    @override
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._is_in_train, self._ends_run = True, False

    @override
    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._is_in_train = False

    @override
    def on_batch(self, event: BatchEvent) -> None:
        successes = [each for each in (self.successes.of(event) if self.successes else ()) if each is not None]
        if not event.is_training:
            self._held_out += successes
            return
        success, kept = fmean(successes) if successes else None, len(event.trained)
        warnings = [self.detector.see_generation(group_spread(event.batch), success, event.batch.entropy, kept)]
        if self.successes and self.config.diagnostics_steps and event.generation % self.config.diagnostics_steps == 0:
            warnings.append(self._measure_reasoning(event))
        for warning in filter(None, warnings):
            self.reporter.warn(f"Step {event.step + 1}: {warning}")
        self._heed_verdict()

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= self._ends_run

    @override
    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._held_out and self._is_in_train:
            self.detector.see_evaluation(fmean(self._held_out))
            self._heed_verdict()
            control.should_training_stop |= self._ends_run
        self._held_out.clear()

    def _heed_verdict(self) -> None:
        if self.detector.verdict and self.config.stop_on_collapse:
            self.reporter.warn(f"The run stops early, by `stop_on_collapse`: {self.detector.verdict}.")
            self._ends_run = True

    def _measure_reasoning(self, event: BatchEvent) -> str | None:
        reasonings = self._sampled_reasonings(event.batch)
        contexts = list(dict.fromkeys(context for _, (context, _) in reasonings))
        if len(contexts) < 2:
            return None
        # A group is one draw of a context, so one that two groups share counts twice.
        columns = list(dict.fromkeys((group, context) for group, (context, _) in reasonings))
        room = (self.context_length or torch.inf) - max(map(len, contexts))
        reasonings = [pair for pair in reasonings if len(pair[1][1]) <= room]
        if len(reasonings) < 2:
            return None
        crossed = [{context: _as_rollout(context, ids) for context in contexts} for _, (_, ids) in reasonings]
        logps = event.learner.score([rollout for row in crossed for rollout in row.values()])
        measures = reasoning_information(
            torch.tensor([[logps[row[context]].sum() for _, context in columns] for row in crossed]),
            torch.tensor([[context == own for _, context in columns] for _, (own, _) in reasonings]),
            torch.tensor([len(ids) for _, (_, ids) in reasonings]),
        )
        for name, value in measures.items():
            self.reporter.log(f"reasoning/{name}", value)
        names = ("retrieval_accuracy", "retrieval_chance", "conditional_entropy")
        return self.detector.see_reasoning(*(measures[name] for name in names))

    def _sampled_reasonings(self, batch: Batch) -> list[tuple[int, Reasoning]]:
        """First turns with their groups, evenly over the groups."""
        found = enumerate(batch.gather(self._first_reasoning))
        placed = [(*divmod(row, batch.group_size), reasoning) for row, reasoning in found if reasoning]
        groups = list(dict.fromkeys(group for group, _, _ in placed))[:_MOST_GROUPS_COMPARED]
        placed.sort(key=lambda entry: entry[1])
        return [(g, reasoning) for g, _, reasoning in placed if g in groups][: self.config.diagnostics_samples]

    def _first_reasoning(self, completion: Completion) -> Reasoning | None:
        episode = completion.episode
        span = range(0) if episode.failure else reasoning_span(self.tokenizer, episode.turns[0])
        return (tuple(episode.tokens[: span.start]), episode.tokens[span.start : span.stop]) if span else None


def _as_rollout(context: tuple[int, ...], ids: list[int]) -> Rollout:
    return Rollout(context, torch.tensor(ids), torch.ones(len(ids), dtype=torch.bool), reward=0.0)
