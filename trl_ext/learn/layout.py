"""Which micro-batch stock TRL would train each row in. That fixes the row's optimizer step, and some denominators."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch

from trl_ext.learn.objective import Layout, MicroBatch
from trl_ext.processes import Processes
from trl_ext.rollout import Group


def shuffled_layout(
    groups: Sequence[Group], lengths: Sequence[int], micro_step: int, args: Any, processes: Processes
) -> Layout:
    """Each process shuffles its own rows, of these `lengths`, and sorts those of each optimizer step by length."""
    size, count = len(lengths) // args.steps_per_generation, args.steps_per_generation
    start = micro_step - micro_step % (count * args.num_iterations)

    def optimizer_steps(place: int) -> list[int]:
        passes = (start + iteration * count + place // size for iteration in range(args.num_iterations))
        return [micro // args.gradient_accumulation_steps for micro in passes]

    shuffled = enumerate(torch.randperm(len(lengths)).tolist())
    ordered = sorted(shuffled, key=lambda pair: (optimizer_steps(pair[0]), lengths[pair[1]]))
    steps = {row: place // size for place, (_, row) in enumerate(ordered)}
    return _by_problem(groups, processes.gather([MicroBatch(steps[row], processes.index) for row in sorted(steps)]))


def evaluation_layout(groups: Sequence[Group], processes: Processes) -> Layout:
    """One micro-batch on each process."""
    share = sum(len(group.rollouts) for group in groups) // processes.count
    return _by_problem(groups, [MicroBatch(0, process) for process in range(processes.count) for _ in range(share)])


def with_refills_in_place(layout: Layout, kept: Sequence[Group]) -> Layout:
    """Problems of later rounds take the micro-batches of those that were dropped."""
    problems = dict.fromkeys(group.problem for group in kept)
    later = (problem for problem in problems if problem not in layout)
    return {problem if problem in problems else next(later, problem): places for problem, places in layout.items()}


def _by_problem(groups: Sequence[Group], places: Sequence[MicroBatch]) -> Layout:
    by_group = batched(places, len(places) // len(groups), strict=True)
    return {group.problem: own for group, own in zip(groups, by_group, strict=True)}
