"""Generation without vLLM: each prompt is prefilled once, and finished rows leave the batch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from trl_ext.engine.attention import AttentionCall, custom_attention
from trl_ext.engine.cpu_linear import FEWEST_TOKENS, PreparedLinears
from trl_ext.engine.dropout import without_dropout
from trl_ext.engine.group_cache import GroupCache, seating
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
class Request:
    context: Sequence[int]
    max_tokens: int
    is_done: Callable[[list[int]], bool]
    """Asked after each token, with the tokens sampled so far."""
    stops: tuple[str, ...] = ()
    """Texts that `is_done` looks for, for samplers that cannot ask it."""

    def ends_with(self, ids: list[int]) -> bool:
        return len(ids) >= self.max_tokens or self.is_done(ids)

    def take(self, sample: Sample, ids: Sequence[int], logps: Sequence[float | None] = ()) -> bool:
        """Add another sampler's tokens until the reply is whole, and say whether it is."""
        if not ids:
            raise RuntimeError("The sampler returned no token for a turn.")
        for index, token in enumerate(ids):
            sample.token_ids.append(token)
            sample.logps += [math.nan if logp is None else logp for logp in logps[index : index + 1]]
            if self.ends_with(sample.token_ids):
                return True
        return False


@dataclass(frozen=True)
class Decoder:
    """For models without a `packing_obstacle`."""

    sampler: Sampler
    stop_token_ids: frozenset[int]
    max_new_tokens: int

    def generate(self, model: Any, prompts: Sequence[Sequence[int]]) -> list[Sample]:
        """One sample for each prompt. It ends with a stop token, at the length limit or at the end of the context."""
        context = context_length(model)
        requests = {
            row: Request(
                prompt,
                min(self.max_new_tokens, context - len(prompt)) if context else self.max_new_tokens,
                lambda ids: ids[-1] in self.stop_token_ids,
            )
            for row, prompt in enumerate(prompts)
        }
        return list(Dialogue(model, self.sampler).reply(requests, is_last=True).values())


class Dialogue:
    """Decodes turn after turn, and forwards each token once."""

    def __init__(self, model: Any, sampler: Sampler) -> None:
        self._model, self._sampler = model, sampler
        self._cache: KVCache | None = None
        """Of the earlier turns."""
        self._linears: PreparedLinears | None = None

    def start_over(self) -> None:
        """Forget the turns. The prepared weights stay, so the model must not have changed."""
        self._cache = None

    @torch.no_grad()
    def reply(self, requests: Mapping[int, Request], is_last: bool = False) -> dict[int, Sample]:
        """After the first turn, a row's context must begin with its last context and reply. Absent rows are over."""
        samples = {row: Sample() for row in requests}
        most_tokens = max(request.max_tokens for request in requests.values())
        if self._linears is None and most_tokens >= FEWEST_TOKENS:
            self._linears = PreparedLinears(self._model)
        linears = self._linears.in_use() if self._linears else nullcontext()
        with custom_attention(self._model), without_dropout(self._model), _cast_once(self._model), linears:
            cache: KVCache | GroupCache
            if self._cache is None:
                logits, states, spans = _prefill(self._model, {row: tuple(r.context) for row, r in requests.items()})
                running, steps = list(requests), most_tokens - 1
                if is_last and not states.has_window and (slots := seating(spans, steps)):
                    cache = GroupCache(states, spans, slots, steps)
                else:
                    cache = self._cache = KVCache(states, spans)
            else:
                cache = self._cache
                logits, running = self._catch_up(cache, requests)
            while True:
                unfinished = set()
                drawn = (values.tolist() for values in self._sampler(logits))
                for row, token, logp, entropy in zip(running, *drawn, strict=True):
                    sample, request = samples[row], requests[row]
                    sample.token_ids.append(token)
                    sample.logps.append(logp)
                    sample.entropies.append(entropy)
                    if not request.ends_with(sample.token_ids):
                        unfinished.add(row)
                if not unfinished:
                    return samples
                running = cache.bring_forward(unfinished, keep_others=not is_last)
                logits = self._forward(cache, [samples[row].token_ids[-1:] for row in running])

    def _catch_up(self, cache: KVCache, requests: Mapping[int, Request]) -> tuple[Tensor, list[int]]:
        """Forward what each context has gained, in slices, so that one long observation pads no other row."""
        logits: dict[int, Tensor] = {}
        behind = cache.bring_forward(requests, keep_others=False)
        while behind:
            most = max(PREFILL_TOKENS // len(behind), 1)
            news = [requests[row].context[cache.lengths[row] :][:most] for row in behind]
            logits |= zip(behind, self._forward(cache, news), strict=True)
            unread = {row for row in behind if cache.lengths[row] < len(requests[row].context)}
            behind = cache.bring_forward(unread, keep_others=True)
        return torch.stack([logits[row] for row in cache.rows]), list(cache.rows)

    def _forward(self, cache: KVCache | GroupCache, tokens_by_slot: Sequence[Sequence[int]]) -> Tensor:
        """The logits after each slot's last token."""
        counts = [len(tokens) for tokens in tokens_by_slot]
        positions, attend = cache.extend(counts)
        tokens = [token for tokens in tokens_by_slot for token in tokens]
        input_ids, position_ids = torch.tensor([[tokens], [positions]], device=self._model.device)
        lasts = 0 if len(tokens) == len(counts) else [end - 1 for end in accumulate(counts)]
        inputs = {"input_ids": input_ids, "position_ids": position_ids, "attend": attend}
        return self._model(**inputs, logits_to_keep=lasts, use_cache=False).logits[0]


def _prefill(model: Any, prompts: dict[int, tuple[int, ...]]) -> tuple[Tensor, PromptStates, dict[int, range]]:
    """The first token's logits for each row, the prompts' states, and where each row's prompt lies in those."""
    spans: dict[tuple[int, ...], range] = {}
    batches: list[list[tuple[int, ...]]] = []
    total, batch_end = 0, 0
    for prompt in dict.fromkeys(prompts.values()):
        if total + len(prompt) > batch_end:
            batches.append([])
            batch_end = total + PREFILL_TOKENS
        batches[-1].append(prompt)
        spans[prompt] = range(total, total + len(prompt))
        total += len(prompt)

    states = PromptStates()
    logits = torch.cat([_forward_prompts(model, batch, states) for batch in batches])
    index = {prompt: position for position, prompt in enumerate(spans)}
    by_row = {row: spans[prompt] for row, prompt in prompts.items()}
    return logits[[index[prompt] for prompt in prompts.values()]], states, by_row


def _forward_prompts(model: Any, prompts: list[tuple[int, ...]], states: PromptStates) -> Tensor:
    pack = Pack([(prompt, ()) for prompt in prompts], model.device)

    def attend(call: AttentionCall) -> Tensor:
        states.add(call)
        return pack.attend(call)

    inputs = {**pack.model_inputs(), "attend": attend}
    # A list: under a `device_map`, accelerate would move a tensor to the first layer's device, not the last's.
    last_tokens = [outputs[0] for outputs in pack.outputs]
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
