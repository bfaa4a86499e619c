"""The decoder's keys and values for one turn, where rows with one prompt share a slot and so one copy of it.

    columns   P P P . a b c a b c a b c

Each step adds a column for every lane of the slot. A row sees the prompt and its own lane's columns.
"""

from collections.abc import Collection, Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.models.attention import Attend, AttentionCall, additive_mask
from trl_ext.models.transfer import to_device
from trl_ext.samplers.kv_cache import PromptStates

# A row's query is scored against its neighbours' columns too, only to be masked.
MOST_ROWS_IN_A_SLOT = 8
LARGEST_SIZE = 0.5
"""Beside a cache with a slot for each row. Above it, the masked scores cost more than the shared prompt saves."""


def prefix_slots(spans: dict[int, range], steps: int) -> list[list[int]] | None:
    """The rows of each slot, or `None` if sharing would not pay."""
    by_prompt: dict[range, list[int]] = {}
    for row, span in spans.items():
        by_prompt.setdefault(span, []).append(row)
    slots = [list(slot) for rows in by_prompt.values() for slot in batched(rows, MOST_ROWS_IN_A_SLOT, strict=False)]
    longest, lanes = max(map(len, by_prompt)), max(map(len, slots))
    return slots if len(slots) * (longest + lanes * steps) <= LARGEST_SIZE * len(spans) * (longest + steps) else None


class SharedPrefixCache:
    """For models without a sliding window."""

    def __init__(self, states: PromptStates, spans: dict[int, range], slots: list[list[int]], steps: int) -> None:
        prompts = [spans[rows[0]] for rows in slots]
        self._lengths = {row: len(span) for row, span in spans.items()}
        self._running = list(spans)
        self._steps, self._end = steps, max(map(len, prompts))
        self._in_prompt = torch.arange(self._end) < torch.tensor([len(prompt) for prompt in prompts])[:, None]
        self._lane(slots)
        self._layers = states.in_slots(prompts, room=self._lanes * steps)

    def _lane(self, slots: Collection[list[int]]) -> None:
        self._places = {row: (slot, lane) for slot, rows in enumerate(slots) for lane, row in enumerate(rows)}
        self._lanes = max(map(len, slots))
        self._masks: dict[torch.device, Tensor] = {}

    def bring_forward(self, wanted: Collection[int], keep_others: bool) -> list[int]:
        self._running = [row for row in self._running if row in wanted]
        by_slot: dict[int, list[int]] = {}
        for row in self._running:
            by_slot.setdefault(self._places[row][0], []).append(row)
        lanes = max(map(len, by_slot.values()))
        if 3 * len(by_slot) * lanes <= 2 * len(self._in_prompt) * self._lanes:
            self._shrink(by_slot, lanes)
        return self._running

    def _shrink(self, by_slot: dict[int, list[int]], lanes: int) -> None:
        """Drop empty slots and lanes, or the last rows would be scored against every finished one."""
        width, count, slots = self._in_prompt.size(1), len(by_slot), torch.tensor(list(by_slot))
        held = torch.tensor([[self._places[row][1] for row in (rows * lanes)[:lanes]] for rows in by_slot.values()])
        own = width + torch.arange(self._steps)[:, None] * self._lanes + held[:, None]
        columns = torch.cat([torch.arange(width).expand(count, -1), own.flatten(1)], dim=1)
        for layer, states in self._layers.items():
            kept = states[:, to_device(slots[:, None], states.device), :, to_device(columns, states.device)]
            self._layers[layer] = kept.permute(2, 0, 3, 1, 4).contiguous()
        self._in_prompt, self._end = self._in_prompt[slots], width + (self._end - width) // self._lanes * lanes
        self._lane(by_slot.values())

    def extend(self, counts: Sequence[int]) -> tuple[list[int], Attend]:
        """Positions and attention for a pass that adds one token to each running row."""
        positions = [self._lengths[row] for row in self._running]
        for row in self._running:
            self._lengths[row] += 1
        start, self._end = self._end, self._end + self._lanes
        places = [self._places[row] for row in self._running]
        indices: dict[torch.device, Tensor] = {}

        def attend(call: AttentionCall) -> Tensor:
            states = self._layers[call.layer][:, :, :, : self._end]
            if states.device not in indices:
                indices[states.device] = to_device(torch.tensor(places).T.contiguous(), states.device)
            slots, lanes = indices[states.device]
            states[:, :, :, start:][:, slots, :, lanes] = torch.cat([call.key, call.value]).permute(2, 0, 1, 3)

            _, count, key_heads, _, size = states.shape
            by_lane = call.query.new_zeros(count, call.query.size(1), self._lanes, size)
            by_lane[slots, :, lanes] = call.query[0].transpose(0, 1)
            query = by_lane.view(count, key_heads, -1, size)  # as in `KVCache`, heads that share a key are its queries
            mask = self._mask(like=query)[..., : self._end]
            output = F.scaled_dot_product_attention(query, states[0], states[1], attn_mask=mask, scale=call.scale)
            return output.reshape(by_lane.shape)[slots, :, lanes][None]

        return positions, attend

    def _mask(self, like: Tensor) -> Tensor:
        if like.device not in self._masks:
            in_prompt = self._in_prompt[:, None].expand(-1, self._lanes, -1)
            own = torch.eye(self._lanes, dtype=torch.bool).repeat(len(in_prompt), 1, self._steps)
            visible = to_device(torch.cat([in_prompt, own], dim=2), like.device)
            visible = visible.repeat(1, like.size(2) // self._lanes, 1)
            self._masks[like.device] = additive_mask(visible[:, None], like.dtype)
        return self._masks[like.device]
