"""Launched by `test_resume_processes.py`, in a folder that holds one process's checkpoints under `one/`."""

import sys

import torch
from harness import fixed_rollouts, problems, train
from methods import OPTIONS
from resume_runs import MID_CYCLE, NO_SAVES, options_of, weights
from small_envs import digit_steps

from trl_ext import Replay

# A generation has two problems, on any number of processes.
HALVES = {"per_device_train_batch_size": 2, "max_steps": 13}
EXACT = {method: lambda method=method: options_of(method, **HALVES) for method in OPTIONS}
EXACT["streamed"] = lambda: options_of("repo", **HALVES, dataset=problems().to_iterable_dataset())
STEP = 9
"""In the second epoch's first cycle, which replays."""


def fixed(**options):
    """Its rollouts do not depend on the number of processes, and each step trains on a whole generation."""
    settings = {"rollout_func": fixed_rollouts(), "plugins": [Replay("random", 2)], "optim": "sgd", "beta": 0.2}
    settings |= {"gradient_accumulation_steps": 2, "learning_rate": 0.03, "max_steps": 10}
    return MID_CYCLE | settings | options


def sampled(**options):
    """The weights stay still, and every generation has the same prompts."""
    return MID_CYCLE | {"learning_rate": 0.0, "shuffle_dataset": False, "dataset": problems().take(2)} | options


if __name__ == "__main__":
    digit_steps()  # once the processes have joined, only the first could save its encoder
    model, saved = sys.argv[1], {}
    for name, options in EXACT.items():
        unbroken = train(model, **options() | {"save_steps": STEP})
        torch.distributed.barrier()
        resumed = train(model, resume=f"out/checkpoint-{STEP}", **options() | NO_SAVES)
        saved[name] = weights(resumed), weights(unbroken)

    halved = {"per_device_train_batch_size": 2}
    fewer_steps = {"gradient_accumulation_steps": 1, "steps_per_generation": 1}
    for name, options in (("halved", halved), ("fewer steps", fewer_steps)):
        saved[name] = train(model, resume="one/fixed/checkpoint-5", **fixed(**options, **NO_SAVES)).gradients
    saved["split"] = train(model, resume="one/split/checkpoint-9", **options_of("repo", **HALVES)).gradients
    runs = [
        train(model, resume=resume, **sampled(**halved, **NO_SAVES, max_steps=steps))
        for resume, steps in (("one/sampled/checkpoint-4", 5), ("one/sampled/checkpoint-8", 9))
    ]
    saved["samples"] = [[row.completion for row in run.batches[0]] for run in runs]

    saved["two"] = train(model, **fixed(**halved, save_steps=5)).gradients
    torch.save(saved, f"process{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
