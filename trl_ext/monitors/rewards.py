"""Logs rewards and lengths under TRL's names, over the policy's own samples, and notices rewards that cannot train."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, override

import torch
from torch import Tensor

from trl_ext.collect.batch import Batch
from trl_ext.functional import reward_std
from trl_ext.monitors.monitor import BatchEvent, Monitor

FLAT_BATCHES_BEFORE_WARNING = 10


@dataclass(eq=False)
class RewardMonitor(Monitor):
    names: Sequence[str]
    """Of the reward functions."""
    tokenizer: Any
    scales_by_batch: bool
    _flat_values: dict[int, set[float]] = field(default_factory=lambda: defaultdict(set))
    _flat_batches: dict[int, int] = field(default_factory=lambda: defaultdict(int))

    @override
    def on_batch(self, event: BatchEvent) -> None:
        batch, log = event.batch, self.reporter.log
        sampled = batch.sampled_rows
        totals = torch.cat([group.rewards for group in batch.groups])
        # The mean of batches' means would overweight an evaluation's short last batch.
        scored = totals[~totals.isnan()].tolist() or [torch.nan]
        for value in [totals[sampled].float().nanmean()] if event.is_training else scored:
            log("reward", value)
        log("reward_std", _std(totals[sampled]))
        for name, values in zip(self.names, batch.rewards[sampled].T, strict=True):
            log(f"rewards/{name}/mean", values.nanmean())
            log(f"rewards/{name}/std", _std(values))
        scaled_together = [totals] if self.scales_by_batch else [group.rewards for group in batch.groups]
        log("frac_reward_zero_std", fmean(len(each) == 1 or _std(each) == 0 for each in scaled_together))
        log("reward_group_std", group_spread(batch))
        self._log_lengths(batch)
        self._notice_missing_scores(batch)
        if event.is_training:
            self._notice_flat_rewards(batch)

    def _log_lengths(self, batch: Batch) -> None:
        facts = [batch.facts[row] for row in batch.sampled_rows]
        lengths, ended = [each.length for each in facts], [each.length for each in facts if not each.is_cut]
        self.reporter.totals["tokens/generated"] += sum(lengths)
        self.reporter.log("completions/clipped_ratio", 1 - len(ended) / len(facts))
        for name, counts in (("length", lengths), ("terminated_length", ended or [0])):
            for statistic, of in (("mean", fmean), ("min", min), ("max", max)):
                self.reporter.log(f"completions/{statistic}_{name}", of(counts))

    def _notice_missing_scores(self, batch: Batch) -> None:
        is_missing = batch.rewards.isnan().unflatten(0, (-1, batch.group_size))
        is_unscored = is_missing.all(dim=2, keepdim=True)
        for row, completion in batch.own.items() if is_unscored.any() else ():
            if is_unscored.flatten()[row] and not completion.has_failed:
                self.reporter.warn(
                    "All reward functions returned `None` for a row, which is left out of training. Its prompt is "
                    f"{completion.row['prompt']!r:.300}, and its completion is {completion.reply!r:.300}.",
                    key="unscored row",
                )
        if len(self.names) == 1:
            return
        # A function that scores none of a group's rows does not apply to its problem, and moves no advantage.
        counts_as_zero = is_missing & ~is_unscored & ~is_missing.all(dim=1, keepdim=True)
        self.reporter.log("rewards/partly_scored", counts_as_zero.any(dim=2).float().mean())
        for function in counts_as_zero.flatten(0, 1).any(dim=0).nonzero()[:, 0].tolist():
            self.reporter.warn(
                f"The reward function `{self.names[function]}` returned `None` for only some rows of a group. Beside "
                "the other functions' scores that counts as 0, as in TRL (see `rewards/partly_scored`). To leave a row "
                "out, return `None` from every function."
            )

    def _notice_flat_rewards(self, batch: Batch) -> None:
        for index, rewards in enumerate(batch.rewards[batch.sampled_rows].T):
            values = self._flat_values[index] | set(rewards[~rewards.isnan()].tolist())
            self._flat_values[index] = values if len(values) <= 1 else set()
            self._flat_batches[index] = self._flat_batches[index] + 1 if len(values) <= 1 else 0
            if self._flat_batches[index] == FLAT_BATCHES_BEFORE_WARNING:
                given = "".join(f"{value:g}" for value in values) or "no score"
                reply = self.tokenizer.decode(batch.rollouts[batch.sampled_rows[0]].completion_ids[-200:])
                self.reporter.warn(
                    f"The reward function `{self.names[index]}` has given {given} to every sample for "
                    f"{FLAT_BATCHES_BEFORE_WARNING} batches, so it cannot tell them apart. Check that it reads replies "
                    f"like {reply!r}",
                    key=f"flat reward {index}",
                )


def group_spread(batch: Batch) -> float:
    """The mean over the groups of the standard deviation of their samples' rewards."""
    rewards = torch.full((len(batch.facts),), torch.nan, dtype=torch.float64)
    rewards[batch.sampled_rows] = torch.cat([group.rewards for group in batch.groups])[batch.sampled_rows]
    return fmean(map(reward_std, rewards.view(-1, batch.group_size)))


def _std(rewards: Tensor) -> float:
    """NaN for fewer than two scores, which leaves it out of the logs."""
    scored = rewards[~rewards.isnan()]
    return torch.nan if len(scored) < 2 else reward_std(scored) * float(scored.min() < scored.max())
