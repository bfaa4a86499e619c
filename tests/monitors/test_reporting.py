"""Our metrics reach TensorBoard through `report_to`, and our plots through `trainer_state.json`."""

from pathlib import Path

import pytest
from small_envs import play
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trl_ext import Critic, held_out_states
from trl_ext.plots import figures


def abstains(completions, **_):
    return [None] * len(completions)


def reported_run(model, report_to):
    """Episodes, a plugin, evaluation, transcripts, and a metric whose value is None."""
    options = {"eval_strategy": "steps", "eval_steps": 1, "eval_dataset": held_out_states(2), "num_generations_eval": 2}
    options |= {"reward_funcs": abstains, "plugins": [Critic()], "log_completions": True, "max_steps": 2}
    return play(model, report_to=report_to, **options).trainer


def test_tensorboard_and_the_plots_get_what_was_logged(tiny):
    trainer = reported_run(tiny(), "tensorboard")
    logged = {}
    for log in trainer.state.log_history:
        for name, value in log.items():
            tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
            logged.setdefault(tag, []).append((log["step"], value))
    assert logged["train/rewards/abstains/mean"] == [(1, None), (2, None)]
    assert list(Path("out/episodes").iterdir())

    (folder,) = Path("out/runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    tags = set(events.Tags()["scalars"])
    assert tags == {tag for tag, values in logged.items() if any(v is not None for _, v in values)} - {"train/step"}
    assert {"train/time/update", "train/rows/skipped", "train/episodes/success", "eval/pass@2"} <= tags
    for tag in tags:
        expected = [(step, pytest.approx(value, rel=1e-6)) for step, value in logged[tag] if value is not None]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected

    trainer.save_state()
    drawn = figures("out")
    assert list(drawn) == ["learning", "time", "collapse"]
    curves = {axes.get_ylabel(): list(map(tuple, axes.lines[0].get_xydata())) for axes in drawn["learning"].axes}
    assert (curves["Reward"], curves["Held-out reward"]) == (logged["train/reward"], logged["eval/reward"])
