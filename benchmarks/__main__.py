"""Runs one of the benchmarks behind the manual's figures. Those that time something need a quiet machine."""

import argparse
import inspect
from collections.abc import Sequence
from pkgutil import resolve_name
from types import NoneType
from typing import Literal, get_args, get_origin

# Each is a function in its module. Its parameters are its flags, and it yields rows of a table, or lines of text.
# Only the chosen module is imported, since some benchmarks must begin without torch.
BENCHMARKS = {
    "step": ("step", "Whole training steps, beside stock TRL"),
    "overhead": ("overhead", "Processor time outside the model in a large step, beside stock TRL"),
    "episodes": ("episodes", "Multi-turn steps, beside a plain loop around stock TRL"),
    "episode_scaling": ("episodes", "The cost of a token, from 2 to 20 turns"),
    "rapo_step": ("episodes", "A RAPO step, beside our GRPO step"),
    "replay_buffer": ("buffers", "RePO's step as its buffer grows"),
    "retrieval": ("buffers", "Opening and searching RAPO's step buffer"),
    "time_to_accuracy": ("learning", "Training time to a held-out accuracy, beside stock TRL"),
    "solution_logprob": ("learning", "The log-probability that models give to worked solutions"),
    "dynamic_sampling": ("dynamic_sampling", "Generated tokens to a held-out accuracy, with and without skipping"),
    "evaluation": ("evaluation", "`trl-ext eval`, beside a script that calls `generate`"),
    "growth": ("growth", "Each feature's time and memory at ten times the size"),
    "commands": ("commands", "Whole commands, with their start-up"),
    "python_tool": ("python_tool", "A call of the Python tool"),
    "control_runs": ("control", "The experiments on control tasks"),
    "control_table": ("control", "Their results"),
    "control_speed": ("control", "RePPO's steps a second"),
}
OTHERS = """These have commands of their own:
  python benchmarks/gpu.py        Gradients and times on a GPU, beside stock TRL
  python benchmarks/grading.py    The maths grader's speed and accuracy
  python benchmarks/loading.py    Loading problems, by format and size
  python -m benchmarks.studies    What each method teaches a small model"""


def add_flag(parser, parameter):
    """A parameter without a default is positional."""
    kind, options = parameter.annotation, {}
    if NoneType in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Sequence:
        kind, options["nargs"] = get_args(kind)[0], "+"
    if get_origin(kind) is Literal:
        kind, options["choices"] = str, get_args(kind)
    options |= {"action": "store_true"} if kind is bool else {"type": kind}
    if parameter.default is parameter.empty:
        parser.add_argument(parameter.name, **options)
    else:
        parser.add_argument(f"--{parameter.name}", default=parameter.default, help="default: %(default)s", **options)


def parse(arguments):
    """The benchmark that a command line names, and its keyword arguments."""
    style = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    listing = "\n".join(f"  {name:18}{summary}" for name, (_, summary) in BENCHMARKS.items())
    parser = argparse.ArgumentParser("python -m benchmarks", description=f"{__doc__}\n\n{listing}\n\n{OTHERS}", **style)
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="see NAME --help")
    chosen = parser.parse_args(arguments)
    benchmark = resolve_name(f"benchmarks.{BENCHMARKS[chosen.name][0]}:{chosen.name}")
    parser = argparse.ArgumentParser(f"{parser.prog} {chosen.name}", description=inspect.getdoc(benchmark), **style)
    for parameter in inspect.signature(benchmark).parameters.values():
        add_flag(parser, parameter)
    return benchmark, vars(parser.parse_args(chosen.flags))


def markdown(rows):
    """A row that has a new column begins a new table. A column that a row lacks stays empty."""
    columns = []
    for row in rows:
        if isinstance(row, str):
            columns = []
            yield f"\n{row}\n"
            continue
        if not row.keys() <= set(columns):
            columns = list(row)
            yield f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|"
        yield f"| {' | '.join(str(row.get(column, '')) for column in columns)} |"


def main(arguments=None):
    benchmark, options = parse(arguments)
    for line in markdown(benchmark(**options)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
