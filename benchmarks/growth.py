"""CPU seconds and peak memory of each feature at the usual size, and at ten times that along each axis. For Linux.

python benchmarks/growth.py [--only 'RePO|turns']
"""

import gc
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import psutil
from tiny_jobs import TRAINING, Inputs, Size, command_line

AXES = [field.name for field in fields(Size)]
QUICK_GRADER = "exact_match"  # starting the process that does the algebra would hide a step's growth


# Each of these prepares a case, and returns the work to be measured.
def training(feature, inputs, size, folder):
    from retrieval import write_random_buffer

    from trl_ext.data import load_problems

    recipe = inputs.recipe(feature, size, folder, max_steps=2 if feature == "RePO" else 1)
    recipe["reward_funcs"] = [QUICK_GRADER if name == "math" else name for name in recipe["reward_funcs"]]
    if feature == "RAPO":
        write_random_buffer(folder, size.data * size.turns, inputs.model)
        recipe["step_buffer"] = str(folder)
    load_problems(inputs.problems(size))  # converting the file is a feature of its own
    return partial(_trained, recipe)


def checkpoints(resumes, inputs, size, folder):
    """Of RePO, whose buffer holds a group for each problem: the largest state that a method has."""
    import torch

    from trl_ext import Group, Problem, Rollout

    recipe = inputs.recipe("RePO", size, folder, max_steps=1, max_completion_length=1, reward_funcs=[QUICK_GRADER])
    trainer = _trained(recipe)
    ids = torch.arange(size.completion)
    rollouts = (Rollout((1,), ids, ids >= 0, 1.0, old_logps=torch.zeros(len(ids))),) * size.group
    trainer.plugins[0].record([Group(Problem({"id": number}, (1,)), rollouts) for number in range(size.data)])
    save = partial(trainer._save_checkpoint, trainer.model, None)
    if not resumes:
        return save
    save()
    return partial(_trainer(recipe).train, resume_from_checkpoint=True)  # no step is left to take


def buffer_building(inputs, size, folder):
    from trl_ext.cli import main

    arguments = ["buffer", inputs.trajectories(size), "--encoder", inputs.model, "--output_dir", str(folder)]
    return partial(main, arguments)


def loading(inputs, size, folder):
    import datasets

    from trl_ext.data import load_problems

    datasets.config.HF_DATASETS_CACHE = folder
    return partial(load_problems, inputs.problems(size))


def grading(inputs, size, folder):
    """Rewards and votes. A group holds OlympiadBench's solution to its problem, and those to other problems."""
    from trl_ext.rewards import math_reward, vote_labels

    rows = inputs.rows("olympiadbench.jsonl")
    solutions, parts = [row["solution"][0] for row in rows], size.completion // Size.completion
    texts = ["\n\n".join(solutions[n - part] for part in reversed(range(parts))) for n in range(len(rows))]
    math_reward([r"\boxed{\sqrt{x^2}}"], ["x + 1"])  # starts the algebra's process

    def grade():
        for problem in range(size.data // 200):
            group = [texts[(problem + 7 * member) % len(rows)] for member in range(size.group)]
            math_reward(group, [rows[problem % len(rows)]["final_answer"][0]] * size.group)
            vote_labels(math_reward, group)

    return grade


def evaluation(env, inputs, size, folder):
    from trl_ext import evaluate
    from trl_ext.data import load_problems

    settings = {"num_samples": size.group, "eval_size": size.data // 100, "use_cpu": True, "dtype": "float32"}
    if env:
        limits = inputs.recipe("Episodes", size, folder)
        settings |= {name: limits[name] for name in ("max_turns", "max_turn_length", "max_completion_length")}
        return partial(evaluate, inputs.model, env=env, output_dir=folder, **settings | {"eval_size": 2})
    settings |= {"reward": QUICK_GRADER, "max_completion_length": size.completion}
    return partial(evaluate, inputs.model, load_problems(inputs.problems(size)), output_dir=folder, **settings)


def _trainer(recipe):
    from trl_ext.cli.settings import parse_settings
    from trl_ext.cli.train import build_trainer

    return build_trainer(parse_settings(recipe, []))


def _trained(recipe):
    trainer = _trainer(recipe)
    trainer.train()
    return trainer


def _axes_of(feature):
    idle = {None: "turns", "sokoban": "prompt", "tools": None}[TRAINING[feature].get("env")]
    return [axis for axis in AXES if axis != idle]


FEATURES = {
    **{feature: (partial(training, feature), _axes_of(feature)) for feature in TRAINING},
    "Buffer building": (buffer_building, ["completion", "turns", "data"]),
    "Loading": (loading, ["prompt", "completion", "data"]),
    "Grading": (grading, ["completion", "group", "data"]),
    "Evaluation": (partial(evaluation, None), ["prompt", "completion", "group", "data"]),
    "Evaluation of episodes": (partial(evaluation, "sokoban"), ["completion", "group", "turns"]),
    "Saving": (partial(checkpoints, False), ["completion", "group", "data"]),
    "Resuming": (partial(checkpoints, True), ["completion", "group", "data"]),
}


def cpu_seconds():
    """With those of the grader's processes."""
    return time.process_time() + sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(recursive=True))


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextmanager
def prepared(feature, inputs, size):
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as void:  # noqa: SIM117
        with redirect_stdout(void), redirect_stderr(void):
            yield FEATURES[feature][0](inputs, size, Path(folder))


def warm_up(inputs):
    """Pays for the imports, and for the tables that libraries build on first use."""
    for feature in ("RAPO", "Evaluation"):
        with prepared(feature, inputs, Size(completion=4, group=2, turns=2, data=100)) as work:
            work()
    gc.freeze()  # or each collection in a fork would copy the pages that it shares


def measure(feature, inputs, size):
    """CPU seconds, and how far memory rose above what the process held before."""
    with prepared(feature, inputs, size) as work:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        held, start = megabytes("VmRSS"), cpu_seconds()
        work()
        return cpu_seconds() - start, megabytes("VmHWM") - held


def main(argv=None):
    parser = command_line(__doc__, "RePO|turns")
    options = parser.parse_args(argv)
    wanted = {
        feature: chosen
        for feature, (_, axes) in FEATURES.items()
        if (chosen := [axis for axis in axes if re.search(options.only, f"{feature} {axis}")])
    }
    if not wanted:
        parser.error(f"No case matches. Each is a feature ({', '.join(FEATURES)}) and an axis ({', '.join(AXES)}).")
    print(f"| Feature | Usual | {' | '.join(f'10x {axis}' for axis in AXES)} |\n{'|---' * (len(AXES) + 2)}|")
    with tempfile.TemporaryDirectory() as folder:
        # Idle threads spin, which counts as CPU time; and neither they nor a GPU survive a fork.
        os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
        os.environ.update(HF_DATASETS_CACHE=folder, TRANSFORMERS_VERBOSITY="error")
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # or a slow batch would start further graders
        inputs = Inputs(Path(folder), options.samples)
        warm_up(inputs)

        def apart(feature, size):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                return pool.submit(measure, feature, inputs, size).result()

        for feature, axes in wanted.items():
            usual, memory = apart(feature, Size())
            cells = dict.fromkeys(AXES, "")
            for axis in axes:
                seconds, peak = apart(feature, replace(Size(), **{axis: 10 * getattr(Size, axis)}))
                cells[axis] = f"{seconds / usual:.1f}x, {peak:.0f} MB"
            print(f"| {feature} | {usual:.2f} s, {memory:.0f} MB | {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
