"""The methods' mathematics, as pure functions of tensors."""

from collections.abc import Callable

import torch
from torch import Tensor


def centred_rewards(rewards: Tensor) -> Tensor:
    """`[G]` → `[G]`: each reward less the group's mean. Exactly 0 for NaN rewards and for a constant group."""
    scored = rewards[~rewards.isnan()]
    if not len(scored) or scored.min() == scored.max():
        return torch.zeros_like(rewards)
    return (rewards - scored.mean()).nan_to_num(nan=0.0)


def reward_std(rewards: Tensor) -> float:
    """The sample standard deviation of the rewards that are not NaN, or 0 if there are fewer than two."""
    scored = rewards[~rewards.isnan()]
    return float(scored.std()) if len(scored) > 1 else 0.0


# Each takes log p (current policy) and log q (policy at generation), and returns d factor / d log p. For all but
# LUFFY's the factor is proportional to p, so that derivative is the factor itself.
TRACE_ESTIMATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mis": lambda logp, logq: 4 * logp.exp() / (3 * logq.exp() + 1),
    "estimate": lambda logp, logq: 2 * logp.exp() / (logq.exp() + 1),
    "oracle": lambda logp, logq: logp.exp(),
    "proxy": lambda logp, logq: (logp - logq).exp(),
    "luffy": lambda logp, logq: 0.1 * logp.exp() / (logp.exp() + 0.1) ** 2,
}


def trace_weights(logps: Tensor, old_logps: Tensor, estimator: str = "mis", gamma: float = 0.5) -> Tensor:
    """Elementwise, detached `w` such that a trace token's gradient is `-advantage * w * ∇ log p`.

    RL-PLUS (arXiv 2508.00222): the estimator's ratio times the exploration weight `(1 - p) ** gamma`.
    """
    precision = torch.promote_types(logps.dtype, torch.float32)  # bfloat16 rounds p = 0.999 to 1
    logps, old_logps = logps.detach().to(precision), old_logps.detach().to(precision)
    exploration = (-logps.expm1()).clamp(min=0) ** gamma
    return TRACE_ESTIMATORS[estimator](logps, old_logps) * exploration
