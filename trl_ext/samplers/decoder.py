"""Generation without vLLM: each prompt is prefilled once, and finished rows leave the batch."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from trl_ext.models.attention import AttentionCall, custom_attention
from trl_ext.models.dropout import without_dropout
from trl_ext.models.packing import Pack
from trl_ext.samplers.cpu_linear import FEWEST_TOKENS, PreparedLinears
from trl_ext.samplers.kv_cache import KVCache, PromptStates
from trl_ext.samplers.logits_processor import LogitsProcessor
from trl_ext.samplers.protocol import BlockingSampler, Request, Sample
from trl_ext.samplers.shared_prefix_cache import SharedPrefixCache, prefix_slots

# Enough to fill a GPU, while the activations stay small beside the cache.
PREFILL_TOKENS = 4096


class DecoderSampler(BlockingSampler):
    """For models without a `packing_obstacle`. Over a batch's turns, it forwards each token once."""

    def __init__(
        self, model: Any, processor: LogitsProcessor, precision: Callable[[], AbstractContextManager] = nullcontext
    ) -> None:
        """`precision` is entered once for a whole batch, so that autocast keeps its cast weights from turn to turn."""
        super().__init__()
        self._model, self._processor, self._precision = model, processor, precision
        self._batch = ExitStack()
        self._cache: KVCache | None = None
        """Of the earlier turns."""
        self._version: int | None = None
        self._linears: PreparedLinears | None = None

    @override
    def sync(self, version: int) -> None:
        if version != self._version:
            self._version, self._linears = version, None
        self._batch.enter_context(self._precision())

    @override
    def release(self) -> None:
        super().release()
        self._cache = None
        self._batch.close()

    @override
    @torch.no_grad()
    def answer(self, requests: Mapping[int, Request]) -> dict[int, Sample] | None:
        """After the first turn, a row that has no request is over."""
        if not requests:
            return None
        tokens: dict[int, list[int]] = {row: [] for row in requests}
        logps, entropies = ({row: array("f") for row in requests} for _ in range(2))
        most_tokens = max(request.max_tokens for request in requests.values())
        is_last = all(request.is_last for request in requests.values())
        if self._linears is None and most_tokens >= FEWEST_TOKENS:
            self._linears = PreparedLinears(self._model)
        linears = self._linears.in_use() if self._linears else nullcontext()
        with custom_attention(self._model), without_dropout(self._model), _cast_once(self._model), linears:
            cache: KVCache | SharedPrefixCache
            if self._cache is None:
                logits, states, spans = _prefill(self._model, {row: tuple(r.context) for row, r in requests.items()})
                running, steps = list(requests), most_tokens - 1
                if is_last and not states.has_window and (slots := prefix_slots(spans, steps)):
                    cache = SharedPrefixCache(states, spans, slots, steps)
                else:
                    cache = KVCache(states, spans)
                    self._cache = None if is_last else cache
            else:
                cache = self._cache
                logits, running = self._catch_up(cache, requests)
            while True:
                unfinished = set()
                # One transfer from the device a step. Float32 holds any token's id exactly.
                drawn = torch.stack(self._processor(logits)).tolist()
                for row, token, logp, entropy in zip(running, *drawn, strict=True):
                    tokens[row].append(int(token))
                    logps[row].append(logp)
                    entropies[row].append(entropy)
                    if not requests[row].ends_with(tokens[row]):
                        unfinished.add(row)
                if not unfinished:
                    return {
                        row: Sample(ids, np.array(logps[row]), np.array(entropies[row])) for row, ids in tokens.items()
                    }
                running = cache.bring_forward(unfinished, keep_others=not is_last)
                logits = self._forward(cache, [tokens[row][-1:] for row in running])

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

    def _forward(self, cache: KVCache | SharedPrefixCache, tokens_by_slot: Sequence[Sequence[int]]) -> Tensor:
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
    last_tokens = [int(outputs[0]) for outputs in pack.outputs]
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
