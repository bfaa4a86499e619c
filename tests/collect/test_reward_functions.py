"""What happens when a user's reward function fails, hangs, abstains or logs."""

import asyncio
import threading
from typing import TYPE_CHECKING

import pytest
import torch
import trl
from datasets import Dataset
from harness import build, fixed_rollouts, problems, relative_error, train
from scripted import FixedTrainer
from small_envs import Digits, play
from tiny_models import make_tokenizer
from transformers import AutoModelForSequenceClassification

from trl_ext import InputError, evaluate

if TYPE_CHECKING:
    from collections.abc import Sequence


def length(completion_ids, **_):
    return [len(ids) / 10 for ids in completion_ids]


def run(interface, model, reward):
    if interface == "train":
        return train(model, reward_funcs=reward)
    return evaluate(model, [{"prompt": "1+1="}], reward=reward, num_samples=2, max_completion_length=3, batch_size=1)


BOTH = pytest.mark.parametrize("interface", ["train", "evaluate"])


@BOTH
@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_names_the_function_and_keeps_its_traceback(tiny, interface, is_async):
    def judge(**_):
        raise TimeoutError

    async def async_judge(**_):
        raise TimeoutError

    with pytest.raises(RuntimeError, match=r"judge` raised TimeoutError\(\)") as caught:
        run(interface, tiny(), async_judge if is_async else judge)
    assert isinstance(caught.value.__cause__, TimeoutError)


@BOTH
@pytest.mark.parametrize("value", [1.0, None, "1", {0: 1.0}, ["1"] * 16, [[1.0]] * 16, []], ids=lambda v: str(v)[:6])
def test_anything_but_a_number_for_each_row_names_the_function(tiny, interface, value):
    def judge(**_):
        return value

    with pytest.raises(InputError, match=r"`judge` must return \d+ finite numbers"):
        run(interface, tiny(), judge)


@BOTH
def test_a_function_that_hangs_is_named_while_it_does(tiny, interface, monkeypatch):
    monkeypatch.setattr("trl_ext.collect.reward_functions.SECONDS_BEFORE_NOTICE", 0.01)
    notices, has_notice = [], threading.Event()
    monkeypatch.setattr(
        "trl_ext.collect.reward_functions.logger.warning", lambda n: (notices.append(n), has_notice.set())
    )

    def judge(completions, **_):
        assert has_notice.wait(30)
        return [0.0] * len(completions)

    run(interface, tiny(), judge)
    assert "`judge` has not returned after 0.01 s" in notices[0]


def test_an_async_function_keeps_one_event_loop_through_an_evaluation(tiny):
    loops = []

    async def judge(completions, **_):
        loops.append(asyncio.get_running_loop())
        return [1.0] * len(completions)

    run("evaluate", tiny(), judge)
    assert len(loops) == 2
    assert loops[0] is loops[1]


def test_a_missing_score_counts_as_zero_with_a_metric_and_one_warning(tiny, caplog):
    def judge(completions, **_):
        return [None if row == 5 else 1.0 for row in range(len(completions))]

    options = {"reward_funcs": [length, judge], "rollout_func": fixed_rollouts(), "max_steps": 2}
    ours, stock = train(tiny(), **options), train(tiny(), trainer_class=trl.GRPOTrainer, **options)
    assert relative_error(ours.gradients[0], stock.gradients[0]) < 1e-4
    assert [log["rewards/partly_scored"] for log in ours.logs] == [1 / 16] * 2
    assert caplog.text.count("`judge` returned `None` for only some rows") == 1


def test_a_function_that_skips_whole_problems_brings_no_warning(tiny, caplog):
    def judge(flat, **_):
        return [None if is_flat else 1.0 for is_flat in flat]

    assert train(tiny(), reward_funcs=[length, judge]).logs[0]["rewards/partly_scored"] == 0
    assert "`None`" not in caplog.text


def test_the_completions_table_keeps_training_and_held_out_rows_apart(tiny):
    def judge(prompts, log_extra, log_metric, **_):
        log_extra("size", list(map(len, prompts)))
        log_metric("rows", len(prompts))
        return [0.5] * len(prompts)

    held_out = {"eval_dataset": problems(prompt=list("6789")), "eval_strategy": "steps", "eval_steps": 1}
    logs = train(tiny(), reward_funcs=judge, log_completions=True, max_steps=2, **held_out).logs
    assert [log["rows"] for log in logs] == [16, 16]
    for step in (1, 2):
        table = Dataset.from_parquet(f"out/completions/completions_{step:05d}.parquet").to_dict()
        assert table["prompt"][:16] == [prompt for prompt in problems()["prompt"] for _ in range(4)]
        assert sorted(table["prompt"][16:]) == sorted("6789" * 4)
        assert table["split"] == ["train"] * 16 + ["eval"] * 16
        assert table["size"] == list(map(len, table["prompt"]))


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_model_scores_as_in_trl(tiny, is_chat):
    torch.manual_seed(0)
    scorer = AutoModelForSequenceClassification.from_pretrained(tiny("qwen3"), num_labels=1)
    dataset = problems().map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]} if is_chat else {})
    options = {"reward_funcs": scorer, "reward_processing_classes": make_tokenizer(), "dataset": dataset}
    stock = train(tiny(), trainer_class=trl.GRPOTrainer, rollout_func=fixed_rollouts(), **options)
    assert relative_error(train(tiny(), trainer_class=FixedTrainer, **options).gradients[0], stock.gradients[0]) < 1e-4


def test_a_subclass_can_calculate_the_rewards(tiny):
    class Doubled(FixedTrainer):
        def _calculate_rewards(self, *arguments):
            return 2 * super()._calculate_rewards(*arguments)

    plain, doubled = (train(tiny(), trainer_class=each).logs[0]["reward"] for each in (FixedTrainer, Doubled))
    assert doubled == pytest.approx(2 * plain)
    with pytest.raises(InputError, match="`reward` returned inf for row 0"):
        train(tiny(), trainer_class=Doubled, score=lambda *_: float("inf"))


def test_annotations_may_name_types_that_only_a_checker_imports(tiny):
    def judge(completions: Sequence[str], **_) -> Sequence[float]:
        return [1.0] * len(completions)

    class Annotated(Digits):
        def reset(self, *, seed=None, options: Sequence | None = None):
            return super().reset(seed=seed, options=options)

    assert train(tiny(), reward_funcs=judge).logs[0]["reward"] == 1
    assert play(tiny(), Annotated).logs[0]["episodes/failed"] == 0


def test_training_rows_in_the_evaluation_set_are_counted(tiny, caplog):
    build(tiny(), eval_dataset=problems(prompt=["7", "8", "9", "1+1="]))
    assert "2 training rows are also in the evaluation set" in caplog.text
