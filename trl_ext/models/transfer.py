"""Moves what the host has built to the model's device, without waiting for that device."""

import torch
from torch import Tensor

_PINNING_DEVICES = {"cuda"}


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain `to` waits until the GPU has finished all its queued work, and the GPU then idles until it gets more.

    A copy from pinned memory only joins the queue. Nothing else holds the pinned tensor, and torch reuses its memory
    only once the copy is done.
    """
    if tensor.is_cpu and device.type in _PINNING_DEVICES:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
