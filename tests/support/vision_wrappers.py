"""Small random vision-language models, whose language model lies inside a wrapper."""

import torch
from tiny_models import ARCHITECTURES, EOS, PAD, make_tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

_VISION = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]},
}
WRAPPERS = {
    "qwen3_5": (_QWEN_TEXT, _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}, {}),
    "gemma3": (
        {"tie_word_embeddings": False},
        _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        {"mm_tokens_per_image": 4, "tie_word_embeddings": False},
    ),
}


def save_wrapper(folder, model_type):
    tokenizer = make_tokenizer()
    text, vision, others = WRAPPERS[model_type]
    text = ARCHITECTURES["llama"] | text | {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    text |= {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": EOS, "initializer_range": 0.2}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **others)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
