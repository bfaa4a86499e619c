"""Keeps the rows of `log_completions`, and what reward functions log through `log_extra` and `log_metric`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, override

import torch
from trl.trainer.utils import redact_secrets

from trl_ext.monitors.monitor import BatchEvent, Monitor


@dataclass(eq=False)
class CompletionsTable(Monitor):
    names: Sequence[str]
    """Of the reward functions."""
    most_rows: int
    """Of training, and as many of evaluation. With 0, no table is kept."""
    extra_columns: dict[str, list[Any]]
    extra_metrics: dict[str, list[float]]
    """The reward functions of this process add to these two."""
    _trained: list[dict[str, Any]] = field(default_factory=list)
    _held_out: list[dict[str, Any]] = field(default_factory=list)

    @override
    def on_batch(self, event: BatchEvent) -> None:
        batch, by_name = event.batch, defaultdict[str, list[float]](list)
        for name, values in batch.processes.gather(list(self.extra_metrics.items())):
            by_name[name] += values
        for name, values in by_name.items():
            self.reporter.log(name, fmean(values))
        if self.most_rows:
            rows = self._trained if event.is_training else self._held_out
            rows[:] = [*rows, *self._rows(event)][-self.most_rows :]
        self.extra_metrics.clear()
        self.extra_columns.clear()

    @override
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._held_out.clear()

    def columns(self) -> dict[str, Any]:
        """As TRL's trainer keeps them. It writes one file for a step, so that must hold both kinds of row."""
        rows = [*self._trained, *self._held_out]
        extra = {
            name: [row["extra"].get(name) for row in rows]
            for name in dict.fromkeys(n for r in rows for n in r["extra"])
        }
        if self._held_out:
            extra["split"] = ["train"] * len(self._trained) + ["eval"] * len(self._held_out)
        rewards = {name: [row["rewards"][index] for row in rows] for index, name in enumerate(self.names)}
        plain = {name: [row[name] for row in rows] for name in ("prompt", "completion", "advantages")}
        return {**plain, "rewards": rewards, "extra": extra, "images": []}

    def _rows(self, event: BatchEvent) -> list[dict[str, Any]]:
        extras = {
            completion: {name: values[place] for name, values in self.extra_columns.items() if place < len(values)}
            for place, completion in enumerate(event.batch.own.values())
        }
        texts = event.batch.gather(lambda c: {"prompt": c.row["prompt"], "completion": c.reply, "extra": extras[c]})
        # The stages copy rollouts, but not their tensors. A row that they dropped has no advantage.
        advantages = {id(r.completion_ids): r.advantage for group in reversed(event.trained) for r in group.rollouts}
        return [
            text | {"rewards": rewards, "advantages": _mean(advantages.get(id(rollout.completion_ids), 0.0))}
            for text, rewards, rollout in zip(
                redact_secrets(texts), event.batch.rewards.tolist(), event.batch.rollouts, strict=True
            )
        ]


def _mean(advantage: Any) -> float:
    return float(torch.as_tensor(advantage).float().mean())
