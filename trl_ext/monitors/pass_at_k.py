"""Gathers the samples of an evaluation in training, for `PassRates`."""

from dataclasses import dataclass, field, replace
from itertools import batched
from typing import override

from trl_ext.collect.batch import Completion
from trl_ext.measures import problem_key
from trl_ext.monitors.episodes import Successes
from trl_ext.monitors.monitor import BatchEvent, Monitor
from trl_ext.monitors.pass_rates import READ_BY_VOTES, HeldOutSample, PassRates


@dataclass(eq=False)
class PassAtKMonitor(Monitor):
    rates: PassRates
    successes: Successes | None
    """`None` without an environment."""
    groups: list[tuple[HeldOutSample, ...]] = field(default_factory=list)
    """Of the evaluation that is under way."""

    @override
    def on_batch(self, event: BatchEvent) -> None:
        if event.is_training:
            return
        samples = event.batch.gather(self._sample)
        successes = self.successes.of(event) if self.successes else [None] * len(samples)
        rows = zip(samples, event.batch.rewards.tolist(), successes, strict=True)
        scored = (replace(sample, rewards=rewards, success=success) for sample, rewards, success in rows)
        self.groups += batched(scored, event.batch.group_size, strict=True)

    def metrics(self) -> dict[str, float]:
        metrics = self.rates.metrics(self.groups)
        if "episodes/success" in metrics:  # logged with the other measures of episodes
            self.reporter.metrics()["episodes/success"] = [metrics.pop("episodes/success")]
        return metrics

    def _sample(self, completion: Completion) -> HeldOutSample:
        episode = completion.episode
        if self.successes:
            key = problem_key(episode.options | {"noise_seed": None})
            return HeldOutSample(key, (), env=episode.name, failed=completion.has_failed)
        row = completion.row | {"still_thinking": completion.still_thinking}
        columns = {name: row.get(name) for name in READ_BY_VOTES.values()}
        return HeldOutSample(problem_key(episode.row), (), completion.reply, columns)
