"""On the same rollouts, we make TRL's update and report its figures."""

import pytest
from against_stock import OURS, STOCK, assert_same_training
from harness import LOSS_TYPES, build, checksum_reward, problems, relative_error, train
from peft import LoraConfig, PromptTuningConfig


def length(completion_ids, **_):
    return [len(ids) / 7 for ids in completion_ids]


async def parity(completion_ids, **_):
    return [None if len(ids) == 3 else sum(ids) % 2 for ids in completion_ids]


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.2, "num_iterations": 2},
        {"gradient_accumulation_steps": 2, "steps_per_generation": 4},
        {"mask_truncated_completions": True},
        {"observations": True, "mask_truncated_completions": True},
    ],
    ids=str,
)
@pytest.mark.grid
def test_loss_types(tiny, loss_type, options):
    assert_same_training(tiny(), loss_type=loss_type, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 3, "steps_per_generation": 4, "max_steps": 5},
        {"gradient_accumulation_steps": 3, "steps_per_generation": 2, "num_iterations": 2, "max_steps": 5},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "num_iterations": 2},
        {"top_entropy_quantile": 0.2},  # at 0.4 the threshold falls among equal entropies, and rounding decides
        {"entropy_coef": 0.1},
        {"use_adaptive_entropy": True, "entropy_coef": 0.05, "entropy_target": 5.0},
        {"off_policy_mask_threshold": 0.001, "num_iterations": 3},
        {"delta": 1.25, "num_iterations": 3},
        {"scale_rewards": "batch"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {
            "multi_objective_aggregation": "normalize_then_sum",
            "reward_funcs": [length, parity],
            "reward_weights": [2, 1],
        },
        {"reward_funcs": [length, parity], "reward_weights": [0.3, 1], "scale_rewards": "batch"},
        {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 1, "num_iterations": 2, "max_steps": 4},
        {"score": lambda ids, flat: None if len(ids) % 4 == 0 else checksum_reward(ids, flat)},
        {"peft_config": LoraConfig(target_modules=["q_proj", "v_proj"], use_dora=True), "beta": 0.1},
        {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}
        | {"dataset": problems(prompt=["1+1=", "2+3=", "4+4=", "7+1="])},
    ],
    ids=lambda options: ",".join(options),
)
def test_other_settings(tiny, options):
    assert_same_training(tiny(), **options)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "mistral", "softcapped", "mixtral"])
def test_architectures(tiny, architecture):
    assert_same_training(tiny(architecture), router_aux_loss_coef=0.5 if architecture == "mixtral" else None)


def test_gpt2_where_prompts_need_no_padding(tiny):
    assert_same_training(tiny("gpt2"), dataset=problems(prompt=["1+1=", "2+3=", "4+4=", "7+1="]))


def test_a_step_with_nothing_to_learn_still_advances_adam(tiny):
    def weights(**options):
        calls = iter(range(1000))
        score = lambda ids, flat: checksum_reward(ids, flat or next(calls) >= 12)  # noqa: E731
        options |= {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.01, "max_steps": 3}
        return train(tiny(), score=score, **options).weights

    stock, ours = weights(**STOCK), weights(**OURS)
    moved = [{name: run[2][name] - run[1][name] for name in run[1]} for run in (ours, stock)]
    assert relative_error(*moved) < 1e-3


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo"])
def test_evaluation(tiny, loss_type):
    options = {"loss_type": loss_type, "per_device_eval_batch_size": 12}
    stock, ours = (
        build(tiny(), eval_dataset=problems(), **side, **options).trainer.evaluate() for side in (STOCK, OURS)
    )
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"], abs=1e-5)
