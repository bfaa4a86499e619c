"""pass@k in the trainer's `evaluate()`, and rewards named by a recipe."""

import json
import math
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest
from datasets import Dataset
from harness import build, problems, train
from small_envs import Digits
from tiny_models import TEMPLATE
from unreliable import Flaky

from trl_ext import ExternalTraces, InputError, Replay, evaluate, held_out_states
from trl_ext.cli import main
from trl_ext.rewards import math_reward, think_format_reward


def is_even(ids, flat):
    return float(sum(ids) % 2 == 0)


def constant(completions, **_):
    return [1.0] * len(completions)


def never(completions, **_):
    return [0.0] * len(completions)


def test_pass_at_k_pools_repeated_problems_over_uneven_batches(tiny):
    held_out = problems().select([0, 1, 2, 3, 0])
    result = build(tiny(), score=is_even, eval_dataset=held_out, per_device_eval_batch_size=8)
    metrics = result.trainer.evaluate()
    rewards = defaultdict(list)
    for row in (row for batch in result.batches for row in batch):
        rewards[tuple(row.prompt)].append(int(row.reward))
    assert sorted(map(len, rewards.values())) == [4, 4, 4, 8]
    assert metrics["eval_problems"] == 4
    for k in (1, 2, 3, 4):
        expected = fmean(1 - math.comb(r.count(0), k) / math.comb(len(r), k) for r in rewards.values())
        assert metrics[f"eval_pass@{k}"] == pytest.approx(expected)
    assert metrics["eval_reward"] == pytest.approx(fmean(row.reward for batch in result.batches for row in batch))
    assert 0 < metrics["eval_avg@4"] == pytest.approx(metrics["eval_pass@1"])
    assert result.trainer.state.log_history[-1]["eval_pass@4"] == metrics["eval_pass@4"]


def test_a_format_reward_and_right_traces_do_not_pass_for_right_answers(tiny):
    rows = problems(answer=["123456789012"] * 4, trace=["123456789012"] * 4)
    best = {"metric_for_best_model": "held_pass@4", "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "best"}
    options = {"dataset": rows, "eval_dataset": {"held": rows}, "per_device_eval_batch_size": 8, "max_steps": 2}
    options |= {"plugins": [ExternalTraces(), Replay()], "max_completion_length": 14, "learning_rate": 1e-6}
    trainer = train(tiny(), reward_funcs=[constant, math_reward], **options | best).trainer
    evaluations = [log for log in trainer.state.log_history if "eval_held_reward" in log]
    assert [(log["eval_held_reward"], log["eval_held_pass@4"], log["eval_held_maj@4"]) for log in evaluations] == [
        (1, 0, 0)
    ] * 2
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (0, 1)


@pytest.mark.parametrize(
    ("functions", "options", "expected"),
    [
        ([constant, never], {}, None),
        ([constant, never], {"pass_reward": "constant"}, 1),
        ([never], {"pass_threshold": 0}, 1),
        ([never], {"pass_threshold": 1e-9}, 0),
        ([think_format_reward, constant], {}, 1),
        ([think_format_reward], {}, None),
    ],
)
def test_which_reward_decides(tiny, functions, options, expected):
    trainer = build(tiny(), reward_funcs=functions, eval_dataset=problems(), **options).trainer
    assert trainer.evaluate().get("eval_pass@1") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric_for_best_model": "pass@8"}, "draws 4 samples"),
        ({"metric_for_best_model": "eval_avg@2"}, "draws 4 samples"),
        ({"metric_for_best_model": "pass@1", "reward_funcs": [think_format_reward]}, "grades answers"),
        ({"pass_reward": "never", "reward_funcs": [never, never]}, "several functions"),
        ({"pass_threshold": 0.5, "reward_funcs": [constant, never]}, "has no effect"),
        ({"pass_reward": "rewrd"}, "must be one of: reward"),
    ],
)
def test_a_metric_that_would_never_come_is_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), eval_dataset=problems(), **options)


def test_a_best_model_by_loss_and_problems_left_out_bring_warnings(tiny, caplog):
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "save_strategy": "steps"}
    options["metric_for_best_model"] = "eval_loss"
    trainer = build(tiny(), score=lambda _, flat: None if flat else 1.0, eval_dataset=problems(), **options).trainer
    assert "will be chosen by the loss" in caplog.text
    assert trainer.evaluate()["eval_pass@1"] == 1
    assert "leaves out the problems that get no score from `reward`" in caplog.text


def test_the_trainer_and_evaluate_play_the_same_episodes(tiny):
    options = {"env": Digits, "reward_funcs": None, "eval_dataset": held_out_states(6), "max_completion_length": 80}
    options |= {"generation_kwargs": {"do_sample": False}}
    metrics = build(tiny(), **options).trainer.evaluate()
    settings = {"num_samples": 4, "temperature": 0, "max_completion_length": 80, "dtype": "float32"}
    found = evaluate(tiny(), env=Digits, eval_size=6, **settings)
    assert 0 < metrics["eval_pass@1"] < 1
    for name in ("reward", "pass@1", "pass@3", "avg@4"):
        assert metrics[f"eval_{name}"] == pytest.approx(found[name].value)


def test_unreadable_golds_are_listed_before_training(tiny, caplog):
    build(tiny(), reward_funcs=[math_reward], dataset=problems(answer=["1", None, "2", " "]))
    assert "these answers of the training set: row 1 (None), row 3 (' ')." in caplog.text


