"""Whole commands, with their start-up, through Python, `trl-ext` and `accelerate launch`."""

import json
import socket
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from . import jobs
from .jobs import Case, flags, make_recipe
from .processes import ROOT, run, run_python
from .tiny_inputs import SAMPLES, Inputs, Size

PYTHON, COMMAND, LAUNCHER = "Python", "`trl-ext`", "`accelerate launch`"
PROGRAMS = {COMMAND: ["-m", "trl_ext.cli"], LAUNCHER: ["-m", "accelerate.commands.launch"]}
SIZES = {"small": Size(completion=16, turns=2, data=200), "large": Size(prompt=3, data=20_000)}
METHODS = "RL-PLUS, RePO, EI and dynamic sampling, with a checkpoint"


def training(case, way, feature, **settings):
    recipe = make_recipe(case, feature, **settings)
    if way == PYTHON:
        return partial(jobs.trained, recipe, save=True)
    if way == LAUNCHER:
        recipe["gradient_accumulation_steps"] //= 2  # the two processes share the same batch
    file = case.folder.with_suffix(".yaml")
    file.write_text(json.dumps(recipe))
    if way == COMMAND:
        return ["train", file]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = flags(config_file=ROOT / "recipes/accelerate/ddp.yaml", num_processes=2, main_process_port=port)
    return [*launch, ROOT / "recipes/train.py", file]


def methods(case, way=COMMAND, **settings):
    combined = {"method": ["rl_plus", "repo", "ei"], "save_strategy": "steps", "save_steps": 2}
    return training(case, way, "Dynamic sampling", **combined, **settings)


def resuming(case):
    return methods(case, max_steps=3, resume_from_checkpoint=f"{output_of(METHODS, case)}/checkpoint-2")


def rapo(case):
    return training(case, COMMAND, "RAPO", step_buffer=output_of("Buffer building", case))


JOBS = {
    **{(METHODS, way): partial(methods, way=way) for way in (PYTHON, COMMAND, LAUNCHER)},
    ("Resuming, for one step", COMMAND): resuming,
    ("StarPO-S on Sokoban", PYTHON): partial(training, way=PYTHON, feature="StarPO-S"),
    ("Buffer building", COMMAND): jobs.buffer_building,
    ("RAPO with search", COMMAND): rapo,
    ("Evaluation", COMMAND): partial(jobs.evaluation, num_samples=2),
    ("Comparison", COMMAND): lambda case: ["eval", "--compare", *[output_of("Evaluation", case)] * 2],
    ("Plotting", COMMAND): lambda case: ["plot", output_of("Evaluation", case), *flags(output_dir=case.folder)],
    ("Loading", PYTHON): jobs.loading,
    ("Grading", PYTHON): jobs.grading,
}


def case_of(job, way, beside):
    """The jobs of one size have neighbouring folders."""
    return replace(beside, folder=beside.folder.with_name(str(list(JOBS).index((job, way)))))


def output_of(job, beside):
    """The job is run now if `--only` left it out."""
    if not (folder := case_of(job, COMMAND, beside).folder).exists():
        measure(job, COMMAND, beside)
    return str(folder)


def measure(job, way, beside):
    work = JOBS[job, way](case := case_of(job, way, beside))
    cache = {"HF_DATASETS_CACHE": f"{case.folder}-cache"}  # so each command converts its data, as a first run does
    return run_python(work, **cache) if way == PYTHON else run(sys.executable, *PROGRAMS[way], *work, **cache)


def commands(only: str = "", sizes: Sequence[Literal[*SIZES]] = tuple(SIZES), samples: Path | None = SAMPLES):
    """Seconds and peak memory of whole commands, with their start-up. For Linux.

    --only is a regular expression for jobs and ways, such as 'Evaluation|accelerate'. --samples has the public sample
    files.
    """
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), samples)
        cases = {name.title(): Case(inputs, SIZES[name], Path(tempfile.mkdtemp(dir=folder), "0")) for name in sizes}
        for job, way in jobs.matching(only, JOBS):
            cells = {name: "{:.1f} s, {:.0f} MB".format(*measure(job, way, case)) for name, case in cases.items()}
            yield {"Job": job, "Through": way, **cells}
