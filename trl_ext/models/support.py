"""Which models the packed forward pass and the decoder serve exactly."""

from typing import Any

import torch

from trl_ext.errors import InputError

# In these, tokens meet only through transformers' attention interface. The tests check each against its own forward.
PACKABLE_MODEL_TYPES = (
    "gemma",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)


def packing_obstacle(model: Any) -> str | None:
    """Why our attention cannot stand in for this model's, or `None` if it can."""
    config = model.config
    if getattr(config, "attn_logit_softcapping", None):
        return "the model soft-caps its attention scores"
    if config.model_type not in PACKABLE_MODEL_TYPES:
        return f"the `{config.model_type}` architecture is not among those verified"
    if not type(config).__module__.startswith("transformers.models."):
        return "the model runs custom code"
    if config._attn_implementation != "sdpa":
        return f"`attn_implementation` is {config._attn_implementation!r}, not 'sdpa'"
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return "the model's attention is not causal"
    if (rope_type := _rope(config).get("rope_type")) in ("dynamic", "longrope"):
        return f"`{rope_type}` rotary embeddings depend on the batch's longest row"
    layers = (module for module in model.modules() if hasattr(module, "layer_idx"))
    if any(getattr(layer, "config", config) is not config for layer in layers):
        return "some layers have a config of their own, as with LoRA's `layer_replication`"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            return "the adapter is not plain LoRA"
    return None


def context_length(model: Any) -> int | None:
    """The most tokens that the model takes in one sequence, if its config says."""
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None)
    if length is None or length <= 0:
        return None
    # Users stretch rotary embeddings without raising `max_position_embeddings`.
    rope = _rope(config)
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length


def keep_4bit_layout(model: Any) -> None:
    """Evaluating on some CPUs makes bitsandbytes repack 4-bit weights for good, which breaks gradients and syncs."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
            if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
                raise InputError(
                    "This 4-bit model has already run on the CPU, and bitsandbytes repacked its weights in a way that "
                    "breaks gradients. Load the model again, and give it to the trainer before running it."
                )


def has_fast_bfloat16(use_cpu: bool) -> bool:
    if use_cpu:
        return torch.cpu._is_avx512_bf16_supported()
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.xpu.is_available()


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or {}
