"""GRPO's advantages, under TRL's `scale_rewards` and `multi_objective_aggregation`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_ext.functional import centred_rewards, reward_std
from trl_ext.rollout import Group

_STD_EPSILON = 1e-4  # TRL's


def with_grpo_advantages(
    groups: Sequence[Group], per_function: Tensor, weights: Tensor, scale_rewards: str, aggregation: str
) -> list[Group]:
    """`per_function` is `[rows, functions]`. Its sums have more digits than the rollouts' rewards keep."""
    rewards = per_function.double().unflatten(0, (len(groups), -1))
    is_unscored = rewards.isnan().all(dim=2)
    if aggregation == "normalize_then_sum":
        each = torch.stack([torch.stack([_standardised(column) for column in group.T], dim=1) for group in rewards])
        totals = (each @ weights.double()).masked_fill(is_unscored, torch.nan)
        advantages = _standardised(totals.flatten()).view_as(totals) * each.flatten(1).any(dim=1, keepdim=True)
        return [group.with_advantages(values.tolist()) for group, values in zip(groups, advantages, strict=True)]
    totals = (rewards * weights).nansum(dim=2).masked_fill(is_unscored, torch.nan)
    return [
        group.with_advantages((centred_rewards(exact) * centred_rewards(group.rewards).any() / divisor).tolist())
        for group, exact, divisor in zip(groups, totals, advantage_divisors(groups, scale_rewards), strict=True)
    ]


def _standardised(rewards: Tensor) -> Tensor:
    return centred_rewards(rewards) / (reward_std(rewards) + _STD_EPSILON)


def advantage_divisors(groups: Sequence[Group], scale_rewards: str) -> list[float]:
    """One for each group. Groups that open with the same term are a batch, so added groups rescale no others."""
    if scale_rewards == "none":
        return [1.0] * len(groups)
    if scale_rewards == "group":
        return [reward_std(group.rewards) + _STD_EPSILON for group in groups]
    terms = [group.rollouts[0].term for group in groups]
    stds = {
        term: reward_std(torch.cat([g.rewards for g, own in zip(groups, terms, strict=True) if own == term]))
        for term in set(terms)
    }
    return [stds[term] + _STD_EPSILON for term in terms]
