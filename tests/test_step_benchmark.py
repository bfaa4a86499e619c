"""The comparisons with stock TRL, on a tiny model. Nothing here depends on how fast a trainer is."""

import importlib
import json
import operator
import re
import subprocess
import sys
from pathlib import Path

from tiny_models import TEXT

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "step_time.py"


def test_one_command_counts_both_sides_tokens(tiny):
    options = ["--model", tiny(alphabet=TEXT), "--steps", "1", "--workloads", "short", "--output_dir", "kept"]
    table = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True, check=True).stdout
    stock, ours = (json.loads(next(Path("kept").glob(f"{side}-*")).read_text()) for side in ("stock", "ours"))
    assert "Speed-up" in table
    assert "GFLOP/s" in table
    # Stock forwards 32 whole rows. We forward 2 prompts, and their 16 rows without the last tokens.
    assert stock["update_tokens"] > 32 * 63 + stock["sampled"]
    assert 2 * 63 <= ours["update_tokens"] - (ours["trained"] - 16) < stock["update_tokens"] / 16


def test_every_arm_trains_until_it_is_accurate_or_out_of_steps(tiny, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    benchmark = importlib.import_module("time_to_accuracy")
    monkeypatch.setattr(benchmark, "apart", operator.call)  # each process would import torch again
    monkeypatch.setattr(benchmark, "ROWS", 4)
    monkeypatch.setattr(benchmark, "NEW_TOKENS", 64)  # a worked solution takes a token for each character

    def table(flags):
        benchmark.main(["--model", tiny(alphabet=TEXT), *f"--steps 2 --every 1 --held_out 2 {flags}".split()])
        return re.sub(r"\d+ s\b", "N s", capsys.readouterr().out).splitlines()[2:]

    assert table("") == [f"| {name} | not reached in N s | 1: 0%, 2: 0% |" for name in benchmark.ARMS.values()]
    assert table("--arms grpo --accuracy 0") == ["| trl-ext, GRPO | N s | 1: 0% |"]
