"""Evaluation through real vLLM."""

from functools import partial
from unittest import mock

import pytest
import torch
from evaluating import ROWS, by_problem, greedy_replies, run, saved
from peft import get_peft_model
from real_vllm import ENVIRONMENT, EXACT, SIZES, lora
from small_envs import Digits
from tiny_models import load_model

from trl_ext import evaluate

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def _exact_engines(monkeypatch):
    import vllm

    for name, value in (ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}).items():
        monkeypatch.setenv(name, value)
    with mock.patch.object(vllm, "LLM", partial(vllm.LLM, **EXACT)), torch.compiler.set_stance("force_eager"):
        yield


def test_an_adapters_greedy_replies_are_the_decoders(tiny):
    model = tiny(**SIZES)
    torch.manual_seed(0)
    adapted = get_peft_model(load_model(model), lora(init_lora_weights=False, lora_alpha=32)["peft_config"])
    adapted.save_pretrained("adapter")
    run("adapter", temperature=0, num_samples=1, use_vllm=True, dtype="float32")
    prompts, replies = [row["prompt"] for row in ROWS], [record["completion"] for record in saved()]
    assert replies == greedy_replies(adapted, prompts, 6) != greedy_replies(load_model(model), prompts, 6)


def test_greedy_episodes_are_the_decoders(tiny):
    settings = {"env": Digits, "eval_size": 4, "num_samples": 2, "temperature": 0, "max_turn_length": 5}
    for folder, use_vllm in (("vllm", True), ("decoder", False)):
        evaluate(tiny(**SIZES), output_dir=folder, use_vllm=use_vllm, dtype="float32", **settings)
    assert saved("vllm", "states") == saved("decoder", "states")
    assert max(len(record["completion"]) for record in saved("vllm", "states")) > 3


def test_further_samples_are_new_ones(tiny):
    for n in (4, 8):
        run(tiny(**SIZES), num_samples=n, use_vllm=True, batch_size=None, temperature=2)
    for texts in by_problem(saved(), "completion"):
        assert texts[:4] != texts[4:]
