"""What TRL's users already do keeps working."""

import functools
import json
import math
import sys
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from formula import gradient, with_weights
from harness import SETTINGS, build, fixed_rollouts, problems, relative_error, train
from scripted import FixedTrainer
from small_envs import Spy, action_logps, rollouts_of
from tiny_models import load_model, make_tokenizer

from trl_ext import Critic, ExpectedImprovement, GRPOTrainer, InputError, Replay, Source, VarianceFilter


@pytest.mark.parametrize("adapter", ["", "--use_peft"])
def test_trls_own_script_runs_with_one_import_changed(tiny, monkeypatch, data_cache, adapter):
    stock = (Path(trl.__file__).parent / "scripts/grpo.py").read_text(encoding="utf-8")
    moved = stock.replace("from trl import GRPOTrainer, ", "from trl_ext import GRPOTrainer; from trl import ")
    rows = [{"prompt": [{"role": "user", "content": f"{n}+1="}], "solution": str(n + 1)} for n in range(4)]
    for split in ("train", "test"):
        Dataset.from_list(rows).to_json(f"sums/{split}.jsonl")
    Path("lengths.py").write_text("def reward(completion_ids, **_): return [len(ids) / 9 for ids in completion_ids]")
    flags = f"--model_name_or_path {tiny()} --dataset_name sums --reward_funcs accuracy_reward lengths.reward {adapter}"
    flags += " --output_dir out --use_cpu --bf16 false --max_steps 2 --max_completion_length 9 --logging_steps 1"
    monkeypatch.setattr(sys, "argv", ["grpo.py", *flags.split(), "--eval_strategy", "steps", "--eval_steps", "2"])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)

    exec(compile(moved, "grpo.py", "exec"), {"__name__": "__main__"})
    history = json.loads(Path("out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert [log["grad_norm"] > 0 and log["tokens/forwarded"] > 0 for log in history if "loss" in log] == [True, True]
    assert "eval_pass@8" in history[-1]
    assert Path("out/adapter_model.safetensors" if adapter else "out/model.safetensors").exists()


def test_a_subclass_can_change_advantages_and_masks(tiny):
    def gradient_of(base):
        class Changed(base):
            def _generate_and_score_completions(self, inputs):
                batch = super()._generate_and_score_completions(inputs)
                mask = batch["completion_mask"] * (torch.arange(batch["completion_mask"].size(1)) < 3)
                return {**batch, "advantages": batch["advantages"] + 1, "completion_mask": mask}

        sampling = {} if base is FixedTrainer else {"rollout_func": fixed_rollouts()}
        return train(tiny(), trainer_class=Changed, loss_type="grpo", **sampling).gradients[0]

    for ours in (GRPOTrainer, FixedTrainer):
        assert relative_error(gradient_of(ours), gradient_of(trl.GRPOTrainer)) < 1e-4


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


@pytest.fixture
def with_tools(monkeypatch):
    """A tiny model calls no tools, so TRL's loop is told that every first reply does."""

    def lookup() -> str:
        """Looks it up."""
        return "42"

    def parse(tokenizer, ids, prefix, tools):
        call = {"tool_calls": [{"type": "function", "function": {"name": "lookup", "arguments": {}}}]}
        return {"role": "assistant", "content": "", **(call if prefix.count(2) == 2 else {})}

    monkeypatch.setattr("trl.trainer.grpo_trainer.supports_tool_calling", lambda *args: True)
    monkeypatch.setattr("trl.trainer.grpo_trainer.is_chat_template_prefix_preserving", lambda *args: True)
    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", parse)
    tokenizer = make_tokenizer()
    tokenizer.response_template = {}
    chats = problems().map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    return {"dataset": chats, "tools": [lookup], "processing_class": tokenizer}


@pytest.mark.parametrize("estimator", [ExpectedImprovement, Critic])
def test_plugins_train_beside_trls_tools(tiny, with_tools, estimator):
    spy, options = Spy(), {"generation_kwargs": {"max_new_tokens": 4}, "max_completion_length": 30, "max_steps": 2}
    plugins = [Replay(), VarianceFilter(0.5), estimator(), spy]
    run = train(tiny(), **with_tools, **options, plugins=plugins, scale_rewards="none", epsilon=math.inf)
    model, terms = with_weights(load_model(tiny()), run.weights[1]), {Source.POLICY: [], Source.REPLAY: []}
    for rollout in rollouts_of(spy.trained[1]):
        assert "42" in run.trainer.processing_class.decode(rollout.completion_ids[~rollout.action_mask])
        logps = action_logps(model, rollout)[0]
        old = rollout.old_logps[rollout.action_mask] if rollout.source is Source.REPLAY else logps.detach()
        advantages = (rollout.advantage * torch.ones(len(rollout.action_mask)))[rollout.action_mask]
        terms[rollout.source].append(-advantages * (logps - old).exp())
    assert [len(rows) for rows in terms.values()] == [8, 8]
    assert relative_error(run.gradients[1], gradient(model, sum(torch.cat(t).mean() for t in terms.values()))) < 1e-4


def test_tool_results_are_not_trained(tiny, with_tools):
    def run(trainer_class):
        rewards = iter(range(16))
        options = {"generation_kwargs": {"do_sample": False, "max_new_tokens": 4}, "max_completion_length": 30}
        options |= {"num_iterations": 2, "max_steps": 2, "scale_rewards": "none", "loss_type": "sapo"}
        score = lambda *_: float(next(rewards) % 4 == 0)  # noqa: E731

        class Offset(trainer_class):  # a greedy group's rows are equal, so its advantages would cancel
            def _generate_and_score_completions(self, inputs):
                batch = super()._generate_and_score_completions(inputs)
                return {**batch, "advantages": batch["advantages"] + 1}

        return train(tiny(), trainer_class=Offset, score=score, **with_tools, **options)

    stock, ours = run(trl.GRPOTrainer), run(GRPOTrainer)
    assert ours.logs[0]["tools/call_frequency"] > 0
    assert ours.logs[0]["tokens/generated"] < sum(len(row.completion) for row in ours.batches[0])
    for actual, expected in zip(ours.gradients, stock.gradients, strict=True):
        assert relative_error(actual, expected) < 1e-4
