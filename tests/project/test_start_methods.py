"""Python starts processes by a fork server. A plain script or a notebook must not need to know."""

import subprocess
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from paths import SUPPORT
from small_envs import skip_without_isolation

PROGRAM = """
import pathlib, sys
sys.path.insert(0, {support!r})
with open("starts", "a") as starts:
    starts.write("start ")

import harness, small_envs
from trl_ext.rewards import math_reward
from trl_ext.tools import PythonTool

rows = harness.problems().with_transform(lambda rows: rows | {{"prompt": ["1"] * len(rows["flat"])}})
results = [
    len(harness.train({model!r}, dataset=rows, dataloader_num_workers=1).gradients),
    small_envs.play({model!r}, lambda: small_envs.Digits()).logs[0]["episodes/failed"],
    math_reward([r"\\boxed{{1 + x}}"], answer=["x + 1"]),
    PythonTool()("print(6 * 7)").strip(),
]
pathlib.Path("results").write_text(repr(results))
"""


def assert_ran_once():
    assert Path("starts").read_text() == "start "
    assert Path("results").read_text() == "[1, 0.0, [1.0], '42']"


def test_a_script_without_a_main_guard(tiny):
    skip_without_isolation()
    Path("script.py").write_text(PROGRAM.format(support=str(SUPPORT), model=tiny()))
    job = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr[-3000:]
    assert_ran_once()


def test_a_notebook(tiny, monkeypatch):
    skip_without_isolation()
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").resolve()))
    cell = nbformat.v4.new_code_cell(PROGRAM.format(support=str(SUPPORT), model=tiny()))
    NotebookClient(nbformat.v4.new_notebook(cells=[cell]), timeout=300, kernel_name="python3").execute()
    assert_ran_once()
