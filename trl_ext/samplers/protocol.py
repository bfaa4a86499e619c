"""What a sampler is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np


@dataclass(frozen=True)
class Stops:
    """What ends a reply, apart from its length. The reply keeps its last token."""

    token_ids: frozenset[int]
    strings: tuple[str, ...] = ()
    spell: Callable[[Sequence[int], Sequence[str]], bool] = lambda *_: False
    """Whether the text of some tokens holds one of some strings."""

    @cached_property
    def reach(self) -> int:
        """How many of a reply's last tokens decide."""
        return 1 + max((len(string.encode()) for string in self.strings), default=0)

    def end(self, ids: Sequence[int]) -> bool:
        return ids[-1] in self.token_ids or (bool(self.strings) and self.spell(ids[-self.reach :], self.strings))


@dataclass(frozen=True)
class Request:
    context: Sequence[int]
    max_tokens: int
    stops: Stops
    is_last: bool = True
    """Unless it is, the next request under its key extends this context and its reply, so a cache may be kept."""

    def ends_with(self, ids: Sequence[int]) -> bool:
        return len(ids) >= self.max_tokens or self.stops.end(ids)

    def reply_length(self, ids: Sequence[int]) -> int | None:
        """For samplers that may run past a reply's end: how many of their tokens it has, if they hold all of it."""
        ids, stops = ids[: self.max_tokens], self.stops
        if stops.strings or not stops.token_ids.isdisjoint(ids[:-1]):
            for length in range(1, len(ids)):
                if stops.end(ids[max(length - stops.reach, 0) : length]):
                    return length
        return len(ids) if self.ends_with(ids) else None


@dataclass(frozen=True, eq=False)
class Sample:
    """The arrays have an entry for each token, and mean what `Rollout`'s fields of the same names do."""

    token_ids: list[int]
    old_logps: np.ndarray | None = None
    entropies: np.ndarray | None = None
    sampler_logps: np.ndarray | None = None
    support_ids: np.ndarray | None = None

    def first(self, length: int | None) -> Self:
        return replace(self, **{name: value[:length] for name, value in vars(self).items() if value is not None})


class Sampler(Protocol):
    """Where processes share an engine or a model's shards, they must make these calls together."""

    def sync(self, version: int) -> None:
        """Sample from now on with the weights of this optimizer step. It comes before a batch's first request."""

    def submit(self, requests: Mapping[int, Request]) -> None: ...

    def poll(self) -> dict[int, Sample] | None:
        """Waits for some of the requests to finish, in any order. `None` says that none is left to wait for."""

    def release(self) -> None:
        """The batch is over. Frees the memory that only sampling needs."""


@dataclass(eq=False)
class BlockingSampler(ABC):
    """A base for samplers that answer all of their waiting requests at once."""

    _waiting: dict[int, Request] = field(default_factory=dict, init=False)

    def sync(self, version: int) -> None:  # noqa: B027  # most read the training model itself
        pass

    def submit(self, requests: Mapping[int, Request]) -> None:
        self._waiting |= requests

    def poll(self) -> dict[int, Sample] | None:
        requests, self._waiting = self._waiting, {}
        return self.answer(requests)

    def release(self) -> None:
        self._waiting = {}

    @abstractmethod
    def answer(self, requests: Mapping[int, Request]) -> dict[int, Sample] | None:
        """A sample for each request. `None`, and not an empty result, says that no process has any."""


def padded_support(candidates: Sequence[Sequence[int]]) -> np.ndarray:
    support = np.full((len(candidates), max(map(len, candidates))), -1, dtype=np.int32)
    for row, ids in zip(support, candidates, strict=True):
        row[: len(ids)] = ids
    return support
