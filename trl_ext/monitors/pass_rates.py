"""Turns the samples of an evaluation in training into pass@k, avg@n, majority vote and the success rate."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import trl.rewards
from torch import nn

from trl_ext.errors import InputError, require_choice, require_number
from trl_ext.measures import Tally, is_correct, scores_by_problem, tally
from trl_ext.rewards import REWARDS, unreadable_golds, vote_labels
from trl_ext.rewards.golds import unbound

_FORMAT_REWARDS = (REWARDS["think_format"], trl.rewards.think_format_reward)
_GRADERS = (*(f for f in REWARDS.values() if f not in _FORMAT_REWARDS), trl.rewards.accuracy_reward)
_GRADERS += (trl.rewards.reasoning_accuracy_reward,)
_GOLDS_LISTED = 10
READ_BY_VOTES = {"prompts": "prompt", "options": "options", "still_thinking": "still_thinking"}


@dataclass(frozen=True)
class HeldOutSample:
    problem: str
    """Equal for repeats of a problem."""
    rewards: Sequence[float]
    """From each reward function, with NaN where it gave none."""
    completion: Any = None
    row: Mapping[str, Any] = field(default_factory=dict)
    """The columns that the reward functions saw."""
    env: str | None = None
    success: bool | None = None
    """`None` unless the environment is known to report it."""
    failed: bool = False


class PassRates:
    """One reward function decides which samples are correct, so that a format reward cannot pass for accuracy.

    Args:
        env_reward: The one of `functions` that gives the environment's return, if there is an environment.
        warn: Says a thing once.
    """

    def __init__(
        self,
        functions: Sequence[Any],
        names: Sequence[str],
        *,
        pass_reward: str | None,
        pass_threshold: float,
        env_reward: Callable[..., Any] | None,
        warn: Callable[[str], None],
    ) -> None:
        require_number("pass_threshold", pass_threshold)
        self._functions, self._names, self._threshold = functions, names, pass_threshold
        self._env_reward, self._warn = env_reward, warn
        self._deciding = self._find_deciding(pass_reward)
        if self._deciding is None and pass_threshold != 1:
            raise InputError(f"`pass_threshold` has no effect. {self._how_to_decide}")

    def _find_deciding(self, pass_reward: str | None) -> int | None:
        if pass_reward is not None:
            require_choice("pass_reward", pass_reward, self._names)
            if self._names.count(pass_reward) > 1:
                raise InputError(f"`pass_reward` is `{pass_reward}`, the name of several functions. Rename one.")
            return self._names.index(pass_reward)
        functions = [unbound(each)[0] for each in self._functions]
        if graders := [i for i, each in enumerate(functions) if each in _GRADERS or each is self._env_reward]:
            return graders[0]
        others = [i for i, each in enumerate(functions) if each not in _FORMAT_REWARDS]
        # A reward model's scores have no level that means "correct".
        return others[0] if len(others) == 1 and not isinstance(functions[others[0]], nn.Module) else None

    @property
    def _how_to_decide(self) -> str:
        return f"Set `pass_reward` to the function that decides what is correct. There are: {', '.join(self._names)}."

    def check_best_metric(self, metric: str | None, samples_per_problem: int, loads_best: bool) -> None:
        """Or `metric_for_best_model` would fail only at the first evaluation."""
        if loads_best and metric in ("loss", "eval_loss"):
            self._warn(
                "The best model will be chosen by the loss, which in GRPO does not say how good it is. Set "
                "`metric_for_best_model` to `reward` or `pass@1`."
            )
        if not (found := re.search(r"(pass|avg|maj)@(\d+)$", metric or "")):
            return
        if self._deciding is None:
            raise InputError(f"`{metric}` needs a reward function that grades answers. {self._how_to_decide}")
        if found[1] == "maj" and self._env_reward is not None:
            raise InputError(f"`metric_for_best_model` is `{metric}`, but episodes have no answers to vote for.")
        k, n = int(found[2]), samples_per_problem
        if not (1 <= k <= n if found[1] == "pass" else k == n):
            raise InputError(
                f"`metric_for_best_model` is `{metric}`, but evaluation draws {n} samples of a problem. Set "
                "`num_generations_eval`, or choose another metric."
            )

    def list_unreadable_golds(self, dataset_name: str, read_answers: Callable[[], Sequence[Any]]) -> None:
        for function, grader in zip(self._functions, self._names, strict=True):
            gold = read_answers() if unbound(function)[0] in REWARDS.values() else []
            if gold and (rows := unreadable_golds(function, gold)):
                listed = ", ".join(f"row {row} ({gold[row]!r:.60})" for row in rows[:_GOLDS_LISTED])
                more = f", and {len(rows) - _GOLDS_LISTED:,} more" * (len(rows) > _GOLDS_LISTED)
                self._warn(
                    f"`{grader}` cannot read, and will not score, these answers of the {dataset_name}: {listed}{more}."
                )

    def metrics(self, groups: Sequence[Sequence[HeldOutSample]]) -> dict[str, float]:
        """Without a prefix. `groups` are those of a whole evaluation, from all processes, and have one size."""
        if self._deciding is None:
            self._warn(f"pass@k is not measured, since no grader is known. {self._how_to_decide}")
            return {}
        samples = [sample for group in groups for sample in group]
        # Many environments report success only as an episode ends by it.
        reporting = {sample.env for sample in samples if sample.success is not None}
        by_problem = defaultdict(list)
        for group in groups:
            if found := self._tally(group, self._deciding, reporting):
                by_problem[group[0].problem].append(found)
            else:
                self._warn(f"pass@k leaves out the problems that get no score from `{self._names[self._deciding]}`.")

        metrics = {} if self._env_reward is None else _episode_metrics(samples, reporting)
        if unscored := sum(math.isnan(sample.rewards[self._deciding]) and not sample.failed for sample in samples):
            metrics["unscored_samples"] = unscored
        if by_problem:
            # Repeats come from the dataset, and from filling the last batch of several processes.
            scores = scores_by_problem(list(map(_pooled, by_problem.values())), len(groups[0]))
            metrics |= {name: float(each.mean()) for name, each in scores.items() if name != "reward"}
            metrics["problems"] = len(by_problem)
        return metrics

    def _tally(self, group: Sequence[HeldOutSample], deciding: int, reporting: set[str | None]) -> Tally | None:
        function = self._functions[deciding]
        rewards = [None if math.isnan(sample.rewards[deciding]) else sample.rewards[deciding] for sample in group]
        successes = [bool(s.success) if function is self._env_reward and s.env in reporting else None for s in group]
        correct = [is_correct(*pair, self._threshold) for pair in zip(rewards, successes, strict=True)]
        if self._env_reward is not None:
            return tally(rewards, correct, has_failures=any(sample.failed for sample in group))
        columns = {name: [sample.row.get(column) for sample in group] for name, column in READ_BY_VOTES.items()}
        return tally(rewards, correct, vote_labels(function, [sample.completion for sample in group], **columns))


def _episode_metrics(samples: Sequence[HeldOutSample], reporting: set[str | None]) -> dict[str, float]:
    """As in pass@1, each problem counts once, and a failed episode is no success."""
    counts = {"total_episodes": len(samples), "failed_episodes": sum(sample.failed for sample in samples)}
    successes = defaultdict(list)
    for sample in samples if reporting else ():
        if sample.failed or sample.env in reporting:
            successes[sample.problem].append(bool(sample.success) and not sample.failed)
    return {**counts, **({"episodes/success": fmean(map(fmean, successes.values()))} if successes else {})}


def _pooled(tallies: list[Tally]) -> Tally:
    votes = [each.majority for each in tallies if each.majority is not None]
    samples, correct = sum(each.samples for each in tallies), sum(each.correct for each in tallies)
    return replace(tallies[0], samples=samples, correct=correct, majority=fmean(votes) if votes else None)
