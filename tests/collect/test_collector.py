"""Training and evaluation share one collector, which serves any sampler."""

import random

import pytest
import torch
import trl
from harness import build, fixed_rollouts, problems, relative_error, train
from hypothesis import given
from hypothesis import strategies as st
from same_replies import assert_same_replies_and_scores
from scripted import FixedTrainer
from small_envs import play, rollouts_of
from tiny_models import EOS

from trl_ext import ExternalTraces, GRPOTrainer, InputError
from trl_ext.monitors.monitor import Monitor
from trl_ext.processes import ALONE
from trl_ext.samplers.protocol import Request, Sample, Stops
from trl_ext.samplers.shared_limit import answer_in_calls


@pytest.mark.parametrize("architecture", ["llama", "lfm2"], ids=["decoder", "generate"])
def test_training_and_the_command_give_the_same_replies_and_scores(tiny, architecture):
    assert_same_replies_and_scores(tiny(architecture), {"generation_kwargs": {"do_sample": False}}, "--dtype float32")


def reply_to(request):
    rng = random.Random(str(list(request.context)))
    return Sample([*(rng.randrange(4, 17) for _ in range(rng.randrange(min(request.max_tokens, 4)))), EOS])


class SomeAtATime:
    """Finishes this many of its waiting requests at each poll, in a random order."""

    def __init__(self, count):
        self.count, self.waiting, self.rng = count, {}, random.Random(0)

    def sync(self, version):
        pass

    def submit(self, requests):
        self.waiting |= requests

    def poll(self):
        finished = self.rng.sample(list(self.waiting), min(self.count, len(self.waiting)))
        return {row: reply_to(self.waiting.pop(row)) for row in finished} or None

    def release(self):
        assert not self.waiting


def test_requests_may_finish_in_any_order(tiny):
    def run(count):
        trainer_class = type("Unordered", (GRPOTrainer,), {"_sampler": lambda self: SomeAtATime(count)})
        return play(tiny(), trainer_class=trainer_class)

    together, apart = run(1000), run(3)
    rows = [
        [(r.completion_ids.tolist(), r.reward) for r in rollouts_of(each.spy.trained[0])] for each in (together, apart)
    ]
    assert rows[0] == rows[1]
    assert together.logs[0]["episodes/turns"] > 1
    assert relative_error(apart.gradients[0], together.gradients[0]) < 1e-6


@given(st.lists(st.tuples(st.integers(1, 19), st.integers(1, 19), st.integers(1, 30)), min_size=1, max_size=5))
def test_one_limit_a_call_gives_each_request_its_own_reply(rows):
    """The model counts upwards, in a context of 20 tokens. Each row has a prompt length, a limit and a stop token."""

    def complete(requests, limit):
        assert all(len(request.context) + limit <= 20 for request in requests)
        return [Sample(list(range(len(each.context), len(each.context) + limit))) for each in requests]

    requests = {
        row: Request(list(range(length)), min(most, 20 - length), Stops(frozenset([stop])))
        for row, (length, most, stop) in enumerate(rows)
    }
    for row, sample in answer_in_calls(requests, complete, ALONE, 20).items():
        length, most, stop = rows[row]
        assert sample.token_ids == list(range(length, min(length + most, 20, stop + 1 if stop >= length else 20)))


def test_a_monitor_is_a_callback_that_sees_each_batch(tiny):
    class Longest(Monitor):
        def on_batch(self, event):
            self.reporter.log("longest", max(len(rollout.completion_ids) for rollout in event.batch.rollouts))

    result = build(tiny(), max_steps=2)
    result.trainer.add_callback(Longest(result.trainer._reporter))
    result.trainer.train()
    assert [log["longest"] for log in result.logs] == [max(len(r.completion) for r in rows) for rows in result.batches]


def test_a_subclass_that_samples_in_its_own_way_is_used_or_refused(tiny):
    class Fours(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return [[4, EOS] for _ in prompt_ids], None, None

    assert {tuple(row.completion) for row in train(tiny(), trainer_class=Fours).batches[0]} == {(4, EOS)}
    with pytest.raises(InputError, match="an override of `_generate_single_turn`"):
        build(tiny(), trainer_class=Fours, plugins=[ExternalTraces()])


def test_a_subclass_that_replaces_rows_is_refused(tiny):
    class Reversed(FixedTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"completion_ids": batch["completion_ids"].flip(0)}

    with pytest.raises(InputError, match="must keep its rows"):
        train(tiny(), trainer_class=Reversed)


def test_one_subclass_overrides_few_private_methods_and_only_real_ones():
    assert GRPOTrainer.__bases__ == (trl.GRPOTrainer,)
    marked = {name for name, method in vars(GRPOTrainer).items() if getattr(method, "__override__", False)}
    inherited = {
        name for name, method in vars(GRPOTrainer).items() if callable(method) and hasattr(trl.GRPOTrainer, name)
    }
    assert marked == inherited - {"__init__", "__annotate_func__"}
    assert len([name for name in marked if name.startswith("_")]) <= 8


def test_a_subclass_finds_the_rewards_and_may_rebuild_the_batch(tiny):
    def gradient(base, **sampling):
        class Raw(base):
            def _generate_and_score_completions(self, inputs):
                batch = super()._generate_and_score_completions(inputs)
                tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
                return tensors | {"advantages": torch.tensor(list(self._logs["rewards"]["reward"]))}

        return train(tiny(), trainer_class=Raw, **sampling).gradients[0]

    assert relative_error(gradient(FixedTrainer), gradient(trl.GRPOTrainer, rollout_func=fixed_rollouts())) < 1e-4


def test_repeats_of_a_problem_are_pooled_whatever_a_rollout_function_adds(tiny):
    def rollout(prompts, trainer):
        return fixed_rollouts()(prompts, trainer) | {"visit": [object() for _ in prompts]}

    repeats = problems().select([0, 0])
    assert build(tiny(), rollout_func=rollout, eval_dataset=repeats).trainer.evaluate()["eval_problems"] == 1


def test_continuous_batching_under_bfloat16_keeps_the_weights_precision(tiny):
    small = {"transformers_continuous_batching_config": {"num_blocks": 32, "max_batch_tokens": 256}}
    result = train(tiny(), use_transformers_continuous_batching=True, bf16=True, **small)
    assert result.logs[0]["grad_norm"] > 0
    assert result.trainer.model.dtype == torch.float32


def test_a_length_that_would_be_ignored_is_refused(tiny):
    with pytest.raises(InputError, match="Set `max_completion_length`"):
        train(tiny(), max_completion_length=None, generation_kwargs={"max_length": 8})
