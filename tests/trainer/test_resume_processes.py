"""Resuming on two processes, and on another number than saved. One launch serves every test."""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import free_port, relative_error, train
from paths import SUPPORT
from resume_runs import NO_SAVES, assert_identical, options_of
from resume_two_processes import EXACT, fixed, sampled


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    folder, one = tmp_path_factory.mktemp("processes"), {}
    port = free_port()
    launch = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    script = SUPPORT / "resume_two_processes.py"
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    with chdir(folder):
        Path("one").mkdir()
        for name, options in {
            "fixed": fixed(save_steps=5),
            "split": options_of("repo", max_steps=13, save_steps=9),
            "sampled": sampled(max_steps=8, save_steps=4),
        }.items():
            one[name] = train(tiny(), **options).gradients
            Path("out").rename(f"one/{name}")
        subprocess.run([sys.executable, *launch, script, tiny()], check=True, timeout=500, env=environment)
    return SimpleNamespace(folder=folder, one=one, two=[torch.load(folder / f"process{n}.pt") for n in range(2)])


def assert_same_gradients(actual, expected):
    assert expected
    for step, pair in enumerate(zip(actual, expected, strict=True)):
        assert relative_error(*pair) < 1e-4, f"{step} steps after resuming"


def test_two_processes_resume_exactly(runs):
    for name in EXACT:
        for process in runs.two:
            assert_identical(*process[name], name)
        assert_identical(*(process[name][0] for process in runs.two), name)


def test_from_one_process_to_two(runs):
    for name in ("halved", "fewer steps"):
        assert_same_gradients(runs.two[0][name], runs.one["fixed"][5:])
    # Each stored row stays in its optimizer step.
    assert_same_gradients(runs.two[0]["split"][:3], runs.one["split"][9:12])
    # The new processes draw other numbers than each other, and than after any other step.
    assert len({str(batch) for process in runs.two for batch in process["samples"]}) == 4


def test_from_two_processes_to_one(tiny, runs):
    for options in (
        {},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "steps_per_generation": 4},
    ):
        resumed = train(tiny(), resume=str(runs.folder / "out/checkpoint-5"), **fixed(**options, **NO_SAVES))
        assert_same_gradients(resumed.gradients, runs.two[0]["two"][5:])
        assert resumed.logs[-1]["effective_steps"] == 10
