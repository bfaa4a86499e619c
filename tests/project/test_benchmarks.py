"""`python -m benchmarks`, on tiny models. Nothing here depends on how fast a trainer is."""

import importlib
import json
import operator
import re
import shlex
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from paths import ROOT
from tiny_models import TEXT


@pytest.fixture
def module(monkeypatch):
    """Imports a module of the benchmarks. Its work stays in this process, since another would import torch again."""
    monkeypatch.syspath_prepend(ROOT)

    def imported(name):
        found = importlib.import_module(f"benchmarks.{name}")
        monkeypatch.setattr(found, "apart", operator.call, raising=False)
        return found

    return imported


@pytest.fixture
def table(module, capsys):
    """Runs a command line, and returns the cells of the lines that it printed."""

    def printed(command):
        capsys.readouterr()
        module("__main__").main(shlex.split(command))
        lines = capsys.readouterr().out.splitlines()
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]

    return printed


def test_the_manual_has_a_valid_command_for_each_benchmark(module):
    runner, pages = module("__main__"), "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    lines = re.findall(r"python -m benchmarks ([a-z][^`\n]*)", pages)
    assert {runner.parse(shlex.split(line, comments=True))[0].__name__ for line in lines} == set(runner.BENCHMARKS)


def test_a_new_column_begins_a_new_table(module):
    lines = module("__main__").markdown([{"a": 1, "b": 2}, {"b": 3}, "Then:", {"a": 4}])
    assert "\n".join(lines) == "| a | b |\n|---|---|\n| 1 | 2 |\n|  | 3 |\n\nThen:\n\n| a |\n|---|\n| 4 |"


def test_a_step_counts_both_sides_tokens(module, table, tiny, monkeypatch):
    monkeypatch.setattr(module("step"), "run_python", lambda work, python: work())
    monkeypatch.setattr(module("roofline"), "peak_rates", lambda dtype: (1e9, 1e9))
    command = f"step --model {tiny(alphabet=TEXT)} --steps 1 --workloads short --output_dir kept"
    assert [row[1] for row in table(command)[:5]] == ["Trainer", "Stock TRL", "trl-ext", "Speed-up", "Decoder"]
    stock, ours = (json.loads(next(Path("kept").glob(f"{side}-*")).read_text()) for side in ("stock", "ours"))
    # Stock forwards 32 whole rows. We forward 2 prompts, and their 16 rows without the last tokens.
    assert stock["update_tokens"] > 32 * 63 + stock["sampled"]
    assert 2 * 63 <= ours["update_tokens"] - (ours["trained"] - 16) < stock["update_tokens"] / 16
    assert [row[1] for row in table(f"{command} --sides ours")[:3]] == ["Trainer", "trl-ext", "Decoder"]


@pytest.mark.parametrize("side", ["stock", "ours"])
def test_overhead_runs_a_whole_step_and_leaves_out_the_engine(module, table, tiny, monkeypatch, side):
    overhead, logs, now = module("overhead"), [], SimpleNamespace(seconds=0)
    train, answer, reward = overhead.train, overhead.Engine._answer, overhead.reward

    def taking(seconds, function):
        def slow(*args, **kwargs):
            now.seconds += seconds
            return function(*args, **kwargs)

        return slow

    monkeypatch.setattr(overhead, "time", SimpleNamespace(process_time=lambda: now.seconds))
    monkeypatch.setattr(overhead.Engine, "_answer", taking(100, answer))
    monkeypatch.setattr(overhead, "reward", taking(7, reward))
    monkeypatch.setattr(overhead, "train", lambda *args: logs.extend(train(*args)))
    _, row = table(f"overhead --sides {side} --model {tiny(alphabet=TEXT)} --steps 1 --rows 80 --tokens 9")
    assert row[1] == "7.00 s"
    assert logs[-1]["completions/mean_length"] == 9
    assert logs[-1]["frac_reward_zero_std"] == pytest.approx(0.3)
    assert "vllm" not in sys.modules


def test_episodes_have_the_turns_asked_for(module, table, tiny, monkeypatch):
    episodes = module("episodes")
    monkeypatch.setattr(episodes, "GROUP_SIZE", 2)
    monkeypatch.setattr(episodes, "TURN_TOKENS", 2)
    _, one, two = table(f"episode_scaling --model {tiny(alphabet=TEXT)} --turns 1 2 --micro_batch 2")
    assert 0 < int(one[1].replace(",", "")) < int(two[1].replace(",", ""))


def test_the_replay_buffer_holds_the_problems_asked_for(table, tiny):
    _, row = table(f"replay_buffer --model {tiny(alphabet=TEXT)} --sizes 10 --steps 2")
    assert row[0] == "14"  # with the four that it trains on


def test_every_arm_trains_until_it_is_accurate_or_out_of_steps(module, table, tiny, monkeypatch):
    learning = module("learning")
    monkeypatch.setattr(learning, "ROWS", 4)
    monkeypatch.setattr(learning, "NEW_TOKENS", 64)  # a worked solution takes a token for each character
    monkeypatch.setattr(module("timing"), "now", count().__next__)
    command = f"time_to_accuracy --model {tiny(alphabet=TEXT)} --steps 2 --every 1 --held_out 2"
    assert table(command)[1:] == [[name, "not reached in 2 s", "1: 0%, 2: 0%"] for name in learning.ARMS.values()]
    assert table(f"{command} --arms grpo --accuracy 0")[1:] == [["trl-ext, GRPO", "1 s", "1: 0%"]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_growth_runs_episodes_of_the_length_asked_for(module, samples, tmp_path, data_cache):
    growth, tiny_inputs = module("growth"), module("tiny_inputs")
    inputs, size = tiny_inputs.Inputs(tmp_path, samples), tiny_inputs.Size(completion=12, group=2, turns=3, data=100)
    trainer = growth.training("RAPO", growth.Case(inputs, size, tmp_path / "run"))()
    [log] = [log for log in trainer.state.log_history if "reward" in log]
    assert (log["episodes/turns"], log["tokens/generated"], log["rows/skipped"]) == (3, 4 * 3 * 3, 0.5)
    seconds, _ = growth.measure("Resuming", inputs, size)
    assert seconds > 0


def test_commands_runs_the_job_asked_for_in_another_process(table, samples):
    _, row = table(f"commands --only Grading --sizes small --samples {samples}")
    assert re.fullmatch(r"Grading Python [\d.]+ s, \d+ MB", " ".join(row))
