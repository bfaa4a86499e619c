"""Several prompts and their continuations in one row, with each prompt once and no padding.

    tokens      P P P a a b b b Q Q c
    positions   0 1 2 3 4 3 4 5 0 1 2

A continuation sees its prompt and itself. Attention runs block by block, so no mask spans the pack: short
continuations of one prompt share a block with a small mask, and a long one needs no mask at all. Under a sliding
window, a long one runs in chunks that share one banded mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.engine.attention import AttentionCall, additive_mask

# Larger blocks mean fewer kernel launches, and more scores computed only to be masked.
BLOCK_TOKENS = 512
_CPU_BLOCK_TOKENS = 128


@dataclass
class _Block:
    lengths: list[int]
    """Of the continuations in it; or of the prompt, when the block is one."""
    prompt: int | None = None
    """The index of the block that holds its prompt."""
    masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)

    def mask(self, prompt_length: int, window: int | None, like: Tensor) -> Tensor:
        """`[own tokens, prompt tokens + own tokens]`."""
        if (window, like.device) not in self.masks:
            lengths = torch.tensor([prompt_length, *self.lengths])
            owner = torch.arange(len(lengths)).repeat_interleave(lengths).to(like.device)
            own_positions = [torch.arange(prompt_length, prompt_length + length) for length in self.lengths]
            position = torch.cat([torch.arange(prompt_length), *own_positions]).to(like.device)
            query_position = position[prompt_length:, None]
            visible = ((owner == 0) | (owner == owner[prompt_length:, None])) & (position <= query_position)
            if window is not None:
                visible &= position > query_position - window
            self.masks[window, like.device] = additive_mask(visible, like.dtype)
        return self.masks[window, like.device]


class Pack:
    def __init__(self, sequences: Sequence[tuple[tuple[int, ...], Sequence[int]]], device: torch.device) -> None:
        """Lay out `(prompt, continuation)` pairs. A continuation may be empty."""
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for index, (prompt, _) in enumerate(sequences):
            by_prompt.setdefault(prompt, []).append(index)

        self._device = device
        self.input_ids: list[int] = []
        self.position_ids: list[int] = []
        self.outputs: list[list[int]] = [[] for _ in sequences]
        """For each pair, where its prompt's last token and then its continuation lie in the pack."""
        self._blocks: list[_Block] = []
        self._bands: dict[tuple[int, torch.device], Tensor] = {}
        for prompt, members in by_prompt.items():
            prompt_block = len(self._blocks)
            self._blocks.append(_Block([len(prompt)]))
            prompt_end = self._append(prompt, first_position=0)[-1]
            # Each block copies its prompt's keys, so a long prompt keeps large blocks.
            limit = min(BLOCK_TOKENS, max(_CPU_BLOCK_TOKENS, len(prompt))) if device.type == "cpu" else BLOCK_TOKENS
            for index in members:
                continuation = sequences[index][1]
                self.outputs[index] = [prompt_end, *self._append(continuation, first_position=len(prompt))]
                if not continuation:
                    continue
                last = self._blocks[-1]
                if last.prompt is None or sum(last.lengths) + len(continuation) > limit:
                    self._blocks.append(_Block([], prompt_block))
                self._blocks[-1].lengths.append(len(continuation))

    def _append(self, tokens: Sequence[int], first_position: int) -> range:
        self.input_ids += tokens
        self.position_ids += range(first_position, first_position + len(tokens))
        return range(len(self.input_ids) - len(tokens), len(self.input_ids))

    def model_inputs(self) -> dict[str, object]:
        return {
            "input_ids": torch.tensor([self.input_ids], device=self._device),
            "position_ids": torch.tensor([self.position_ids], device=self._device),
            "attend": self.attend,
        }

    def attend(self, call: AttentionCall) -> Tensor:
        sizes = [sum(block.lengths) for block in self._blocks]
        # Not every fused kernel takes shared key heads, and the fallback needs quadratic memory.
        repeats = call.query.size(1) // call.key.size(1)
        queries = call.query.split(sizes, dim=2)
        keys, values = (x.repeat_interleave(repeats, dim=1).split(sizes, dim=2) for x in (call.key, call.value))

        outputs = []
        for index, block in enumerate(self._blocks):
            seen = [index] if block.prompt is None else [block.prompt, index]
            reach = slice(1 - call.window - sizes[index] if call.window else 0, None)
            key, value = (torch.cat([parts[i] for i in seen], dim=2)[:, :, reach] for parts in (keys, values))
            if block.prompt is None or sizes[index] > BLOCK_TOKENS:
                # One plain sequence. Repeating the prompt's queries makes it square, as the causal kernels need.
                query = torch.cat([queries[i] for i in seen], dim=2)[:, :, reach]
                output = self._attend_causally(call, query, key, value)
            else:
                mask = block.mask(key.size(2) - sizes[index], call.window, like=key)
                output = _sdpa(call, queries[index], key, value, mask)
            outputs.append(output[:, :, -sizes[index] :].transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _attend_causally(self, call: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        window, length = call.window, query.size(2)
        if not window or length <= window:
            return _sdpa(call, query, key, value)
        head = _sdpa(call, query[:, :, :window], key[:, :, :window], value[:, :, :window])
        chunk = min(BLOCK_TOKENS, length - window)

        def chunks(x: Tensor, history: int) -> Tensor:
            """The tokens after the first window, as overlapping views: `[chunks, heads, history + chunk, size]`."""
            padded = F.pad(x[0, :, window - history :], (0, 0, 0, (window - length) % chunk))
            return padded.unfold(1, history + chunk, chunk).permute(1, 0, 3, 2)

        if (window, key.device) not in self._bands:
            visible = torch.ones(BLOCK_TOKENS, window - 1 + BLOCK_TOKENS, dtype=torch.bool, device=key.device)
            self._bands[window, key.device] = additive_mask(visible.triu().tril(window - 1), key.dtype)
        band = self._bands[window, key.device][:chunk, : window - 1 + chunk]
        tail = _sdpa(call, chunks(query, 0), chunks(key, window - 1), chunks(value, window - 1), band)
        return torch.cat([head, tail.transpose(0, 1).flatten(1, 2)[None, :, : length - window]], dim=2)


def _sdpa(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, dropout_p=call.dropout, scale=call.scale
    )
