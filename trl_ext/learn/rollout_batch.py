"""One generation's groups, from the end of the plugins' stages until the last optimizer step that trains on them."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields, is_dataclass, replace
from enum import Enum
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor

from trl_ext.errors import InputError
from trl_ext.learn.objective import Layout, MicroBatch
from trl_ext.rollout import Group, Problem, Rollout


@dataclass(frozen=True)
class RolloutBatch:
    groups: list[Group]
    layout: Layout
    max_tokens: int
    """For one pass."""

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group.rollouts]

    def with_fields(self, changes: Mapping[Rollout, Mapping[str, Any]]) -> Self:
        def changed(rollout: Rollout) -> Rollout:
            return replace(rollout, **changes[rollout]) if rollout in changes else rollout

        return replace(self, groups=[replace(g, rollouts=tuple(map(changed, g.rollouts))) for g in self.groups])

    def resharded(self, steps: int, processes: int) -> Self:
        """The same rows in the same order, in this many micro-batches. Each stays in its optimizer step."""
        rows = [(problem, row) for problem, places in self.layout.items() for row in range(len(places))]
        rows.sort(key=lambda pair: astuple(self.layout[pair[0]][pair[1]]))
        layout = {problem: list(places) for problem, places in self.layout.items()}
        for rank, (problem, row) in enumerate(rows):
            layout[problem][row] = MicroBatch(*divmod(rank * steps * processes // len(rows), processes))
        return replace(self, layout=layout)

    def encode(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON values and tensors. Dataset rows are left out, since only the stages read them."""
        problems = {p: i for i, p in enumerate(dict.fromkeys([*self.layout, *(g.problem for g in self.groups)]))}
        rollouts = []
        tensors: dict[str, Tensor] = {}
        for index, rollout in enumerate(self.rollouts):
            values = {field.name: getattr(rollout, field.name) for field in fields(Rollout)}
            values["prompt_ids"] = torch.tensor(rollout.prompt_ids)
            tensors |= {f"{index}.{name}": value for name, value in values.items() if isinstance(value, Tensor)}
            rollouts.append({name: _to_json(v) for name, v in values.items() if not isinstance(v, Tensor)})
        return {
            "groups": [(problems[group.problem], len(group.rollouts)) for group in self.groups],
            "layout": [[astuple(place) for place in places] for places in self.layout.values()],
            "max_tokens": self.max_tokens,
            "rollouts": rollouts,
        }, tensors

    @classmethod
    def decode(cls, values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """A field that the file lacks takes its default."""
        stored = [dict(row) for row in values["rollouts"]]
        for key, tensor in tensors.items():
            index, name = key.split(".")
            stored[int(index)][name] = tuple(tensor.tolist()) if name == "prompt_ids" else tensor
        rollouts = (_from_json(row, Rollout) for row in stored)
        problems = [Problem({}, ()) for _ in [*values["layout"], *values["groups"]]]
        groups = [Group(problems[at], tuple(next(rollouts) for _ in range(size))) for at, size in values["groups"]]
        layout = {problems[at]: [MicroBatch(*place) for place in places] for at, places in enumerate(values["layout"])}
        return cls(groups, layout, values["max_tokens"])


def _to_json(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any, hint: Any) -> Any:
    """The inverse, given the field's type. A tuple's items all have one type, as far as enums and dataclasses go."""
    for kind in get_args(hint) if isinstance(hint, UnionType) else (hint,):
        if isinstance(value, list) and get_origin(kind) is tuple:
            return tuple(_from_json(item, get_args(kind)[0]) for item in value)
        if isinstance(value, dict) and isinstance(kind, type) and is_dataclass(kind):
            hints = get_type_hints(kind)
            if unknown := value.keys() - hints.keys():
                raise InputError(f"The checkpoint's rollouts have `{min(unknown)}`, from a newer trl-ext. Upgrade it.")
            return kind(**{name: _from_json(item, hints[name]) for name, item in value.items()})
        if value is not None and isinstance(kind, type) and issubclass(kind, Enum):
            return kind(value)
    return value
