"""Calls reward functions with TRL's arguments, checks what they return, and sums them."""

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.errors import InputError, RewardError
from trl_ext.processes import ALONE, Processes

LARGEST_REWARD = 1e18  # rewards are squared in float32
SECONDS_BEFORE_NOTICE = 120.0

logger = logging.getLogger("trl_ext")

type Score = Callable[[list[dict[str, Any]], list[Any], list[list[int]], bool], Tensor]
"""From this process's rows, replies and token ids, and whether all have failed, to `[all rows, functions]`."""


@dataclass(frozen=True)
class RewardFunctions:
    functions: Sequence[Any]
    """Plain or `async` functions, and `RewardModel`s."""
    names: Sequence[str]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Given to each, beside the columns: `trainer_state`, `log_extra` and `log_metric`."""
    processes: Processes = ALONE
    event_loop: asyncio.AbstractEventLoop | None = None
    """A running one, for `async` functions."""

    def __call__(
        self, rows: list[dict[str, Any]], replies: list[Any], token_ids: list[list[int]], have_failed: bool = False
    ) -> Tensor:
        columns = {name: [row.get(name) for row in rows] for name in rows[0] if name != "completion"}
        given = {"prompts": columns.pop("prompt"), "completions": replies, "completion_ids": token_ids}
        arguments = {**columns, **self.arguments, **given}
        return torch.tensor(self.processes.gather_results(lambda: self._scores(arguments, have_failed)))

    def _scores(self, arguments: dict[str, Any], have_failed: bool) -> list[tuple[float, ...]]:
        results = []
        for name, function in zip(self.names, self.functions, strict=True):
            # Under ZeRO-3 a reward model runs even so, since the other processes need this one's shards.
            is_called = not have_failed or isinstance(function, RewardModel)
            with _watched(name):
                result = function(**arguments) if is_called else [None] * len(arguments["prompts"])
            if inspect.iscoroutine(result):  # these run side by side
                result = asyncio.run_coroutine_threadsafe(result, self.event_loop or _shared_event_loop())
            results.append(result)
        scores = []
        first_row = self.processes.index * len(arguments["prompts"])
        for name, result in zip(self.names, results, strict=True):
            with _watched(name):
                values = result.result() if isinstance(result, Future) else result
            scores.append(checked_scores(name, values, arguments["prompts"], first_row))
        return list(zip(*scores, strict=True))


@dataclass(frozen=True)
class RewardModel:
    """A sequence classifier with one output, which reads a prompt and its reply."""

    model: nn.Module
    tokenizer: Any
    template_options: Mapping[str, Any]
    device: torch.device

    @torch.inference_mode()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = [prompt + reply for prompt, reply in zip(prompts, completions, strict=True)]
        if not isinstance(texts[0], str):
            texts = self.tokenizer.apply_chat_template(texts, tokenize=False, **self.template_options)
        inputs = self.tokenizer(
            text=texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt"
        )
        return self.model(**inputs.to(self.device)).logits[:, 0].tolist()


def env(episode_return: list[float | None], **_: Any) -> list[float | None]:
    """The reward function for the environment's return. Metrics take its name."""
    return episode_return


def total_rewards(per_function: Tensor, weights: Tensor, group_size: int) -> list[float]:
    """Each row's weighted sum, NaN if unscored. A group's sums are made equal if only their rounding differs."""
    terms = (per_function * weights).unflatten(0, (-1, group_size))
    totals, sizes = terms.nansum(dim=2).masked_fill(terms.isnan().all(dim=2), torch.nan), terms.abs().nansum(dim=2)
    if len(weights) > 1:
        # Six digits, so that equal sums from different batches tie as well when they are replayed together.
        grid = 10 ** (sizes.double().clamp(min=1e-30).log10().ceil() - 6)
        totals = ((totals / grid).round() * grid).to(totals.dtype)
    highest, lowest = totals.nan_to_num(-torch.inf).amax(1, True), totals.nan_to_num(torch.inf).amin(1, True)
    # 0.1 + 0.2 and 0.3 + 0 must tie. With one function nothing was added, so every difference is real.
    rounding = 2 * (len(weights) - 1) * torch.finfo(totals.dtype).eps * sizes.amax(1, True)
    return torch.where((highest - lowest <= rounding) & ~totals.isnan(), highest, totals).flatten().tolist()


@contextmanager
def _watched(name: str) -> Iterator[None]:
    """Names the function if it raises, or takes so long that it may hang."""
    notice = f"The reward function `{name}` has not returned after {SECONDS_BEFORE_NOTICE:g} s. The run waits for it."
    timer = threading.Timer(SECONDS_BEFORE_NOTICE, logger.warning, [notice])
    timer.daemon = True
    timer.start()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise RewardError(f"The reward function `{name}` raised {error!r:.1000}") from error
    finally:
        timer.cancel()


def checked_scores(name: str, values: Any, prompts: Sequence[Any], first_row: int) -> list[float]:
    try:
        # Text would pass `float`, and a mapping or a set has no order of rows.
        is_list = not isinstance(values, str | Mapping | set)
        scores = [math.nan if value is None or math.isnan(value) else float(value) for value in values] * is_list
    except TypeError, ValueError, OverflowError:
        scores = []
    if len(scores) != len(prompts):
        raise InputError(
            f"The reward function `{name}` must return {len(prompts)} finite numbers or `None`s, one for each "
            f"completion, and gave {values!r:.80}."
        )
    for row, score in enumerate(scores):
        if abs(score) > LARGEST_REWARD:
            raise InputError(
                f"The reward function `{name}` returned {score:g} for row {first_row + row} of the batch, whose prompt "
                f"is {prompts[row]!r:.200}. Return a finite number within ±{LARGEST_REWARD:g}, or `None` to leave the "
                "row out."
            )
    return scores


@cache
def _shared_event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client belongs to the loop that opened it. A notebook's own thread runs another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
