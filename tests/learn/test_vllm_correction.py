"""The correction for vLLM's log-probs, and how its engine is called, with a stand-in that is wrong by a set amount."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl
from formula import assert_follows_objective, expected_gradient, group_advantages, leads_with_trace, newest, token_logps
from harness import Row, build, relative_error, train
from small_envs import Digits, digit_steps, play, rollouts_of
from tiny_models import EOS, load_model
from transformers import TopKLogitsWarper, TopPLogitsWarper

from trl_ext import (
    ExternalTraces,
    InputError,
    Replay,
    StepRetrieval,
)
from trl_ext.models.filtered_logps import logps_and_kept_mass


@pytest.fixture
def vllm(monkeypatch):
    """Stands in for vLLM, under TRL's wrapper for stock and under our sampler.

    It notes each call's size, and reports log-probs that are off by `gap`.
    """
    engine = SimpleNamespace(requests=[], gap=0.0, seeds=[], was_autocast=set())

    def start(model, **options):
        def generate(prompts, **_):
            engine.requests.append(len(prompts))
            engine.seeds.append(np.random.randint(2**31))  # as vLLM seeds a request on a GPU
            engine.was_autocast.add(torch.is_autocast_enabled("cpu"))
            generator = torch.Generator().manual_seed(len(engine.requests))
            completions = [
                [*torch.randint(4, 16, (row % 5,), generator=generator).tolist(), EOS] for row in range(len(prompts))
            ]
            with torch.no_grad():
                logps = [token_logps(model, Row(*pair, 0, {}), 0.8) for pair in zip(prompts, completions, strict=True)]
            return prompts, completions, [(row[:, None] + engine.gap).tolist() for row in logps], None, None

        def generate_outputs(prompts, **_):
            _, completions, logps, _, _ = generate([prompt["prompt_token_ids"] for prompt in prompts])
            flat = [SimpleNamespace(logprobs=[top[0] for top in row]) for row in logps]
            pairs = zip(completions, flat, strict=True)
            outputs = [SimpleNamespace(token_ids=ids, logprobs=row, sampling_mask=None) for ids, row in pairs]
            return [SimpleNamespace(outputs=[output]) for output in outputs]

        engine.requests.clear()
        calls = {"generate": generate, "sync_weights": lambda: None, "sleep": lambda: None}
        return SimpleNamespace(llm=SimpleNamespace(generate=generate_outputs), **calls, **options)

    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", start)
    monkeypatch.setattr("trl.trainer.grpo_trainer.is_vllm_available", lambda **_: True)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(SamplingParams=dict))
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", SimpleNamespace(StructuredOutputsParams=dict))
    return engine


@pytest.mark.parametrize(
    "options",
    [{}, {"vllm_importance_sampling_mode": "token_truncate", "num_iterations": 2}, {"beta": 0.1}],
    ids=str,
)
def test_the_vllm_correction_is_stocks(tiny, vllm, options):
    vllm.gap = 0.1
    stock, ours = (
        train(tiny(), trainer_class=c, use_vllm=True, max_steps=2, **options) for c in (trl.GRPOTrainer, None)
    )
    for actual, expected in zip(ours.gradients, stock.gradients, strict=True):
        assert relative_error(actual, expected) < 1e-4


def test_vllm_samples_the_other_rows_and_corrects_only_those(tiny, vllm):
    exact = train(tiny(), use_vllm=True, plugins=[ExternalTraces(), Replay()], max_steps=2)
    assert vllm.requests == [13] * 2
    assert_follows_objective(exact, load_model(tiny()), is_trace=leads_with_trace, replay=newest(4))

    vllm.gap = -5.0  # the correction now masks every sampled row
    masked = train(tiny(), use_vllm=True, plugins=[ExternalTraces(), Replay()], max_steps=2)

    def unsampled_only(rows, args):
        is_fresh = any(rows[0] is row for row in masked.batches[step])
        advantages = group_advantages(rows, args)
        return [advantages[0] * bool(rows[0].columns["trace"]), 0, 0, 0] if is_fresh else advantages

    for step, actual in enumerate(masked.gradients):
        options = {"is_trace": leads_with_trace, "replay": newest(4), "advantages_of": unsampled_only}
        assert relative_error(actual, expected_gradient(load_model(tiny()), masked, step, **options)) < 1e-4


def test_an_environment_that_seeds_numpy_does_not_fix_the_samples(tiny, vllm):
    class Seeding(Digits):
        def reset(self, *, seed=None, options=None):
            np.random.seed(0)
            return super().reset(seed=seed, options=options)

    play(tiny(), lambda: Seeding(turns=1), use_vllm=True, max_steps=3)
    assert len(set(vllm.seeds)) == len(vllm.seeds) == 3


def test_episodes_leave_the_engine_its_own_precision(tiny, vllm):
    play(tiny(), use_vllm=True, bf16=True)
    assert vllm.was_autocast == {False}


def test_the_kept_mass_is_that_of_the_filters_in_turn():
    """At temperature 0.5 these logits give 0.4, 0.3, 0.2 and 0.1. Top-3 keeps 0.9, of which two tokens hold 78%."""
    logits = 0.5 * torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(300, 4) + 7
    both = logps_and_kept_mass(logits, torch.arange(300) % 2, 0.5, [TopKLogitsWarper(3), TopPLogitsWarper(0.75)])
    torch.testing.assert_close(both.exp(), torch.tensor([[0.4, 0.7], [0.3, 0.7]]).repeat(150, 1))


def test_vespo_still_needs_a_token_level_correction(tiny, vllm):
    with pytest.raises(InputError, match="vllm_importance_sampling_mode"):
        build(tiny(), use_vllm=True, loss_type="vespo")


def test_retrieved_tokens_get_no_vllm_correction(tiny, vllm):
    vllm.gap = 0.012
    options = {"use_vllm": True, "max_completion_length": 200, "max_turn_length": 8}
    options |= {"plugins": [StepRetrieval(digit_steps(), probability=1.0)]}
    options |= {"max_tokens_per_pass": 10_000}  # one pass, since TRL logs the mean of the passes' minima
    run = play(tiny(), vllm_importance_sampling_mode="sequence_truncate", **options)
    longest = max(rollouts_of(run.spy.trained[0]), key=lambda rollout: rollout.num_actions)
    assert longest.inserted_mask.any()
    ratio = run.logs[0]["sampling/importance_sampling_ratio/min"]
    assert math.log(ratio) == pytest.approx(-0.012 * longest.num_actions, abs=1e-3)
