"""Serves requests of different lengths with a backend that takes one length limit for a whole call."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trl_ext.processes import Processes
from trl_ext.samplers.protocol import Request, Sample, padded_support

type Complete = Callable[[Sequence[Request], int], Sequence[Sample]]
"""Samples at most so many tokens for each request. Every process joins every call, if only with no requests."""


def answer_in_calls(
    requests: Mapping[int, Request], complete: Complete, processes: Processes, context_length: int | None
) -> dict[int, Sample] | None:
    """Replies are cut to their own limits afterwards, which changes no probability."""
    samples: dict[int, Sample] = {}
    waiting, was_called = dict(requests), False
    while sizes := processes.gather([(each.max_tokens, len(each.context)) for each in waiting.values()]):
        most, longest = map(max, zip(*sizes, strict=True))
        # No row may pass the context, even if it is over.
        limit = int(min(most, (context_length or math.inf) - longest))
        parts, was_called = complete(list(waiting.values()), limit), True
        for key, part in zip(list(waiting), parts, strict=True):
            if not part.token_ids:
                raise RuntimeError("The sampler returned no token for a reply.")
            request, so_far = requests[key], _joined(samples[key], part) if key in samples else part
            length = request.reply_length(so_far.token_ids)
            samples[key] = so_far.first(length)
            if length or len(part.token_ids) < limit:
                del waiting[key]
            else:
                left = request.max_tokens - len(so_far.token_ids)
                waiting[key] = replace(request, context=[*request.context, *so_far.token_ids], max_tokens=left)
    return samples if was_called else None


def _joined(first: Sample, second: Sample) -> Sample:
    logps = support_ids = None
    if first.sampler_logps is not None and second.sampler_logps is not None:
        logps = np.concatenate([first.sampler_logps, second.sampler_logps])
    if first.support_ids is not None and second.support_ids is not None:
        support_ids = padded_support([*first.support_ids.tolist(), *second.support_ids.tolist()])
    return Sample(first.token_ids + second.token_ids, sampler_logps=logps, support_ids=support_ids)
