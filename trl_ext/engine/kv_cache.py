"""The decoder's keys and values: one row a sequence, right-aligned so that every row writes the same column."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.engine.attention import AttentionCall, additive_mask

# Room is added in steps, so a high length limit costs memory only for the rows that reach it.
GROWTH_COLUMNS = 128


class PromptStates:
    """Collects the keys and values of prompts that are forwarded end to end."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = defaultdict(list)

    def add(self, call: AttentionCall) -> None:
        self.layers[call.layer].append(torch.cat([call.key, call.value]))


class KVCache:
    def __init__(self, states: PromptStates, prompt_ends: Sequence[int], prompt_lengths: Sequence[int]) -> None:
        """Give each row a copy of its prompt, whose last token is at `prompt_ends[row]` in `states`."""
        self.rows, self.length = len(prompt_ends), max(prompt_lengths)
        self._padding = self.length - torch.tensor(prompt_lengths)
        self._masks: dict[torch.device, Tensor | None] = {}
        source = (torch.tensor(prompt_ends)[:, None] + torch.arange(1 - self.length, 1)).clamp(min=0)
        self._layers: dict[int, Tensor] = {}  # [key or value, row, head, column, head size]
        while states.layers:
            layer, parts = states.layers.popitem()
            packed = torch.cat(parts, dim=2)
            self._layers[layer] = packed[:, :, source.to(packed.device)].transpose(1, 2)

    def advance(self) -> None:
        """Open the column that the next forward pass writes."""
        self.length += 1
        for layer, states in self._layers.items():
            if states.size(3) < self.length:
                self._layers[layer] = F.pad(states[:, : self.rows], (0, 0, 0, GROWTH_COLUMNS)).contiguous()
        self._masks.clear()

    def drop(self, finished: Sequence[bool]) -> list[int]:
        """Fill the finished rows' places from the end, which copies least. Returns the rows' former indices."""
        remaining = self.rows - sum(finished)
        holes = [row for row in range(remaining) if finished[row]]
        movers = [row for row in range(remaining, self.rows) if not finished[row]]
        order = list(range(remaining))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        if holes:
            device = next(iter(self._layers.values())).device
            to, source = torch.tensor([holes, movers], device=device)
            for states in self._layers.values():
                used = states[:, :, :, : self.length]
                used[:, to.to(used.device)] = used[:, source.to(used.device)]
        self.rows, self._padding = remaining, self._padding[order]
        return order

    def attend(self, call: AttentionCall) -> Tensor:
        """Attention for one new token a row. The rows lie along the token axis of `call`."""
        first = max(self.length - call.window, 0) if call.window else 0
        keys, values = self._layers[call.layer][:, : self.rows, :, first : self.length]
        keys[:, :, -1] = call.key[0].transpose(0, 1)
        values[:, :, -1] = call.value[0].transpose(0, 1)
        # Heads that share a key become several queries of one head, so the cache is read once and never repeated.
        query = call.query[0].transpose(0, 1).unflatten(1, (keys.size(1), -1))
        mask = self._mask(like=query)
        if mask is not None and first:
            mask = mask[..., first:].contiguous()
        output = F.scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=call.scale)
        return output.flatten(1, 2)[None]

    def _mask(self, like: Tensor) -> Tensor | None:
        if like.device not in self._masks:
            self._masks[like.device] = None
            if self._padding.any():
                visible = torch.arange(self.length, device=like.device) >= self._padding.to(like.device)[:, None]
                self._masks[like.device] = additive_mask(visible[:, None, None], like.dtype)
        return self._masks[like.device]
