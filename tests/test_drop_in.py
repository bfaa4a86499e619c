"""What TRL's users already do keeps working."""

import functools
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from formula import assert_follows_objective, expected_gradient, group_advantages, leads_with_trace, newest, token_logps
from harness import SETTINGS, Row, build, fixed_rollouts, problems, relative_error, train
from tiny_models import EOS, load_model, make_tokenizer

from trl_ext import ExternalTraces, GRPOTrainer, InputError, Replay


def test_a_subclass_can_change_advantages_and_masks(tiny):
    def gradient(base):
        class Changed(base):
            def _generate_and_score_completions(self, inputs):
                batch = super()._generate_and_score_completions(inputs)
                mask = batch["completion_mask"] * (torch.arange(batch["completion_mask"].size(1)) < 3)
                return {**batch, "advantages": batch["advantages"] + 1, "completion_mask": mask}

        return train(tiny(), trainer_class=Changed, loss_type="grpo", rollout_func=fixed_rollouts()).gradients[0]

    assert relative_error(gradient(GRPOTrainer), gradient(trl.GRPOTrainer)) < 1e-4


def test_a_subclass_with_its_own_loss_is_refused(tiny):
    class OwnLoss(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return inputs["completion_ids"].sum()

    with pytest.raises(InputError, match="OwnLoss overrides `_compute_loss`"):
        build(tiny(), trainer_class=OwnLoss)


def test_a_transformed_dataset_and_a_decorated_reward(tiny):
    def length(completions, scale, **kwargs):
        return [scale * len(completion) for completion in completions]

    reward = functools.wraps(length)(lambda **kwargs: length(scale=0.1, **kwargs))
    dataset = Dataset.from_dict({"q": list("1234")}).with_transform(lambda rows: {"prompt": rows["q"]})
    trainer = GRPOTrainer(tiny(), reward, trl.GRPOConfig("out", **SETTINGS), dataset)
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] > 0


def test_tool_results_are_not_trained(tiny, monkeypatch):
    """A tiny model calls no tools, so TRL's loop is told that every first reply does. Decoding is greedy."""

    def lookup() -> str:
        """Looks it up."""
        return "42"

    def parse(tokenizer, ids, prefix, tools):
        call = {"tool_calls": [{"type": "function", "function": {"name": "lookup", "arguments": {}}}]}
        return {"role": "assistant", "content": "", **(call if prefix.count(2) == 2 else {})}

    monkeypatch.setattr("trl.trainer.grpo_trainer.supports_tool_calling", lambda *args: True)
    monkeypatch.setattr("trl.trainer.grpo_trainer.is_chat_template_prefix_preserving", lambda *args: True)
    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", parse)

    def run(trainer_class):
        rewards = iter(range(16))
        chats = problems().map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
        options = {"generation_kwargs": {"do_sample": False, "max_new_tokens": 4}, "max_completion_length": 30}
        options |= {"num_iterations": 2, "max_steps": 2, "scale_rewards": "none", "loss_type": "sapo"}
        tokenizer = make_tokenizer()
        tokenizer.response_template = {}
        score = lambda *_: float(next(rewards) % 4 == 0)  # noqa: E731

        class Offset(trainer_class):  # a greedy group's rows are equal, so its advantages would cancel
            def _generate_and_score_completions(self, inputs):
                batch = super()._generate_and_score_completions(inputs)
                return {**batch, "advantages": batch["advantages"] + 1}

        options |= {"dataset": chats, "tools": [lookup], "score": score, "processing_class": tokenizer}
        return train(tiny(), trainer_class=Offset, **options)

    stock, ours = run(trl.GRPOTrainer), run(GRPOTrainer)
    assert ours.logs[0]["tools/call_frequency"] > 0
    assert ours.logs[0]["tokens/generated"] < sum(len(row.completion) for row in ours.batches[0])
    for actual, expected in zip(ours.gradients, stock.gradients, strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.fixture
def vllm(monkeypatch):
    """Stands in for TRL's vLLM engine. It notes each request, and reports log-probs that are off by `gap`."""
    engine = SimpleNamespace(requests=[], gap=0.0, sync_weights=lambda: None, sleep=lambda: None)

    def start(model, return_sampling_mask, **options):
        def generate(prompts, num_generations, **_):
            engine.requests.append((len(prompts), num_generations))
            generator = torch.Generator().manual_seed(len(engine.requests))
            completions = [
                [*torch.randint(4, 16, (row % 5,), generator=generator).tolist(), EOS] for row in range(len(prompts))
            ]
            with torch.no_grad():
                logps = [token_logps(model, Row(*pair, 0, {}), 0.8) for pair in zip(prompts, completions, strict=True)]
            supports = [[[token, 16, 3] for token in ids] for ids in completions] if return_sampling_mask else None
            return prompts, completions, [(row[:, None] + engine.gap).tolist() for row in logps], None, supports

        engine.requests.clear()
        engine.generate, engine.return_sampling_mask = generate, return_sampling_mask
        return engine

    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", start)
    monkeypatch.setattr("trl.trainer.grpo_trainer.is_vllm_available", lambda **_: True)
    return engine


@pytest.mark.parametrize(
    "options",
    [{}, {"vllm_importance_sampling_mode": "token_truncate", "num_iterations": 2}, {"top_k": 3, "beta": 0.1}],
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
    assert vllm.requests == [(13, 1)] * 2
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
