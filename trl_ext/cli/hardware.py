"""Picks the device and the precision."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from trl_ext.models.support import has_fast_bfloat16

logger = logging.getLogger("trl_ext")

# Adam moves a weight by about the learning rate, and bfloat16 steps by 1.2e-4 at a typical weight of 0.02.
_SMALLEST_BFLOAT16_RATE = 1e-4


def hardware_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings to add to those that the user gave. Trained weights stay float32."""
    use_cpu = values["use_cpu"] or not torch.accelerator.is_available()
    defaults: dict[str, Any] = {"use_cpu": use_cpu}
    if use_cpu:
        defaults["dataloader_pin_memory"] = False
    if values["bf16"] is None and not values["fp16"]:
        defaults["bf16"] = has_fast_bfloat16(use_cpu)
    if values["dtype"] is None:
        # Under an adapter the model's own weights are frozen, so there is no update to round away.
        defaults["dtype"] = "bfloat16" if values["use_peft"] and defaults.get("bf16", values["bf16"]) else "float32"
    return defaults


def warn_of_rounded_updates(model: torch.nn.Module, args: Any) -> None:
    has_master_weights = args.deepspeed_plugin is not None or args.fsdp
    rounds = any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in model.parameters())
    if rounds and not has_master_weights and args.learning_rate < _SMALLEST_BFLOAT16_RATE:
        logger.warning(
            f"bfloat16 weights round away most updates at a learning rate of {args.learning_rate:g}. "
            "Set `dtype: float32`; the arithmetic can still run in bfloat16."
        )
