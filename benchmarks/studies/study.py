"""What describes a study."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .task import Task

GROUP_SIZE = 8


@dataclass(frozen=True)
class Arm:
    preset: str = "GRPO"
    """The start of a trainer's name in `trl_ext`."""
    settings: dict = field(default_factory=dict)
    plugins: tuple = ()
    supervised: float = 0.0
    """The share of the steps, at the start, that are supervised on the traces."""


@dataclass(frozen=True)
class Budget:
    """What every arm of a study gets."""

    task: Task
    kinds: tuple[str, ...]
    """Of the task's problems, in equal shares."""
    training_problems: int
    steps: int
    """Each is one generation, and one update unless an arm sets `steps_per_generation`."""
    problems_per_step: int
    held_out_problems: int
    """Of each kind."""
    samples: int
    """For each held-out problem."""
    evaluations: int = 1


@dataclass(frozen=True)
class Column:
    title: str
    of_run: Callable
    """A number, a yes or no to count, or `None` where a run has none."""
    style: str = ".1f"
    is_compared: bool = False


@dataclass(frozen=True)
class Panel:
    x_name: str
    y_name: str
    of_run: Callable
    """The y at each x."""


@dataclass(frozen=True)
class Study:
    budget: Budget
    arms: dict[str, Arm]
    rates: tuple[float, ...]
    tuned_on: Callable
    """Scores a run on validation problems. Each arm gets the rate with the highest score."""
    columns: tuple[Column, ...]
    reference: str
    """The arm that the others are compared with."""
    panels: tuple[Panel, ...]
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
