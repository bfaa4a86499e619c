"""Decides when failing episodes end a run."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from trl_ext.errors import InputError

_FEWEST_STATES = 4  # a small batch can be one bad state


class EpisodeEnd(NamedTuple):
    seed: int
    failure: str | None
    stops_run: type[Exception] | None


class FailureLimit:
    def __init__(self, is_first_step: Callable[[], bool] = lambda: False) -> None:
        """At a run's first step, one batch that mostly fails is enough."""
        self._is_first_step = is_first_step
        self._batches: list[Sequence[EpisodeEnd]] = []

    def see(self, batch: Sequence[EpisodeEnd]) -> list[tuple[str, str]]:
        """A warning for each failure, under a key for its kind. Raises if most of the latest episodes failed."""
        for outcome in batch:
            if outcome.stops_run:
                raise outcome.stops_run(f"The environment cannot be used: {outcome.failure}")
        self._batches = [batch, *self._batches][:_FEWEST_STATES]
        latest: list[EpisodeEnd] = []
        for count, each in enumerate(self._batches, start=1):
            latest += each
            if (
                self._is_first_step()
                or count == _FEWEST_STATES
                or len({outcome.seed for outcome in latest}) >= _FEWEST_STATES
            ):
                _stop_if_most_failed(latest)
                break
        note = "An episode failed, and is left unscored (see `episodes/failed`)."
        return [(_kind(o.failure), f"{note} With seed {o.seed}: {o.failure}") for o in batch if o.failure]


def _stop_if_most_failed(outcomes: Sequence[EpisodeEnd]) -> None:
    causes = Counter(outcome.failure for outcome in outcomes if outcome.failure)
    if causes.total() > len(outcomes) / 2:
        cause = causes.most_common(1)[0][0]
        seed = next(outcome.seed for outcome in outcomes if outcome.failure == cause)
        raise InputError(
            f"{causes.total()} of {len(outcomes)} episodes failed, so the run stops. The most common cause, as with "
            f"seed {seed}: {cause}"
        )


def _kind(failure: str) -> str:
    """Messages often differ in their details alone."""
    return failure.partition(":")[0] + failure.rpartition(" (at ")[2] if " raised " in failure else failure[:30]
