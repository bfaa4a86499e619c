"""GPU code, tested without a GPU: no tensor in the wrong place, and no more host syncs in a pass than stock TRL has."""

import multiprocessing
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest import mock

import harness
import numpy as np
import pytest
import torch
from methods import OPTIONS
from peft import LoraConfig
from strict_device import device, training

from trl_ext import Plugin

BF16 = {"bf16": True, "gradient_checkpointing": True, "optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1}
VLLM = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_mode": "token_truncate"}
LORA = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
PARTS_OF_COMBINED = ("rl_plus", "repo", "ei")
SETUPS = {
    "plain": ("qwen3", {}),
    "vllm": ("qwen3", VLLM | BF16 | {"vllm_enable_sleep_mode": True}),
    "vllm_top_k": ("qwen3", VLLM | {"top_k": 5, "top_p": 0.9}),
    "lora_kl": ("qwen3", {"peft_config": LORA, "beta": 0.1, "gradient_checkpointing": True}),
    "off_policy": ("qwen3", {"beta": 0.1, "num_iterations": 2, "off_policy_mask_threshold": 0.5, "entropy_coef": 0.01}),
    "one_token": ("qwen3", {"max_completion_length": 1}),
    "window": ("gemma3_text", {}),
    "padded": ("softcapped", {}),
}
"""An architecture, and the settings that stock TRL is given too."""


@pytest.fixture(scope="module")
def child():
    """Calls a function in a process that has the device, since installing it changes torch for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # `kernels` refuses a device that it does not know.
        with mock.patch.dict(os.environ, USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1"):
            pool.submit(device.install).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="module")
def train(child, tiny):
    def run(setup, method, *, on_device=True, resumes=False, **more):
        architecture, settings = SETUPS[setup]
        settings = {"max_steps": 2} | settings | more
        return child(training.train, tiny(architecture), method, settings, on_device=on_device, resumes=resumes)

    return run


@pytest.fixture(scope="module")
def checked(train):
    """Trains on the device, and holds every pass to the syncs of stock's micro-batch in the same setup."""

    @cache
    def stock_syncs(setup):
        return min(train(setup, None, max_steps=1, gradient_accumulation_steps=2).passes, key=len)

    def run(setup, method, **more):
        report = train(setup, method, **more)
        ours, stock = max(report.passes, key=len), stock_syncs(setup)
        print(f"Host syncs in a pass of {method} ({setup}): {len(ours)}; stock TRL: {len(stock)}")
        assert len(ours) <= len(stock), f"more host syncs than stock TRL: {Counter(ours) - Counter(stock)}"
        return report

    return run


def flat_gradient(report):
    gradient = np.concatenate([values.ravel() for values in report.gradient.values()])
    assert 1e-6 < np.linalg.norm(gradient) < np.inf
    return gradient


def assert_same_gradient(report, expected):
    actual, expected = flat_gradient(report), flat_gradient(expected)
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("setup", "method"),
    [
        *(("plain", method) for method in OPTIONS),
        ("lora_kl", "grpo"),
        ("off_policy", "repo"),
        ("window", "starpo"),
        ("padded", "combined"),
    ],
)
def test_the_device_gives_the_gradient_that_the_cpu_gives(checked, train, setup, method):
    report = checked(setup, method)
    assert report.sampler == ("GenerateSampler" if setup == "padded" else "DecoderSampler")
    assert_same_gradient(report, train(setup, method, on_device=False))


def test_rows_share_a_long_prompt_in_the_decoder(checked, train):
    prompts = ["1+1=" * 12, "20+3=" * 11, "7" * 40, "55+6=" * 9]
    options = {"dataset": harness.problems(prompt=prompts), "top_k": 8, "top_p": 0.9, "min_p": 0.01, "max_steps": 1}
    report = checked("plain", "grpo", **options)
    assert report.has_shared_prefixes
    assert_same_gradient(report, train("plain", "grpo", on_device=False, **options))


@pytest.mark.parametrize("method", [name for name in OPTIONS if name not in PARTS_OF_COMBINED])
def test_a_colocated_engine_is_woken_and_loaded_to_sample_and_sleeps_through_the_update(checked, method):
    report = checked("vllm", method)
    flat_gradient(report)
    sampling = "wake_weights load wake_kv_cache (generate )+sleep "
    assert re.fullmatch(f"sleep (({sampling})+(pass )+){{2}}", " ".join(report.events) + " ")


@pytest.mark.parametrize("method", ["grpo", "repo"], ids=["from the engine", "found by the learner"])
def test_the_candidates_of_top_k(checked, method):
    report = checked("vllm_top_k", method)
    flat_gradient(report)
    assert re.fullmatch("(load generate (pass )+){2}", " ".join(report.events) + " ")


def test_a_step_with_nothing_to_train_on(checked):
    """Its pass forwards one token, and on rows of one token TRL's own loss has more syncs."""
    report = checked("one_token", "grpo", dataset=harness.problems(flat=[True] * 4), max_steps=1)
    assert not any(values.any() for values in report.gradient.values())


def test_evaluation(checked):
    report = checked("plain", "grpo", eval_dataset=harness.problems(), eval_strategy="steps", eval_steps=1, max_steps=1)
    (log,) = (log for log in report.logs if "eval_loss" in log)
    assert np.isfinite([log["eval_loss"], log["eval_reward"]]).all()


@pytest.mark.parametrize("method", ["starpo", "repo"])
def test_resuming_between_two_uses_of_a_batch(checked, train, method):
    resumed = checked("plain", method, num_iterations=2, resumes=True)
    assert_same_gradient(resumed, train("plain", method, num_iterations=2, on_device=False))


class MisplacesATensor(Plugin):
    def reweight(self, rollout, logps, old_logps):
        return torch.ones(len(logps)) + 0 * logps


class ReadsEachRow(Plugin):
    def reweight(self, rollout, logps, old_logps):
        return torch.full_like(logps, logps.exp().mean().item())


def test_a_misplaced_tensor_is_caught(train):
    options = {"plugins": [MisplacesATensor()], "max_steps": 1}
    flat_gradient(train("plain", "grpo", on_device=False, **options))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        train("plain", "grpo", **options)


def test_an_added_sync_is_caught_and_located(checked):
    with pytest.raises(AssertionError, match=r"more host syncs than stock TRL.*test_strict_device.py:\d+"):
        checked("plain", "grpo", plugins=[ReadsEachRow()], max_steps=1)


def syncs_of_a_copy(is_pinned, non_blocking):
    device.syncs.clear()
    (torch.ones(3).pin_memory() if is_pinned else torch.ones(3)).to(device.NAME, non_blocking=non_blocking)
    return len(device.syncs)


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_only_a_non_blocking_copy_from_pinned_memory_is_free(child, is_pinned, non_blocking):
    assert child(syncs_of_a_copy, is_pinned, non_blocking) == (0 if is_pinned and non_blocking else 1)
