"""Samples with a vLLM engine that this program runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch.distributed as dist

from trl_ext.processes import ALONE, Processes
from trl_ext.samplers.protocol import BlockingSampler, Request, Sample, padded_support

type _Asked = tuple[list[int], int, list[int], list[str]]
"""A request as it travels between processes: its context, length limit, stop tokens and stop strings."""


@dataclass
class ColocatedVLLMSampler(BlockingSampler):
    llm: Any
    params: Mapping[str, Any]
    """For vLLM's `SamplingParams`. Lengths and stops come from the requests."""
    adapter: Any = None
    """A `LoRARequest`."""
    load_weights: Callable[[int], None] = lambda version: None
    sleep: Callable[[], None] = lambda: None
    seeded: Callable[[], AbstractContextManager[None]] = nullcontext
    processes: Processes = ALONE
    tensor_parallel_group: Any = None
    """The processes that hold parts of this engine. Each must put all of their requests to it."""

    @override
    def sync(self, version: int) -> None:
        self.load_weights(version)

    @override
    def release(self) -> None:
        super().release()
        self.sleep()

    @override
    def answer(self, requests: Mapping[int, Request]) -> dict[int, Sample] | None:
        # This also lets the update's collectives finish, with which the engine's own can deadlock.
        if not any(self.processes.gather([bool(requests)])):
            return None
        own = [(list(r.context), r.max_tokens, [*r.stops.token_ids], [*r.stops.strings]) for r in requests.values()]
        shares, rank = [own], 0
        if (group := self.tensor_parallel_group) is not None:
            shares, rank = shares * dist.get_world_size(group), dist.get_rank(group)
            dist.all_gather_object(shares, own, group=group)
        with self.seeded():
            outputs = self._generate([asked for share in shares for asked in share])
        samples = map(_sample, outputs[sum(map(len, shares[:rank])) :])
        pairs = zip(requests.items(), samples, strict=False)
        return {key: sample.first(request.reply_length(sample.token_ids)) for (key, request), sample in pairs}

    def _generate(self, asked: Sequence[_Asked]) -> list[Any]:
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        # Flat log-probs and no text spare the host several objects for each token.
        shared = {"skip_special_tokens": False, "flat_logprobs": True, **self.params}
        if grammar := shared.get("structured_outputs"):
            shared["structured_outputs"] = StructuredOutputsParams(**grammar) if isinstance(grammar, dict) else grammar
        params = [
            SamplingParams(
                **shared | {"max_tokens": most, "stop_token_ids": ids, "stop": stop, "detokenize": bool(stop)}
            )
            for _, most, ids, stop in asked
        ]
        prompts = [{"prompt_token_ids": context} for context, *_ in asked]
        outputs = self.llm.generate(prompts, sampling_params=params, lora_request=self.adapter, use_tqdm=False)
        return [output.outputs[0] for output in outputs]


def _sample(output: Any) -> Sample:
    logps = support_ids = None
    if (flat := output.logprobs) is not None:  # at each position, the sampled token's comes first
        logps = np.array(flat.logprobs, dtype=np.float32)
        logps = logps if len(logps) == len(output.token_ids) else logps[flat.start_indices]
    if output.sampling_mask is not None:
        support_ids = padded_support(output.sampling_mask.token_ids)
    return Sample(list(output.token_ids), sampler_logps=logps, support_ids=support_ids)
