"""How each feature's processor time and memory grow. torch is imported late, once its threads are limited."""

import gc
import os
import re
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import fields, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import psutil

from . import jobs
from .jobs import TRAINING, Case, make_recipe, make_trainer
from .processes import apart
from .tiny_inputs import SAMPLES, Inputs, Size

AXES = [field.name for field in fields(Size)]
QUICK_GRADER = "exact_match"  # starting the process that does the algebra would hide a step's growth


def training(feature, case):
    from .buffers import write_random_buffer

    recipe = make_recipe(case, feature, max_steps=2 if feature == "RePO" else 1)
    recipe["reward_funcs"] = [QUICK_GRADER if name == "math" else name for name in recipe["reward_funcs"]]
    if feature == "RAPO":
        write_random_buffer(case.folder, case.size.data * case.size.turns, case.inputs.model)
        recipe["step_buffer"] = str(case.folder)
    convert_problems(case)
    return partial(jobs.trained, recipe)


def convert_problems(case):
    """Beforehand, since that is a feature of its own."""
    from trl_ext.data import load_problems

    load_problems(case.inputs.problems(case.size))


def checkpoints(resumes, case):
    """Of RePO, whose buffer holds a group for each problem: the largest state that a method has."""
    from transformers import TrainerCallback

    from .buffers import fill_replay_buffer

    class BeforeSaving(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            fill_replay_buffer(trainer.plugins[0], case.size.data, case.size.group, case.size.completion)
            case.restart_clock()

    settings = {"max_steps": 1, "max_completion_length": 1, "save_strategy": "steps", "save_steps": 1}
    recipe = make_recipe(case, "RePO", reward_funcs=[QUICK_GRADER], **settings)
    trainer = make_trainer(recipe)
    trainer.add_callback(BeforeSaving())
    if not resumes:
        return trainer.train
    trainer.train()
    return partial(make_trainer(recipe).train, resume_from_checkpoint=True)  # no step is left to take


def voting(case):
    """Rewards and votes. A group holds OlympiadBench's solution to its problem, and those to other problems."""
    from trl_ext.rewards import math_reward, vote_labels

    rows, size = case.inputs.rows("olympiadbench.jsonl"), case.size
    solutions, parts = [row["solution"][0] for row in rows], size.completion // Size.completion
    texts = ["\n\n".join(solutions[n - part] for part in reversed(range(parts))) for n in range(len(rows))]
    math_reward([r"\boxed{\sqrt{x^2}}"], ["x + 1"])  # starts the algebra's process

    def grade():
        for problem in range(size.data // 200):
            group = [texts[(problem + 7 * member) % len(rows)] for member in range(size.group)]
            math_reward(group, [rows[problem % len(rows)]["final_answer"][0]] * size.group)
            vote_labels(math_reward, group)

    return grade


def evaluation(case):
    convert_problems(case)
    return jobs.evaluation(case, reward=QUICK_GRADER)


def episode_evaluation(case):
    recipe = make_recipe(case, "Episodes")
    limits = {name: recipe[name] for name in ("env", "max_turns", "max_turn_length", "max_completion_length")}
    return jobs.evaluation(case, eval_size=2, **limits)


def _axes_of(feature):
    idle = {None: "turns", "sokoban": "prompt", "tools": None}[TRAINING[feature].get("env")]
    return [axis for axis in AXES if axis != idle]


FEATURES = {
    **{feature: (partial(training, feature), _axes_of(feature)) for feature in TRAINING},
    "Buffer building": (jobs.buffer_building, ["completion", "turns", "data"]),
    "Loading": (jobs.loading, ["prompt", "completion", "data"]),
    "Grading": (voting, ["completion", "group", "data"]),
    "Evaluation": (evaluation, ["prompt", "completion", "group", "data"]),
    "Evaluation of episodes": (episode_evaluation, ["completion", "group", "turns"]),
    "Saving": (partial(checkpoints, False), ["completion", "group", "data"]),
    "Resuming": (partial(checkpoints, True), ["completion", "group", "data"]),
}


def cpu_seconds():
    """With those of the grader's processes."""
    return time.process_time() + sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(recursive=True))


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(feature, inputs, size):
    """CPU seconds, and how far memory rose above what the process held before."""
    from trl_ext.cli import main

    start = {}

    def restart_clock():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start.update(held=megabytes("VmRSS"), seconds=cpu_seconds())

    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as void,
        redirect_stdout(void),
        redirect_stderr(void),
    ):
        work = FEATURES[feature][0](Case(inputs, size, Path(folder), restart_clock))
        restart_clock()
        work() if callable(work) else main(work)
        return cpu_seconds() - start["seconds"], megabytes("VmHWM") - start["held"]


def growth(only: str = "", samples: Path | None = SAMPLES):
    """CPU seconds and peak memory of each feature at the usual size, and at ten times that along each axis. For Linux.

    --only is a regular expression for features and axes, such as 'RePO|turns'. --samples has the public sample files.
    """
    cases = jobs.matching(only, [(feature, axis) for feature, (_, axes) in FEATURES.items() for axis in axes])
    with tempfile.TemporaryDirectory() as folder:
        # Idle threads spin, which counts as CPU time; and neither they nor a GPU survive a fork.
        os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
        os.environ.update(HF_DATASETS_CACHE=folder, TRANSFORMERS_VERBOSITY="error")
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # or a slow batch would start further graders
        inputs = Inputs(Path(folder), samples)
        for feature in ("RAPO", "Evaluation"):  # pays for the imports, and for tables that libraries build on first use
            measure(feature, inputs, Size(completion=4, group=2, turns=2, data=100))
        gc.freeze()  # or each collection in a fork would copy the pages that it shares

        for feature, own in groupby(cases, itemgetter(0)):
            usual, memory = apart(measure, feature, inputs, Size(), start="fork")
            row = {"Feature": feature, "Usual": f"{usual:.2f} s, {memory:.0f} MB"} | {f"10x {a}": "" for a in AXES}
            for _, axis in own:
                size = replace(Size(), **{axis: 10 * getattr(Size, axis)})
                seconds, peak = apart(measure, feature, inputs, size, start="fork")
                row[f"10x {axis}"] = f"{seconds / usual:.1f}x, {peak:.0f} MB"
            yield row