def test_a_recipe_names_a_users_reward_and_ends_with_a_picture(tiny, capsys):
    Path("rewards_of_a_user.py").write_text("def level(completions, level, **_):\n    return level\n")
    Dataset.from_list([{"question": f"{n}+1=", "answer": "999", "level": 3.0} for n in range(6)]).to_json("sums.jsonl")
    Path("recipe.yaml").write_text(
        f"model_name_or_path: {tiny()}\ndataset_name: sums.jsonl\nreward_funcs: [rewards_of_a_user:level, math]\n"
        "reward_weights: [0.5, 1]\nmax_steps: 1\nmax_completion_length: 2\neval_size: 2\noutput_dir: out\n"
    )
    main(["train", "recipe.yaml"])
    said = capsys.readouterr().out
    assert "Held-out reward: 1.5 before, 1.5 after\nHeld-out accuracy: 0.0% before, 0.0% after" in said
    assert Path(said.rpartition("The learning curve is ")[2].strip()).read_bytes().startswith(b"\x89PNG")
    assert json.loads(Path("out/trainer_state.json").read_text())["log_history"][1]["rewards/level/mean"] == 3


def peaks_at_step_2(completions, trainer_state, **_):
    return [1 - abs(trainer_state.global_step - 2) / 4] * len(completions)


def train_recipe(model, flags=""):
    """Returns the steps and rewards of its evaluations."""
    small = "--max_steps 1 --eval_size 2 --train_size 4 --max_completion_length 1 --gradient_accumulation_steps 1"
    small += f" --model_name_or_path {model} --output_dir out --reward_funcs {__name__}:peaks_at_step_2"
    main(["train", "cpu/grpo", *small.split(), *flags.split()])
    logs = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    return [(log["step"], log["eval_reward"]) for log in logs if "eval_reward" in log]


def test_a_recipe_keeps_the_best_reward_and_each_step_has_its_own_score(tiny, capsys):
    flags = "--max_steps 3 --load_best_model_at_end --eval_strategy steps --eval_steps 1 --save_strategy steps"
    assert train_recipe(tiny(), f"{flags} --save_steps 1") == [(0, 0.5), (1, 0.75), (2, 1), (3, 0.75)]
    assert "step 2, which had the best `reward`.\nHeld-out reward: 0.5 before, 1 after" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="earlier run's checkpoints"):
        train_recipe(tiny())


def test_a_run_replaces_only_a_model_of_its_own_kind(tiny):
    shutil.copytree(tiny(), "out")
    with pytest.raises(SystemExit, match="holds a whole model, and this run would save an adapter"):
        train_recipe(tiny(), "--use_peft")
    assert train_recipe(tiny(), "--eval_on_start false --overwrite_output_dir") == [(1, 0.75)]
    Path("out/adapter_config.json").touch()
    with pytest.raises(SystemExit, match="holds an adapter"):
        train_recipe(tiny())


def test_a_base_model_is_given_a_template_and_saved_with_it(tiny):
    shutil.copytree(tiny(), "base", ignore=shutil.ignore_patterns("*.jinja"))
    Path("t.jinja").write_text(f"{TEMPLATE}=")
    train_recipe("base", "--chat_template_path t.jinja")
    assert Path("out/chat_template.jinja").read_text() == f"{TEMPLATE}="


def test_a_recipe_lets_its_environment_decide(tiny):
    train_recipe(tiny(), "--env small_envs:Digits --pass_reward env --pass_threshold 0 --max_completion_length 80")
    trained = json.loads(Path("out/trainer_state.json").read_text())["log_history"][-1]
    assert trained["eval_pass@1"] == trained["eval_episodes/success"] < 1


def test_evaluating_first_needs_held_out_problems(tiny):
    with pytest.raises(SystemExit, match="`eval_on_start` is set, but there is nothing"):
        train_recipe(tiny(), "--eval_size 0 --eval_on_start true")


def test_two_rewards_of_ones_own_give_no_accuracy(tiny, capsys):
    train_recipe(tiny(), f"--reward_funcs {__name__}:constant {__name__}:peaks_at_step_2")
    said = capsys.readouterr().out
    assert "Held-out reward: 1.5 before, 1.75 after" in said
    assert "Held-out accuracy" not in said
    assert "pass@" not in Path("out/trainer_state.json").read_text()


def test_replies_with_no_marked_answer_have_no_vote(tiny):
    metrics = build(tiny(alphabet="abc"), reward_funcs=[constant], eval_dataset=problems()).trainer.evaluate()
    assert metrics["eval_avg@4"] == 1
    assert "eval_maj@4" not in metrics


@pytest.mark.parametrize("samples", [1, 4])
def test_failed_episodes_count_alike_in_every_figure(tiny, capsys, monkeypatch, samples):
    monkeypatch.setattr(Flaky, "failures", failures := [])
    flags = f"--env unreliable:Flaky --eval_size 8 --num_generations_eval {samples} --eval_on_start false"
    train_recipe(tiny(), f"{flags} --max_completion_length 8")
    log = json.loads(Path("out/trainer_state.json").read_text())["log_history"][-1]
    failed, total = len(failures), 8 * samples
    assert failed > 0
    assert log["eval_episodes/success"] == pytest.approx(1 - failed / total) == log["eval_pass@1"]
    said = capsys.readouterr().out
    assert f"Held-out success: {1 - failed / total:.1%}\nHeld-out episodes that failed, of {total}: {failed}." in said
