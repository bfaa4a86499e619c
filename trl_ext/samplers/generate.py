"""Samples with transformers' `generate`, for the models and settings that our decoder does not serve."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trl_ext.models.dropout import without_dropout
from trl_ext.overriding import overridden
from trl_ext.processes import ALONE, Processes
from trl_ext.samplers.protocol import BlockingSampler, Request, Sample, Stops
from trl_ext.samplers.shared_limit import answer_in_calls


@dataclass
class GenerateSampler(BlockingSampler):
    model: Callable[[], AbstractContextManager[Any]]
    """Gives the model, ready to generate: under ZeRO-3, for example, with its weights gathered."""
    config: Any
    """A `GenerationConfig`. Lengths and stops come from the requests."""
    context_length: int | None
    processes: Processes = ALONE
    """Those that hold shards of the model, and so must call it together."""
    pad_to_multiple_of: int | None = None
    continuous_batching: Any = None
    """A `ContinuousBatchingConfig`, for `generate_batch` in place of `generate`."""

    @override
    def answer(self, requests: Mapping[int, Request]) -> dict[int, Sample] | None:
        return answer_in_calls(requests, self._complete, self.processes, self.context_length)

    def _complete(self, requests: Sequence[Request], limit: int) -> list[Sample]:
        asked = requests or [Request([0], 1, Stops(frozenset()))]  # the other processes need this one's shards
        config = copy.deepcopy(self.config)
        config.update(max_new_tokens=limit, eos_token_id=sorted(asked[0].stops.token_ids) or None, stop_strings=None)
        with self.model() as model, torch.no_grad(), without_dropout(model):
            generate = self._generate_padded if self.continuous_batching is None else self._generate_continuously
            return [Sample(ids) for ids in generate(model, asked, config)[: len(requests)]]

    def _generate_padded(self, model: Any, requests: Sequence[Request], config: Any) -> list[list[int]]:
        rows = [torch.tensor(request.context) for request in requests]
        width = max(map(len, rows))
        width += -width % (self.pad_to_multiple_of or 1)
        if width + config.max_new_tokens > (self.context_length or torch.inf):
            width = max(map(len, rows))
        # A row of the whole width sets the padding, and is then dropped.
        ids = pad_sequence([*rows, rows[0].new_zeros(width)], True, -1, padding_side="left")[:-1].to(model.device)
        ends_early = any(r.stops.strings or r.max_tokens < config.max_new_tokens for r in requests)
        output = model.generate(
            input_ids=ids.masked_fill(ids < 0, config.pad_token_id),
            attention_mask=(ids >= 0).long(),
            generation_config=config,
            stopping_criteria=[partial(_have_ended, requests, width)] * ends_early,
        )
        return output[:, width:].tolist()

    def _generate_continuously(self, model: Any, requests: Sequence[Request], config: Any) -> list[list[int]]:
        with without_autocast_wrapper(model):  # its cache has the weights' precision
            outputs = model.generate_batch(
                [list(request.context) for request in requests],
                generation_config=config,
                continuous_batching_config=self.continuous_batching,
                progress_bar=False,
            )
        if error := next(filter(None, (output.error for output in outputs.values())), None):
            raise RuntimeError(f"transformers' continuous batching failed: {error}")
        return [output.generated_tokens for output in outputs.values()]


def without_autocast_wrapper(model: Any) -> AbstractContextManager[None]:
    """accelerate puts autocast inside the `forward` of a model that it trains."""
    return overridden(model, forward=model._original_forward) if hasattr(model, "_original_forward") else nullcontext()


def _have_ended(requests: Sequence[Request], width: int, ids: Tensor, *_: Any, **__: Any) -> Tensor:
    tails = ids[:, width:][:, -max(request.stops.reach for request in requests) :].tolist()
    by_row = [request for request in requests for _ in range(len(ids) // len(requests))]  # a request may have beams
    ended = [ids.size(1) - width >= r.max_tokens or r.stops.end(tail) for r, tail in zip(by_row, tails, strict=True)]
    return torch.tensor(ended, device=ids.device)
