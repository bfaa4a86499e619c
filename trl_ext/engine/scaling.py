"""TRL's `scale_rewards`, for advantages that TRL did not compute."""

from collections.abc import Sequence

import torch

from trl_ext.functional import reward_std
from trl_ext.rollout import Group

_STD_EPSILON = 1e-4  # TRL's, so that added groups are scaled like generated ones


def advantage_divisors(groups: Sequence[Group], scale_rewards: str) -> list[float]:
    """One for each group. Each term is a batch of its own, so that added rows do not rescale generated ones."""
    if scale_rewards == "none":
        return [1.0] * len(groups)
    if scale_rewards == "group":
        return [reward_std(group.rewards) + _STD_EPSILON for group in groups]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    stds = {
        term: reward_std(torch.tensor([r.reward for r in rollouts if r.term == term], dtype=torch.float64))
        for term in {rollout.term for rollout in rollouts}
    }
    return [stds[group.rollouts[0].term] + _STD_EPSILON for group in groups]
