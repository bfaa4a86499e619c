"""Which initial state and noise each episode gets. They depend on neither the processes nor the run's history."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from datasets import Dataset

from trl_ext.collect.episode import Episode
from trl_ext.envs.seeding import stream
from trl_ext.errors import InputError, require_count

FIRST_HELD_OUT_SEED = 2**30
DEFAULT_HELD_OUT_STATES = 64


def training_states(count: int) -> Dataset:
    """A fixed pool of initial states to train on, in place of a new one for each group."""
    require_count("count", count)
    return Dataset.from_dict({"seed": list(range(count))})


def held_out_states(count: int) -> Dataset:
    """Initial states for evaluation, the same in every run, from seeds that training never draws."""
    require_count("count", count)
    return Dataset.from_dict({"seed": list(range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + count))})


def training_episode(row: Mapping[str, Any], place: int, group_size: int, generation: int, run_seed: int) -> Episode:
    """`place` counts a generation's rows, over all processes and rounds."""
    group, member = divmod(place, group_size)
    seed = _own_seed(row, drawn_seed(f"state {generation} {group}", run_seed))
    columns = {name: value for name, value in row.items() if name != "seed" or value is not None}
    noise = {"noise_seed": drawn_seed(f"noise {generation} {place}", run_seed), "evaluation": False}
    return Episode(dict(row), seed, columns | noise, member)


def held_out_episode(row: Mapping[str, Any], index: int, member: int) -> Episode:
    """The n-th episode of a dataset's row meets the same state and noise, whichever model plays it."""
    seed = _own_seed(row, FIRST_HELD_OUT_SEED + index)
    noise = {"noise_seed": drawn_seed(f"noise {member}", seed), "evaluation": True}
    return Episode({**row, "seed": seed}, seed, {**row, "seed": seed, **noise}, member)


def _own_seed(row: Mapping[str, Any], default: int) -> int:
    seed = default if row.get("seed") is None else row["seed"]
    if not isinstance(seed, Integral):
        raise InputError(f"A row has {seed!r:.60} in its `seed` column, which must hold whole numbers.")
    return int(seed)


def drawn_seed(purpose: str, run_seed: int) -> int:
    return stream(purpose, run_seed).randrange(FIRST_HELD_OUT_SEED)
