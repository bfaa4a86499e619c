"""What we add to TRL's logs, and what we correct in them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from trl_ext.functional import reward_std
from trl_ext.rollout import Rollout, Source

_TOTALS = (
    "time/generate",
    "time/reward",
    "time/score",
    "time/update",
    "time/optimizer",
    "tokens/generated",
    "tokens/forwarded",
)


class StepMeter(TrainerCallback):
    """Sums seconds and tokens over each optimizer step."""

    def __init__(self, log: Callable[[str, float], None], device: torch.device) -> None:
        self._log, self._device = log, device
        self.totals: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self.totals[f"time/{name}"] += self._now() - start

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.totals.clear()  # which also discards what evaluation added
        self._step_start = self._now()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer_start = self._now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.totals["time/optimizer"] = self._now() - self._optimizer_start
        self._log("step_time", self._optimizer_start - self._step_start)
        for name in _TOTALS:
            self._log(name, self.totals[name])

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def own_sample_metrics(
    rollouts: Sequence[Rollout], rewards_per_function: Tensor, function_names: Sequence[str], stop_ids: Sequence[int]
) -> list[tuple[str, float]]:
    """TRL's reward and length metrics, over the rows that the policy sampled."""
    is_own = [rollout.source is Source.POLICY for rollout in rollouts]
    own = [rollout for rollout in rollouts if rollout.source is Source.POLICY]
    rewards = torch.tensor([rollout.reward for rollout in own])
    metrics = [("reward", float(rewards.nanmean())), ("reward_std", reward_std(rewards))]
    for name, values in zip(function_names, rewards_per_function[is_own].T, strict=True):
        metrics += [(f"rewards/{name}/mean", float(values.nanmean())), (f"rewards/{name}/std", reward_std(values))]

    lengths = [len(rollout.completion_ids) for rollout in own]
    ended = [len(rollout.completion_ids) for rollout in own if int(rollout.completion_ids[-1]) in stop_ids]
    metrics.append(("completions/clipped_ratio", 1 - len(ended) / len(own)))
    for name, counts in (("length", lengths), ("terminated_length", ended or [0])):
        statistics = {"mean": sum(counts) / len(counts), "min": min(counts), "max": max(counts)}
        metrics += [(f"completions/{statistic}_{name}", float(value)) for statistic, value in statistics.items()]
    return metrics
