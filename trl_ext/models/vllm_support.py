"""Which saved adapters vLLM serves as they were trained."""

from trl_ext.models.loading import SavedModel

_UNSERVED_SETTINGS = (
    *("rank_pattern", "alpha_pattern", "use_dora", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens"),
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def vllm_obstacle(saved: SavedModel) -> str | None:
    """What vLLM would fail on or, worse, leave out without a word. `None` if there is nothing."""
    adapter = saved.adapter
    if adapter is None:
        return None
    if adapter.peft_type != "LORA":
        return "it is not LoRA"
    if setting := next((name for name in _UNSERVED_SETTINGS if getattr(adapter, name, None)), None):
        return f"it sets `{setting}`"
    if str(adapter.init_lora_weights).lower().startswith(_CHANGING_THE_BASE):
        return f"its `init_lora_weights`, {adapter.init_lora_weights}, changes the weights of the base"
    if saved.base_changes.quantization_config:
        return "it was trained on a quantized base (QLoRA)"
    if changed := next(iter(saved.base_changes.text_config), None):
        return f"it was trained with another `{changed}` than its base has"
    if whole := next((key for key in saved.adapter_shapes if ".lora_" not in key), None):
        return f"it replaces the weight `{whole}` whole, as with a changed vocabulary"
    is_wrapper = saved.config.get_text_config() is not saved.config
    if is_wrapper and not any("language_model." in key for key in saved.adapter_shapes):
        return "it was trained on the language model alone, and vLLM loads the whole vision model"
    return None
