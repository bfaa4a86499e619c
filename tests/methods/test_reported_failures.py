"""Failures that users of similar projects have reported, each tried with the inputs of its report."""

from itertools import chain, cycle

import pytest
import torch
import trl
from datasets import Dataset, concatenate_datasets
from harness import LOSS_TYPES, PROMPTS, problems, relative_error, train
from resume_runs import assert_identical, weights
from small_envs import Spy, digit_steps, play, rollouts_of
from tiny_models import TEXT, load_model
from transformers import AutoTokenizer

from trl_ext import (
    DynamicSampling,
    ExpectedImprovement,
    ExternalTraces,
    Replay,
    RLPlusConfig,
    RLPlusTrainer,
    Source,
    StepRetrieval,
    VarianceFilter,
)
from trl_ext.data import load_problems
from trl_ext.rewards import math_reward

RL_PLUS = {"trainer_class": RLPlusTrainer, "config_class": RLPlusConfig}
# `bnpo` depends on how TRL deals rows into micro-batches, and sampling moves the generator that deals them.
ONE_MICRO_BATCH = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}


def by_place(*patterns):
    """Scores each batch's rows by their places in it."""
    rewards = cycle(map(float, chain(*patterns)))
    return lambda *_: next(rewards)


def replayed(groups):
    return [rollout for rollout in rollouts_of(groups) if rollout.source is Source.REPLAY]


def test_every_prompt_is_buffered_and_replayed_in_the_second_epoch(tiny):
    patterns, spy = [[1, 0, 0, 0], [0, 1, 1, 0], [1, 1, 0, 1], [0, 0, 2, 3]], Spy()
    options = {"max_steps": -1, "num_train_epochs": 2}
    plain = train(tiny(), score=by_place(*patterns), **options)
    run = train(tiny(), score=by_place(*patterns), plugins=[Replay(), spy], **options)
    assert [rollout.reward for rollout in replayed(spy.trained[1])] == [*chain(*patterns)]
    for rollout, original in zip(replayed(spy.trained[1]), rollouts_of(spy.generated[0]), strict=True):
        assert rollout.prompt_ids == original.prompt_ids
        torch.testing.assert_close(rollout.old_logps, original.old_logps)
    assert relative_error(run.gradients[0], plain.gradients[0]) < 1e-5
    assert relative_error(run.gradients[1], plain.gradients[1]) > 0.1


def assert_same_run(ours, stock):
    assert [log["loss"] for log in ours.logs] == pytest.approx([log["loss"] for log in stock.logs], abs=1e-4)
    moved = [{name: weight - run.weights[0][name] for name, weight in weights(run).items()} for run in (ours, stock)]
    assert relative_error(*moved) < 1e-3


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_methods_with_their_extras_off_are_trls_grpo(tiny, loss_type):
    """No trace is reached, no group is dropped, replay has no weight, and the best of one is the mean."""
    rows = concatenate_datasets([problems(flat=[False] * 4, trace=[""] * 4)] * 2 + [problems()])
    options = {"loss_type": loss_type, "scale_rewards": "none", "dataset": rows, "max_steps": 2, **ONE_MICRO_BATCH}
    plugins = [ExternalTraces(), VarianceFilter(1.0), DynamicSampling(), Replay(weight=0), ExpectedImprovement(1)]
    ours = train(tiny(), plugins=plugins, **options)

    def as_sampled(prompts, trainer):
        batch = ours.batches[trainer.state.global_step]
        ids = {"prompt_ids": [row.prompt for row in batch], "completion_ids": [row.completion for row in batch]}
        return ids | {"logprobs": None}

    # At one retry the baseline leaves a row's own reward out, which scales the advantages by G / (G - 1).
    stock = train(tiny(), trainer_class=trl.GRPOTrainer, rollout_func=as_sampled, reward_weights=[4 / 3], **options)
    assert_same_run(ours, stock)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_rapo_without_retrieval_is_trls_grpo(tiny, loss_type):
    options = {"loss_type": loss_type, "max_completion_length": 60, **ONE_MICRO_BATCH}
    ours = play(tiny(), plugins=[StepRetrieval(digit_steps(), probability=0.0)], **options)
    played = rollouts_of(ours.spy.generated[0])
    episodes = {
        "prompt_ids": [list(rollout.prompt_ids) for rollout in played],
        "completion_ids": [rollout.completion_ids.tolist() for rollout in played],
        "env_mask": [rollout.action_mask.int().tolist() for rollout in played],
        "logprobs": None,
    }
    score = by_place([rollout.reward for rollout in played])
    stock = train(tiny(), trainer_class=trl.GRPOTrainer, rollout_func=lambda *_: episodes, score=score, **options)
    assert_same_run(ours, stock)


