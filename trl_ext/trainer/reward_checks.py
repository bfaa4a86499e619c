"""Sums the rewards, and notices those that cannot train a model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

FLAT_BATCHES_BEFORE_WARNING = 10
LARGEST_REWARD = 1e18  # TRL squares rewards in float32


def total_rewards(per_function: Tensor, weights: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Each row's weighted sum, NaN if unscored; and whether its group's sums are equal, up to their rounding."""
    terms = (per_function * weights).unflatten(0, (-1, group_size))
    totals, sizes = terms.nansum(dim=2).masked_fill(terms.isnan().all(dim=2), torch.nan), terms.abs().nansum(dim=2)
    if len(weights) > 1:
        # Six digits, so that equal sums from different batches tie as well when they are replayed together.
        grid = 10 ** (sizes.double().clamp(min=1e-30).log10().ceil() - 6)
        totals = ((totals / grid).round() * grid).to(totals.dtype)
    highest, lowest = totals.nan_to_num(-torch.inf).amax(1, True), totals.nan_to_num(torch.inf).amin(1, True)
    # 0.1 + 0.2 and 0.3 + 0 must tie. With one function nothing was added, so every difference is real.
    rounding = 2 * (len(weights) - 1) * torch.finfo(totals.dtype).eps * sizes.amax(1, True)
    is_equal = (highest - lowest <= rounding).expand_as(totals)
    return torch.where(is_equal & ~totals.isnan(), highest, totals).flatten(), is_equal.flatten()


def equal_in_every_function(per_function: Tensor, group_size: int) -> Tensor:
    """For each row: whether no reward function tells its group's rows apart."""
    grouped = per_function.unflatten(0, (-1, group_size))
    is_equal = grouped.nan_to_num(-torch.inf).amax(1) <= grouped.nan_to_num(torch.inf).amin(1)
    return is_equal.all(dim=1).repeat_interleave(group_size)


class FlatRewardWatch:
    def __init__(self, function_names: Sequence[str]) -> None:
        self._names = function_names
        self._values: list[set[float]] = [set() for _ in function_names]
        self._batches = [0] * len(function_names)
        self._warned: set[int] = set()
        self._has_shown_unscored_row = False

    @contextmanager
    def one_unscored_row_shown(self) -> Iterator[None]:
        """TRL prints an unscored row in every batch that has one."""

        def passes(record: logging.LogRecord) -> bool:
            if "All reward functions returned `None`" not in record.getMessage():
                return True
            is_first, self._has_shown_unscored_row = not self._has_shown_unscored_row, True
            return is_first

        logger = logging.getLogger("trl.trainer.grpo_trainer")
        logger.addFilter(passes)
        try:
            yield
        finally:
            logger.removeFilter(passes)

    def observe(self, per_function: Tensor) -> Iterator[str]:
        """A complaint, once, for each function that has long given the policy's samples one value or none."""
        for index, rewards in enumerate(per_function.T):
            values = set(rewards[~rewards.isnan()].tolist())
            if len(values | self._values[index]) > 1:
                self._values[index], self._batches[index] = set(), 0
                continue
            self._values[index] |= values
            self._batches[index] += 1
            if self._batches[index] >= FLAT_BATCHES_BEFORE_WARNING and index not in self._warned:
                self._warned.add(index)
                given = "".join(f"{value:g}" for value in self._values[index]) or "no score"
                yield (
                    f"The reward function `{self._names[index]}` has given {given} to every sample for "
                    f"{self._batches[index]} batches, so it cannot tell them apart. Check that it reads replies like"
                )
