"""TRL's `scale_rewards`, for advantages that TRL did not compute."""

from collections.abc import Sequence

import torch

from trl_ext.functional import reward_std
from trl_ext.rollout import Group

_STD_EPSILON = 1e-4  # TRL's, so that added groups are scaled like generated ones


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
