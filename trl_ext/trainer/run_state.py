"""What a run needs to go on exactly, beside what transformers saves, and how it is laid out in the state file."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from torch import Tensor

from trl_ext.learn.rollout_batch import RolloutBatch
from trl_ext.methods.repo.replay import Replay
from trl_ext.plugin import Plugin
from trl_ext.trainer.state_file import Sections

type Schedule = Mapping[str, int]
type PluginStates = Mapping[str, Callable[[], Mapping[str, Tensor]]]
"""By the plugin's name, a function that gives its `state_dict`."""


@dataclass(frozen=True)
class RunState:
    """The trainer's own state between two steps. It is taken before each one, so nothing in it may be slow to copy."""

    micro_steps: int
    cycle: RolloutBatch | None
    """The generation that later steps will still train on."""
    rng: tuple
    effective_steps: int
    collapse_watch: dict[str, Any] | None
    entropy_control: tuple[float, float] | None

    def encode(self) -> tuple[dict[str, Any], dict[str, Any]]:
        values, sections = {name: value for name, value in vars(self).items() if value is not None}, {}
        if self.cycle is not None:
            values["cycle"], sections["cycle"] = self.cycle.encode()
        return values, sections


def decode_state(values: Mapping[str, Any], sections: Sections, micro_steps: int, now: Schedule | None) -> RunState:
    """The stored generation is sharded into the micro-batches of `now`, or dropped without it."""
    cycle = None
    if now is not None and "cycle" in values:
        cycle, then = RolloutBatch.decode(values["cycle"], sections["cycle"]), values["schedule"]
        if then != now:
            cycle = cycle.resharded(now["steps_per_generation"], now["world_size"])
        # A run that ran out of memory is resumed with smaller passes.
        pieces_then, pieces_now = (each["steps_per_generation"] * each["world_size"] for each in (then, now))
        cycle = replace(cycle, max_tokens=max(cycle.max_tokens * pieces_then // pieces_now, 1))
    version, words, spare_gaussian = values["rng"]
    return RunState(
        micro_steps,
        cycle,
        rng=(version, tuple(words), spare_gaussian),
        effective_steps=values["effective_steps"],
        collapse_watch=values.get("collapse_watch"),
        entropy_control=values.get("entropy_control"),
    )


def schedule_of(args: Any) -> Schedule:
    names = ("steps_per_generation", "gradient_accumulation_steps", "num_iterations", "num_generations")
    return {name: getattr(args, name) for name in (*names, "generation_batch_size", "world_size")}


def rescaled(micro_steps: int, then: Schedule, now: Schedule) -> int | None:
    """A count under an earlier schedule, in this run's micro-steps; `None` if the batches are not the same."""

    def rhythm(schedule: Schedule) -> tuple:
        updates = Fraction(schedule["steps_per_generation"], schedule["gradient_accumulation_steps"])
        return updates, schedule["num_iterations"], schedule["num_generations"], schedule["generation_batch_size"]

    count = Fraction(micro_steps * now["steps_per_generation"], then["steps_per_generation"])
    return int(count) if rhythm(then) == rhythm(now) and count.denominator == 1 else None


def stateful(plugins: Sequence[Plugin]) -> dict[str, Plugin]:
    return {type(each).__name__: each for each in plugins if type(each).state_dict is not Plugin.state_dict}


def tensors_of(plugin: Plugin) -> dict[str, Tensor]:
    state = plugin.state_dict()
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise TypeError(f"{type(plugin).__name__}.state_dict must return tensors only, and `{others[0]}` is not one.")
    return state


def snapshot(plugin: Plugin) -> Callable[[], Mapping[str, Tensor]]:
    """Gives the plugin's present state later on, whatever the plugin does meanwhile."""
    if _is_replay(plugin):  # the copy shares the stored bytes, which `state_dict` would join into a new block
        return copy.deepcopy(plugin.buffer).state_dict  # type: ignore[attr-defined]
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors_of(plugin).items()}.copy


def snapshot_bytes(plugin: Plugin) -> int:
    return 0 if _is_replay(plugin) else sum(tensor.nbytes for tensor in tensors_of(plugin).values())


def _is_replay(plugin: Plugin) -> bool:
    return type(plugin).state_dict is Replay.state_dict
