"""From graded samples to pass@k, avg@n and majority vote, with 95% intervals over the problems."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Any

import torch
from torch import Tensor

from trl_ext.functional import pass_at_k_curve

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Tally:
    """One problem's samples."""

    samples: int
    correct: int
    reward: float | None
    """The mean of those that have one. `None` if every episode failed."""
    majority: float | None = None
    """The chance that a vote is right, where the samples have answers to vote for."""


def problem_key(row: Mapping[str, Any]) -> str:
    """Equal for repeats of a problem. With a prompt and an answer, other columns are taken for labels."""
    if row.get("prompt") is not None and row.get("answer") is not None:
        row = {name: row.get(name) for name in ("prompt", "answer", "seed")}
    return hashlib.sha256(json.dumps(dict(row), sort_keys=True, default=str).encode()).hexdigest()[:20]


def is_correct(reward: float | None, success: bool | None, threshold: float) -> bool:
    """An environment's `success` decides, if it reports one. Allows for rounding: ten times 0.1 is just under 1."""
    if reward is None:
        return False
    if success is not None:
        return success
    return reward >= threshold or math.isclose(reward, threshold, rel_tol=1e-6, abs_tol=1e-15)


def tally(
    rewards: Sequence[float | None],
    correct: Sequence[bool],
    votes: Sequence[str | None] | None = None,
    has_failures: bool = False,
) -> Tally | None:
    """Samples with no reward count as wrong. `None` if the reward does not apply: none has one, and none failed."""
    scored = [reward for reward in rewards if reward is not None]
    if not (scored or has_failures):
        return None
    majority = None if votes is None else _majority(votes, correct)
    return Tally(len(rewards), sum(correct), fmean(scored) if scored else None, majority)


def _majority(votes: Sequence[str | None], correct: Sequence[bool]) -> float:
    """A sample with no answer does not vote, and tied answers share the credit."""
    voters = defaultdict(list)
    for vote, is_correct in zip(votes, correct, strict=True):
        if vote is not None:
            voters[vote].append(is_correct)
    most = max(map(len, voters.values()), default=0)
    return fmean([fmean(each) for each in voters.values() if len(each) == most] or [0])


def scores_by_problem(tallies: Sequence[Tally], n: int) -> dict[str, Tensor]:
    """Each metric's score on each problem. Every problem has at least `n` samples."""
    samples, correct = torch.tensor([(each.samples, each.correct) for each in tallies]).T
    scores = {f"pass@{k}": column for k, column in enumerate(pass_at_k_curve(samples, correct, n).T, start=1)}
    scores[f"avg@{n}"] = correct.double() / samples
    # A problem that no sample solves loses any vote. A solved one with no answers to vote for leaves it unknown.
    unvoted = [each for each in tallies if each.majority is None]
    if len(unvoted) < len(tallies) and not any(each.correct for each in unvoted):
        scores[f"maj@{n}"] = torch.tensor([each.majority or 0 for each in tallies], dtype=torch.float64)
    rewards = [math.nan if each.reward is None else each.reward for each in tallies]
    return scores | {"reward": torch.tensor(rewards, dtype=torch.float64)}


def estimates(tallies: Sequence[Tally]) -> dict[str, Estimate]:
    return _with_intervals(scores_by_problem(tallies, tallies[0].samples), 0, _Z**2 / 2)


def paired_differences(first: Sequence[Tally], second: Sequence[Tally]) -> dict[str, Estimate]:
    """The second model less the first, on the same problems in the same order, for the metrics that both have."""
    before, after = (scores_by_problem(tallies, tallies[0].samples) for tallies in (first, second))
    return _with_intervals({name: after[name] - before[name] for name in before if name in after}, -1, 1)


def _with_intervals(scores: dict[str, Tensor], lowest: float, weight: float) -> dict[str, Estimate]:
    rates = {name: _bounded(each, lowest, weight) for name, each in scores.items() if name != "reward"}
    rewards = scores["reward"][~scores["reward"].isnan()]
    return rates | ({"reward": _mean(rewards)} if len(rewards) else {})


def _bounded(scores: Tensor, lowest: float, weight: float) -> Estimate:
    """A normal interval, after `weight` imagined problems at each end of the range `lowest` to 1.

    Without them, a model that solves none of 30 problems would be known to solve none at all. On pass-or-fail scores
    this is Agresti and Coull's interval, and for differences Bonett and Price's.
    """
    count = len(scores) + 2 * weight
    centre = (float(scores.sum()) + weight * (lowest + 1)) / count
    variance = (float(scores.square().sum()) + weight * (lowest**2 + 1)) / count - centre**2
    margin = _Z * math.sqrt(variance / count)
    return Estimate(float(scores.mean()), max(centre - margin, lowest), min(centre + margin, 1.0))


def _mean(scores: Tensor) -> Estimate:
    """Student's interval, for scores without bounds."""
    from scipy.special import stdtrit

    mean = float(scores.mean())
    if len(scores) < 2:
        return Estimate(mean, None, None)
    margin = float(stdtrit(len(scores) - 1, 0.975) * scores.std() / math.sqrt(len(scores)))
    return Estimate(mean, mean - margin, mean + margin)
