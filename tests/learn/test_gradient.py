"""Through `train()`, the gradient is the objective's on unpadded rows."""

import pytest
from formula import assert_follows_objective
from harness import LOSS_TYPES, fixed_rollouts, lora_config, problems, train
from peft import LoraConfig, get_peft_model
from tiny_models import ARCHITECTURES, load_model

from trl_ext.models import packing
from trl_ext.models.support import PACKABLE_MODEL_TYPES

MAIN_ARCHITECTURES = ["llama", "qwen2", "qwen3", "gpt2", "mistral", "softcapped"]
VARIANTS = {
    "plain": {},
    "kl_iterations": {"beta": 0.3, "num_iterations": 2, "max_steps": 4},
    "lora_checkpointing_kl_iterations": {"beta": 0.3, "num_iterations": 3, "max_steps": 3}
    | {"lora": True, "gradient_checkpointing": True},
}


def assert_matches_formula(folder, architecture="llama", lora=False, **options):
    if options.get("loss_type") == "bnpo":  # its denominator is the micro-batch's, so make that the whole step
        options |= {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, "max_tokens_per_pass": 60}
    result = train(folder, peft_config=lora_config(architecture) if lora else None, **options)
    model = get_peft_model(load_model(folder), lora_config(architecture)) if lora else load_model(folder)
    reference = load_model(folder)
    assert len(result.gradients) == result.trainer.args.max_steps
    assert_follows_objective(result, model, reference=reference)
    return result


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("architecture", MAIN_ARCHITECTURES)
@pytest.mark.grid
def test_every_loss_type(tiny, architecture, loss_type, variant):
    options = {"loss_type": loss_type, "learning_rate": 0.002 if loss_type == "luspo" else 0.02, **VARIANTS[variant]}
    assert_matches_formula(tiny(architecture), architecture, **options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_takes_its_path(tiny, architecture, caplog):
    result = assert_matches_formula(tiny(architecture), router_aux_loss_coef=0.0, gradient_checkpointing=True)
    packed = all(len(input_ids) == 1 for input_ids in result.forwards)
    assert packed == (architecture in PACKABLE_MODEL_TYPES)
    assert ("padded path" in caplog.text) == (not packed)


def test_every_packable_architecture_is_tested():
    assert set(PACKABLE_MODEL_TYPES) <= set(ARCHITECTURES)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_completions_longer_than_an_attention_block(tiny, architecture, monkeypatch):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 4)
    assert_matches_formula(tiny(architecture))


def test_clipping_is_exercised(tiny):
    result = assert_matches_formula(tiny(), num_iterations=3, max_steps=3, epsilon=0.05, epsilon_high=0.1)
    assert result.logs[-1]["clip_ratio/region_mean"] > 0.05


@pytest.mark.parametrize(
    "options",
    [
        {"importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"top_k": 5, "top_p": 0.9},
        {"generation_kwargs": {"temperature": 1.3}},
        {"repetition_penalty": 1.2},
        {"scale_rewards": "none"},
        {"max_tokens_per_pass": 1},
        {"pad_to_multiple_of": 8},
        {"cast_lm_head_to_fp32": True},
        {"model_init_kwargs": {"attn_implementation": "eager"}},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=str,
)
def test_other_settings(tiny, options):
    assert_matches_formula(tiny(), num_iterations=2, max_steps=2, **options)


def test_chat_prompts_from_a_stream(tiny):
    chats = problems().map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    assert_matches_formula(tiny(), dataset=chats.to_iterable_dataset())


def test_replicated_layers_take_the_padded_path(tiny, caplog):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, layer_replication=[(0, 2), (1, 2)])
    result = train(tiny(), peft_config=config, rollout_func=fixed_rollouts())
    assert_follows_objective(result, get_peft_model(load_model(tiny()), config))
    assert "a config of their own" in caplog.text