def test_three_steps_and_three_more_are_six(tiny):
    options = {"max_steps": 6, "gradient_accumulation_steps": 2, "shuffle_dataset": True, "optim": "adamw_torch"}
    straight = train(tiny(), plugins=[Replay()], save_strategy="steps", save_steps=3, **options)
    resumed = train(tiny(), resume="out/checkpoint-3", plugins=[Replay()], **options)
    assert resumed.batches == straight.batches[3:]
    assert_identical(weights(resumed), weights(straight))
    assert_identical(*(run.trainer.plugins[0].state_dict() for run in (resumed, straight)))


def test_only_the_group_whose_rewards_differ_is_kept_and_the_batch_is_refilled(tiny):
    rows = Dataset.from_dict({"prompt": [f"{n}=" for n in range(30)], "flat": [False] * 30, "n": list(range(30))})
    score, spy = by_place([1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0]), Spy()
    train(tiny(), dataset=rows, score=score, plugins=[DynamicSampling(), spy], gradient_accumulation_steps=3)
    kept = [(group.problem.row["n"], group.rewards.tolist()) for group in spy.trained[0]]
    assert kept == [(n, [1, 0, 0, 0]) for n in (2, 5, 8)]


@pytest.mark.parametrize("is_right", [True, False])
def test_a_real_trace_among_seven_wrong_samples_is_graded(tiny, samples, data_cache, is_right):
    row = min(load_problems(samples / "r1_traces_math.json"), key=lambda row: len(row["trace"]))
    row |= {"flat": False} | ({} if is_right else {"answer": "987654"})
    model, spy = tiny(alphabet=TEXT, context=8192), Spy()
    options = {"num_generations": 8, "gradient_accumulation_steps": 2, "max_completion_length": 8000}
    options |= {"generation_kwargs": {"max_new_tokens": 8}, "learning_rate": 1.0, "plugins": [spy]}
    run = train(model, **RL_PLUS, dataset=Dataset.from_list([row]), reward_funcs=math_reward, **options)
    trace, *sampled = spy.trained[0][0].rollouts
    assert [rollout.reward for rollout in sampled] == [0] * 7
    assert (trace.source, trace.reward, trace.advantage) == (Source.EXTERNAL, is_right, 0.875 * is_right)
    ids = torch.tensor([[*trace.prompt_ids, *trace.completion_ids]])
    labels = ids.masked_fill(torch.arange(ids.size(1)) < len(trace.prompt_ids), -100)
    with torch.no_grad():
        before, after = (each(ids, labels=labels).loss for each in (load_model(model), run.trainer.model))
    assert after < before if is_right else after == before


def test_luffys_columns_with_a_null_a_long_and_a_thinking_trace(tiny, data_cache):
    def row(question, target):
        messages = target and [{"role": "assistant", "content": target}]
        prompt = [{"role": "user", "content": question}]
        return {"prompt": prompt, "target": messages, "reward_model": {"ground_truth": "2"}}

    thought = "<think>\nhm</think>\\boxed{2}"
    Dataset.from_list([row("a", thought), row("b", None), row("c", "so " * 99 + thought)]).to_parquet("luffy.parquet")
    model, spy = tiny(alphabet=TEXT), Spy()
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template += "<think>{{ '\\n' }}"
    options = {"reward_funcs": math_reward, "processing_class": tokenizer, "max_completion_length": 30}
    rows = load_problems("luffy.parquet")
    log = train(model, **RL_PLUS, dataset=rows, plugins=[spy], gradient_accumulation_steps=3, **options).logs[0]
    sources = [[rollout.source for rollout in group.rollouts] for group in spy.trained[0]]
    assert sources == [[Source.EXTERNAL, *[Source.POLICY] * 3], [Source.POLICY] * 4, [Source.POLICY] * 4]
    assert [log[f"traces/{name}"] for name in ("used", "missing", "too_long")] == pytest.approx([1 / 3] * 3)
    trace = spy.trained[0][0].rollouts[0]
    assert tokenizer.decode([*trace.prompt_ids, *trace.completion_ids]) == f"<turn>a<eos><turn>{thought}<eos>"
    assert log["traces/reward"] == 1
    assert log["grad_norm"] > 0


def test_eight_replayed_rows_and_a_trace_of_8k_tokens_stay_within_the_budget(tiny):
    replay, rows = Replay("full", capacity=8), problems(trace=["12" * 4096, "1", "2", "3"])
    run = train(tiny(), dataset=rows, plugins=[replay, ExternalTraces(), spy := Spy()], max_steps=4)
    assert len(replayed(spy.trained[-1])) == 8 * len(rows)
    assert run.logs[-1]["traces/too_long"] == 0.25
    assert max(ids.numel() for ids in run.forwards) <= 4 * (max(map(len, PROMPTS)) + 10)
    assert {value.device.type for value in replay.state_dict().values()} == {"cpu"}
