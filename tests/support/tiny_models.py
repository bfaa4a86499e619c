"""Small random models and a character tokenizer, built on the spot."""

import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PAD, EOS = 0, 1
DIGITS = "0123456789+= "  # so few tokens that completions often end early
TEXT = string.printable
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m['content'] }}<eos>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
)

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_WINDOWED = {**_COMMON, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_WINDOWED, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, "tie_word_embeddings": False}
ARCHITECTURES = {
    "llama": _COMMON,
    "qwen2": {**_WINDOWED, "use_sliding_window": True},
    "qwen3": _COMMON,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    | {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {**_COMMON, "sliding_window": 5},
    "gemma": {**_COMMON, "tie_word_embeddings": False},
    "gemma3_text": _GEMMA,
    "gpt_neox": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
    "granite": {**_COMMON, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    "mixtral": {**_COMMON, "num_local_experts": 3, "sliding_window": 5},
    "olmo2": _COMMON,
    "phi3": {**_COMMON, "sliding_window": 5},
    "qwen3_moe": {**_COMMON, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"use_sliding_window": True, "sliding_window": 5},
    "smollm3": {**_WINDOWED, "use_sliding_window": True, "no_rope_layers": [1, 0]},
    # These take the padded path.
    "softcapped": {**_GEMMA, "model_type": "gemma2", "attn_logit_softcapping": 1.0},
    "lfm2": {**_COMMON, "layer_types": ["conv", "full_attention"]},
}


def make_tokenizer(alphabet=DIGITS):
    tokens = ["<pad>", "<eos>", "<turn>", "?", *alphabet.replace("?", "")]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        extra_special_tokens=["<turn>"],
        chat_template=TEMPLATE,
        padding_side="left",
    )


def save_model(folder, architecture, alphabet=DIGITS, context=2048, **overrides):
    tokenizer = make_tokenizer(alphabet)
    options = {"model_type": architecture, **ARCHITECTURES[architecture]}
    options |= {"initializer_range": 0.2, **overrides}  # large enough that attention and positions matter
    config = AutoConfig.for_model(
        vocab_size=len(tokenizer),
        max_position_embeddings=context,
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=EOS,
        **options,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
