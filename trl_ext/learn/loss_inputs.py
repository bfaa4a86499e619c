"""Lays rollouts out as the padded rows that TRL's loss consumes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trl_ext.models.scoring import Scores
from trl_ext.models.transfer import to_device
from trl_ext.rollout import MAIN_TERM, Rollout, Source

type TokenWeights = Callable[[Rollout, Tensor, Tensor], Sequence[Tensor]]


def to_loss_inputs(
    rollouts: Sequence[Rollout],
    scores: Scores,
    *,
    loss_rows: int,
    on_policy: bool,
    has_sampler_logps: bool,
    token_weights: TokenWeights | None,
    entropy_weight: float | None = None,
) -> tuple[dict[str, Any], Scores]:
    """TRL's loss inputs and the scores, both padded with masked rows to `loss_rows`, which all processes share.

    `on_policy` says that the weights have not changed since this generation was sampled.
    """
    current = scores.logps.detach()
    device = current.device

    def pad(values: Tensor) -> Tensor:
        return F.pad(values, (0, 0, 0, loss_rows - len(values)))

    def column(values: Sequence[float]) -> Tensor:
        return to_device(torch.tensor(values)[:, None], device)

    def stack(values: Sequence[Tensor | None], default: Tensor) -> Tensor:
        """Rows that are `None` come from `default`, as does every untrained token."""
        if all(value is None for value in values):
            return default
        rows = [torch.zeros(len(r.action_mask)) if v is None else v for v, r in zip(values, rollouts, strict=True)]
        given = column([value is not None for value in values])
        return torch.where(given & mask, to_device(pad_sequence(rows, batch_first=True), device), default)

    mask = to_device(pad_sequence([r.action_mask & r.is_scored for r in rollouts], batch_first=True), device)
    old = stack([None if on_policy and r.source is not Source.REPLAY else r.old_logps for r in rollouts], current)

    advantages = column([0.0 if isinstance(r.advantage, Tensor) else r.advantage for r in rollouts])
    advantages = stack([r.advantage if isinstance(r.advantage, Tensor) else None for r in rollouts], advantages)
    if token_weights is not None:
        weights = torch.ones_like(current)
        for row, rollout in enumerate(rollouts):
            span = row, slice(len(rollout.completion_ids))
            for factor in token_weights(rollout, current[span], old[span]) if rollout.num_actions else ():
                weights[span] *= to_device(factor, device)
        advantages = torch.where(mask, advantages * weights, 0.0)

    external = column([r.source is Source.EXTERNAL for r in rollouts])
    inputs = {
        "completion_mask": mask.long(),
        "advantages": advantages,
        # Against the current log-probs, a ratio is 1 and the KL penalty and its gradient are 0.
        "old_per_token_logps": torch.where(external, current, old),
        "ref_per_token_logps": stack([r.ref_logps if r.term == MAIN_TERM else None for r in rollouts], current),
    }
    if has_sampler_logps:
        # TRL applies no correction and no off-policy mask where the sampler's log-prob is NaN.
        # A replayed row's old log-probs give it no correction, and leave it open to that mask.
        sampler = [r.old_logps if r.source is Source.REPLAY else r.sampler_logps for r in rollouts]
        unknown = torch.where(mask, torch.nan, current)
        inputs["sampling_per_token_logps"] = stack(sampler, unknown)
    if any(r.ratio_scale != 1 for r in rollouts):
        # Both move, so that vLLM's correction, which is their difference, stays as it was.
        shifts = column([r.ratio_scale for r in rollouts]).log() * mask
        for name in inputs.keys() & {"old_per_token_logps", "sampling_per_token_logps"}:
            inputs[name] = inputs[name] - shifts
    inputs = {name: pad(value) for name, value in inputs.items()}
    # The loss reads only the shapes of the ids, since the scores are given.
    inputs["completion_ids"] = inputs["completion_mask"]
    inputs["prompt_ids"] = inputs["prompt_mask"] = inputs["completion_mask"][:, :0]
    entropies = scores.entropies
    if entropies is not None and entropy_weight is not None:
        # TRL takes the pass's mean. Only the gradient is rescaled, so that the logs and the controller see entropies.
        factors = column([r.term == MAIN_TERM for r in rollouts]) * entropy_weight * mask.sum()
        entropies = entropies.detach() + factors * (entropies - entropies.detach())
    return inputs, Scores(pad(scores.logps), None if entropies is None else pad(entropies), scores.aux_loss)
