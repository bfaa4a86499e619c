"""Counts what TRL's loss clips and masks, by kind of row. Its own shares mix them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trl_ext.models.transfer import to_device
from trl_ext.rollout import Rollout, Source


def clipped_replay_tokens(rollouts: Sequence[Rollout], logps: Tensor, inputs: dict[str, Tensor], args: Any) -> Tensor:
    """How many replayed tokens the loss clips. TRL counts them together with the fresh ones."""
    replayed = _rows_where([rollout.source is Source.REPLAY for rollout in rollouts], logps.device)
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
    gaps = inputs["old_per_token_logps"] - inputs["sampling_per_token_logps"]
    sampled = _rows_where([r.sampler_logps is not None and r.num_actions > 0 for r in rollouts], gaps.device)
    gaps = gaps[sampled].nan_to_num(0.0)
    level, action = args.vllm_importance_sampling_mode.split("_")
    ratios = (gaps.sum(dim=1, keepdim=True) if level == "sequence" else gaps).exp()
    low, high = args.vllm_importance_sampling_clip_min or 0, args.vllm_importance_sampling_clip_max or torch.inf
    masked = ((ratios < low) | (ratios > high)).any(dim=1) & (action == "mask")
    return torch.stack([masked.sum(), torch.ones_like(masked).sum()])


def _rows_where(conditions: Sequence[bool], device: torch.device) -> Tensor:
    """Indexing with a list or a mask would wait for the device."""
    return to_device(torch.tensor(conditions).nonzero()[:, 0], device)
