"""Generation without vLLM: each prompt is prefilled once, and finished rows leave the batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trl_ext.engine.attention import AttentionCall, custom_attention
from trl_ext.engine.dropout import without_dropout
from trl_ext.engine.kv_cache import KVCache, PromptStates
from trl_ext.engine.packing import Pack
from trl_ext.engine.sampling import Sampler
from trl_ext.engine.support import context_length

# Enough to fill a GPU, while the activations stay small beside the cache.
PREFILL_TOKENS = 4096


@dataclass
class Sample:
    token_ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Decoder:
    """For models without a `packing_obstacle`."""

    sampler: Sampler
    stop_token_ids: frozenset[int]
    max_new_tokens: int

    @torch.no_grad()
    def generate(self, model: Any, prompts: Sequence[Sequence[int]]) -> list[Sample]:
        """One sample for each prompt. It ends with a stop token, at the length limit or at the end of the context."""
        samples = [Sample() for _ in prompts]
        context = context_length(model) or math.inf
        limits = [min(self.max_new_tokens, context - len(prompt)) for prompt in prompts]
        running = list(range(len(prompts)))
        with custom_attention(model), without_dropout(model), _cast_once(model):
            logits, cache = _prefill(model, [tuple(prompt) for prompt in prompts])
            while True:
                finished = []
                drawn = (values.tolist() for values in self.sampler(logits))
                for row, token, logp, entropy in zip(running, *drawn, strict=True):
                    sample = samples[row]
                    sample.token_ids.append(token)
                    sample.logps.append(logp)
                    sample.entropies.append(entropy)
                    finished.append(token in self.stop_token_ids or len(sample.token_ids) >= limits[row])
                if all(finished):
                    return samples
                if any(finished):
                    running = [running[index] for index in cache.drop(finished)]
                cache.advance()
                tokens = [samples[row].token_ids[-1] for row in running]
                positions = [len(prompts[row]) + len(samples[row].token_ids) - 1 for row in running]
                input_ids, position_ids = torch.tensor([[tokens], [positions]], device=model.device)
                step = model(input_ids=input_ids, position_ids=position_ids, attend=cache.attend, use_cache=False)
                logits = step.logits[0]


def _prefill(model: Any, prompts: list[tuple[int, ...]]) -> tuple[Tensor, KVCache]:
    """The first token's logits for each row, and the rows' cache."""
    index: dict[tuple[int, ...], int] = {}
    ends: list[int] = []
    batches: list[list[tuple[int, ...]]] = []
    total, batch_end = 0, 0
    for prompt in dict.fromkeys(prompts):
        if total + len(prompt) > batch_end:
            batches.append([])
            batch_end = total + PREFILL_TOKENS
        batches[-1].append(prompt)
        total += len(prompt)
        index[prompt] = len(ends)
        ends.append(total - 1)

    states = PromptStates()
    logits = torch.cat([_forward_prompts(model, batch, states) for batch in batches])
    rows = [index[prompt] for prompt in prompts]
    return logits[rows], KVCache(states, [ends[row] for row in rows], [len(prompt) for prompt in prompts])


def _forward_prompts(model: Any, prompts: list[tuple[int, ...]], states: PromptStates) -> Tensor:
    pack = Pack([(prompt, ()) for prompt in prompts])

    def attend(call: AttentionCall) -> Tensor:
        states.add(call)
        return pack.attend(call)

    inputs = {**pack.model_inputs(model.device), "attend": attend}
    # Left on the CPU, the indices suit whichever device the last layer is on.
    last_tokens = torch.tensor([outputs[0] for outputs in pack.outputs])
    return model(**inputs, logits_to_keep=last_tokens, use_cache=False).logits[0]


@contextmanager
def _cast_once(model: Any) -> Iterator[None]:
    """Autocast keeps its copy of a weight only if that requires a gradient, and would recast LoRA's base each token."""
    frozen = [weight for weight in model.parameters() if weight.dtype == torch.float32 and not weight.requires_grad]
    frozen = [weight for weight in frozen if type(weight) is torch.nn.Parameter]  # not quantised storage
    for weight in frozen:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)
