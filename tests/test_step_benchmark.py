"""The comparison with stock TRL, on a tiny model. Nothing here depends on how fast a trainer is."""

import json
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
