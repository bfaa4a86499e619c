"""Relates the log-probs of a sampler that keeps only the likeliest tokens to those over the whole vocabulary."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_TOKENS_AT_ONCE = 256  # top-p sorts the vocabulary for each


def logps_and_kept_mass(logits: Tensor, labels: Tensor, temperature: float, filters: Sequence[Any]) -> Tensor:
    """`[tokens, 2]`: each label's log-prob, and the log of the probability that the filters keep."""
    results = []
    for some_logits, some_labels in zip(logits.split(_TOKENS_AT_ONCE), labels.split(_TOKENS_AT_ONCE), strict=True):
        kept = logps = (some_logits.float() / temperature).log_softmax(-1)
        for apply in filters:
            kept = apply(None, kept)
        results.append(torch.stack([logps.gather(1, some_labels[:, None])[:, 0], kept.logsumexp(-1)], dim=1))
    return torch.cat(results)
