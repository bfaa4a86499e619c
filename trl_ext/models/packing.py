"""Several prompts and their continuations in one row, with each prompt once and no padding.

    tokens      P P P a a b b b Q Q c
    positions   0 1 2 3 4 3 4 5 0 1 2

A continuation sees its prompt and itself. Attention runs block by block, so no mask spans the pack: short
continuations of one prompt share a block with a small mask, and a long one needs no mask at all. Under a sliding
window, a long one runs in chunks that share one banded mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.models.attention import AttentionCall, additive_mask
from trl_ext.models.transfer import to_device

# Larger blocks mean fewer kernel launches, and more scores computed only to be masked.
BLOCK_TOKENS = 512
_CPU_BLOCK_TOKENS = 128

type Tokens = Sequence[int] | np.ndarray


@dataclass
class _Block:
    lengths: list[int]
    """Of the continuations in it; or of the prompt, when the block is one."""
    prompt: int | None = None
    """The index of the block that holds its prompt."""
    masks: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)

    def mask(self, positions: Sequence[Tensor], window: int | None, like: Tensor) -> Tensor:
        """`[own tokens, keys]`. The keys, `like`, are the last of those at the prompt's and the block's `positions`."""
        if (window, like.device) not in self.masks:
            position = torch.cat(list(positions))[-like.size(2) :].to(like.device)
            prompt_length = len(position) - sum(self.lengths)
            columns = torch.arange(len(position), device=like.device)
            owner = columns - position  # the same throughout a continuation
            query_position = position[prompt_length:, None]
            is_related = (columns < prompt_length) | (owner == owner[prompt_length:, None])
            visible = is_related & (position <= query_position)
            if window is not None:
                visible &= position > query_position - window
            self.masks[window, like.device] = additive_mask(visible, like.dtype)
        return self.masks[window, like.device]


class Pack:
    def __init__(self, sequences: Sequence[tuple[tuple[int, ...], Tokens]], device: torch.device) -> None:
        """Lay out `(prompt, continuation)` pairs. A continuation may be empty."""
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for index, (prompt, _) in enumerate(sequences):
            by_prompt.setdefault(prompt, []).append(index)

        pieces: list[Tokens] = []
        positions: list[np.ndarray] = []
        size = 0
        self.outputs: list[np.ndarray] = [np.empty(0)] * len(sequences)
        """For each pair, where its prompt's last token and then its continuation lie in the pack."""
        self._blocks: list[_Block] = []
        self._bands: dict[tuple[int, torch.device], Tensor] = {}
        for prompt, members in by_prompt.items():
            prompt_block = len(self._blocks)
            self._blocks.append(_Block([len(prompt)]))
            pieces.append(prompt)
            positions.append(np.arange(len(prompt)))
            prompt_end = (size := size + len(prompt)) - 1
            # Each block copies its prompt's keys, so a long prompt keeps large blocks.
            limit = min(BLOCK_TOKENS, max(_CPU_BLOCK_TOKENS, len(prompt))) if device.type == "cpu" else BLOCK_TOKENS
            for index in members:
                continuation = sequences[index][1]
                self.outputs[index] = np.arange(size - 1, size := size + len(continuation))
                self.outputs[index][0] = prompt_end
                if not len(continuation):
                    continue
                pieces.append(continuation)
                positions.append(np.arange(len(prompt), len(prompt) + len(continuation)))
                last = self._blocks[-1]
                if last.prompt is None or sum(last.lengths) + len(continuation) > limit:
                    self._blocks.append(_Block([], prompt_block))
                self._blocks[-1].lengths.append(len(continuation))
        ids_and_positions = np.stack([np.concatenate(pieces, dtype=np.int64), np.concatenate(positions)])
        self._ids, self._positions = to_device(torch.from_numpy(ids_and_positions), device)
        self._sizes = [sum(block.lengths) for block in self._blocks]
        self._block_positions = self._positions.split(self._sizes)

    def model_inputs(self) -> dict[str, object]:
        return {"input_ids": self._ids[None], "position_ids": self._positions[None], "attend": self.attend}

    def attend(self, call: AttentionCall) -> Tensor:
        sizes = self._sizes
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
                mask = block.mask([self._block_positions[i] for i in seen], call.window, like=key)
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
