"""Samples with a vLLM server, through TRL's client."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, override

import numpy as np

from trl_ext.processes import ALONE, Processes
from trl_ext.samplers.protocol import BlockingSampler, Request, Sample, padded_support
from trl_ext.samplers.shared_limit import answer_in_calls

_LOWEST_TEMPERATURE = 1e-5
_RETRY_BACKOFF_SECONDS = 0.5  # the client's five retries then take 15 s, not a minute


@dataclass
class VLLMServerSampler(BlockingSampler):
    client: Any
    """A `VLLMClient`. Only the first process has one, and it asks for all of them."""
    params: Mapping[str, Any]
    """For vLLM's `SamplingParams`. Lengths and stops come from the requests."""
    context_length: int | None
    load_weights: Callable[[int], None] = lambda version: None
    processes: Processes = ALONE
    returns_support: bool = False
    _version: int | None = None

    @override
    def sync(self, version: int) -> None:
        self._version = version
        self.load_weights(version)

    @override
    def answer(self, requests: Mapping[int, Request]) -> dict[int, Sample] | None:
        return answer_in_calls(requests, self._complete, self.processes, self.context_length)

    def _complete(self, requests: Sequence[Request], limit: int) -> list[Sample]:
        own = self.processes.index
        asked = self.processes.gather([(own, list(r.context), r.stops.token_ids, r.stops.strings) for r in requests])
        owners, contexts, stop_ids, stop_strings = zip(*asked, strict=True)
        # A call has one set of stops too.
        stops = {"stop_token_ids": sorted(frozenset.intersection(*stop_ids))}
        if strings := sorted(frozenset.intersection(*map(frozenset, stop_strings))):
            stops["stop"] = strings
        samples = self.processes.gather_results(lambda: self._ask(contexts, limit, stops) if self.client else [])
        return [sample for owner, sample in zip(owners, samples, strict=True) if owner == own]

    def _ask(self, contexts: Sequence[list[int]], limit: int, stops: dict[str, Any]) -> list[Sample]:
        # A group's prompt is sent once, but vLLM refuses to give several greedy samples of one prompt.
        is_greedy = self.params["temperature"] < _LOWEST_TEMPERATURE
        repeats = 1 if is_greedy else math.gcd(*(len(list(same)) for _, same in groupby(contexts)))
        with server_faults_explained(self.client, self._version):
            output = self.client.generate(
                list(contexts[::repeats]),
                n=repeats,
                generation_kwargs={**self.params, **stops, "max_tokens": limit},
                return_sampling_mask=self.returns_support,
            )
        samples = []
        for row, ids in enumerate(output["completion_ids"]):
            logps = np.array([top[0] for top in output["logprobs"][row]], dtype=np.float32)  # `None` becomes NaN
            support_ids = padded_support(output["sampling_mask"][row]) if self.returns_support else None
            samples.append(Sample(ids, sampler_logps=logps, support_ids=support_ids))
        return samples


def retry_promptly(client: Any) -> None:
    for adapter in client.session.adapters.values():
        adapter.max_retries.backoff_factor = _RETRY_BACKOFF_SECONDS


@contextmanager
def server_faults_explained(client: Any, steps_done: int | None) -> Iterator[None]:
    from requests import RequestException  # installed with vLLM

    try:
        yield
    except RequestException as error:
        when = "" if steps_done is None else f" at step {steps_done + 1}"
        raise ConnectionError(
            f"The vLLM server at {client.base_url} stopped answering{when}. Its log has the reason. Restart it, and "
            f"resume. The cause: {error}"
        ) from error
