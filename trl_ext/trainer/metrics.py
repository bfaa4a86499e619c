"""What we add to TRL's logs, and what we correct in them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import torch
from torch import Tensor
from transformers import TrainerCallback

from trl_ext.functional import reward_std
from trl_ext.rollout import Group, Rollout, Source

_TOTALS = (
    "time/generate",
    "time/insert",
    "time/reward",
    "time/plugins",
    "time/score",
    "time/update",
    "time/optimizer",
    "tokens/generated",
    "tokens/forwarded",
)


class StepMeter(TrainerCallback):
    """Sums seconds and tokens over each optimizer step."""

    def __init__(self, metrics: Callable[[], dict[str, list[float]]], device: torch.device) -> None:
        self._metrics, self._device = metrics, device
        self.totals: dict[str, float] = defaultdict(float)
        self.effective_steps = 0
        self.ends_run = False
        """Set to stop after the current or the next step."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self.totals[f"time/{name}"] += self._now() - start

    @override
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.ends_run = False

    @override
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.totals.clear()  # which also discards what evaluation added
        self._step_start = self._now()

    @override
    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer_start = self._now()

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= self.ends_run
        self.totals["time/optimizer"] = self._now() - self._optimizer_start
        metrics = self._metrics()
        metrics["step_time"].append(self._optimizer_start - self._step_start)
        for name in _TOTALS:
            metrics[name].append(self.totals[name])
        self.effective_steps += bool(self.totals["passes_with_advantage"])
        metrics["effective_steps"] = [self.effective_steps]  # a running count, not to be averaged
        if self.totals["replayed_tokens"]:
            metrics["replay/clip_fraction"].append(self.totals["clipped_replay"] / self.totals["replayed_tokens"])
        if self.totals["sampled_rows"]:
            metrics["sampling/masked_rows"].append(self.totals["masked_rows"] / self.totals["sampled_rows"])

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def sample_metrics(
    own: Sequence[Rollout], rewards_per_function: Tensor, function_names: Sequence[str], stop_ids: Sequence[int]
) -> list[tuple[str, float]]:
    """TRL's reward and length metrics, over the rows that the policy sampled."""
    rewards = torch.tensor([rollout.reward for rollout in own])
    metrics = [("reward", float(rewards.nanmean())), ("reward_std", reward_std(rewards))]
    for name, values in zip(function_names, rewards_per_function.T, strict=True):
        metrics += [(f"rewards/{name}/mean", float(values.nanmean())), (f"rewards/{name}/std", reward_std(values))]

    lengths = [len(rollout.completion_ids) for rollout in own]
    ended = [len(rollout.completion_ids) for rollout in own if int(rollout.completion_ids[-1]) in stop_ids]
    metrics.append(("completions/clipped_ratio", 1 - len(ended) / len(own)))
    for name, counts in (("length", lengths), ("terminated_length", ended or [0])):
        statistics = {"mean": sum(counts) / len(counts), "min": min(counts), "max": max(counts)}
        metrics += [(f"completions/{statistic}_{name}", float(value)) for statistic, value in statistics.items()]
    return metrics


def trained_advantages(generated: Sequence[Group], trained: Sequence[Group]) -> list[float]:
    """For the completions table: each generated row's advantage after the plugins, or 0 if they dropped it."""
    # The stages copy rollouts, but not their tensors.
    advantages = {id(r.completion_ids): r.advantage for group in reversed(trained) for r in group.rollouts}
    rows = [advantages.get(id(r.completion_ids), 0.0) for group in generated for r in group.rollouts]
    return [float(torch.as_tensor(advantage).float().mean()) for advantage in rows]


def clipped_replay_tokens(rollouts: Sequence[Rollout], logps: Tensor, inputs: dict[str, Tensor], args: Any) -> Tensor:
    """How many replayed tokens the loss clips. TRL counts them together with the fresh ones."""
    replayed = [row for row, rollout in enumerate(rollouts) if rollout.source is Source.REPLAY]
    mask, advantages = inputs["completion_mask"][replayed], inputs["advantages"][replayed]
    log_ratio = (logps.detach() - inputs["old_per_token_logps"])[replayed]
    if args.importance_sampling_level == "sequence":
        log_ratio = log_ratio.sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    low, high = 1 - args.epsilon, 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
    if args.loss_type == "cispo":
        low, high = 0, args.epsilon_high
    elif args.loss_type in ("sapo", "vespo"):  # these fade a ratio out, and clip nothing
        low, high = 0, torch.inf
    ratio = log_ratio.exp()
    return ((((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))) * mask).sum()


def masked_sampled_rows(rollouts: Sequence[Rollout], inputs: dict[str, Tensor], args: Any) -> Tensor:
    """How many sampled rows vLLM's correction masks, in whole or in part, and how many there are.

    TRL's own share also counts padding and exempt rows.
    """
    sampled = [row for row, r in enumerate(rollouts) if r.sampler_logps is not None and r.num_actions]
    gaps = (inputs["old_per_token_logps"] - inputs["sampling_per_token_logps"])[sampled].nan_to_num(0.0)
    level, action = args.vllm_importance_sampling_mode.split("_")
    ratios = (gaps.sum(dim=1, keepdim=True) if level == "sequence" else gaps).exp()
    low, high = args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max or torch.inf
    masked = ((ratios < low) | (ratios > high)).any(dim=1) & (action == "mask")
    return torch.stack([masked.sum(), torch.ones_like(masked).sum()])
