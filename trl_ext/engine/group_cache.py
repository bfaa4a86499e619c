"""The decoder's keys and values for one turn, where rows with one prompt share a slot and so one copy of it.

    columns   P P P . a b c a b c a b c

Each step adds a column for every seat of the slot. A row sees the prompt and its own seat's columns.
"""

from collections.abc import Collection, Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.engine.attention import Attend, AttentionCall, additive_mask
from trl_ext.engine.kv_cache import PromptStates

# A row's query is scored against its neighbours' columns too, only to be masked.
MOST_SEATS = 8
LARGEST_SIZE = 0.5
"""Beside a cache with a slot for each row. Above it, the masked scores cost more than the shared prompt saves."""


def seating(spans: dict[int, range], steps: int) -> list[list[int]] | None:
    """The rows of each slot, or `None` if sharing would not pay."""
    by_prompt: dict[range, list[int]] = {}
    for row, span in spans.items():
        by_prompt.setdefault(span, []).append(row)
    slots = [list(slot) for rows in by_prompt.values() for slot in batched(rows, MOST_SEATS, strict=False)]
    longest, seats = max(map(len, by_prompt)), max(map(len, slots))
    return slots if len(slots) * (longest + seats * steps) <= LARGEST_SIZE * len(spans) * (longest + steps) else None


class GroupCache:
    """For models without a sliding window."""

    def __init__(self, states: PromptStates, spans: dict[int, range], slots: list[list[int]], steps: int) -> None:
        prompts = [spans[rows[0]] for rows in slots]
        self._lengths = {row: len(span) for row, span in spans.items()}
        self._running = list(spans)
        self._steps, self._end = steps, max(map(len, prompts))
        self._in_prompt = torch.arange(self._end) < torch.tensor([len(prompt) for prompt in prompts])[:, None]
        self._seat(slots)
        self._layers = states.in_slots(prompts, room=self._seats * steps)

    def _seat(self, slots: Collection[list[int]]) -> None:
        self._places = {row: (slot, seat) for slot, rows in enumerate(slots) for seat, row in enumerate(rows)}
        self._seats = max(map(len, slots))
        self._masks: dict[torch.device, Tensor] = {}

    def bring_forward(self, wanted: Collection[int], keep_others: bool) -> list[int]:
        self._running = [row for row in self._running if row in wanted]
        by_slot: dict[int, list[int]] = {}
        for row in self._running:
            by_slot.setdefault(self._places[row][0], []).append(row)
        seats = max(map(len, by_slot.values()))
        if 3 * len(by_slot) * seats <= 2 * len(self._in_prompt) * self._seats:
            self._shrink(by_slot, seats)
        return self._running

    def _shrink(self, by_slot: dict[int, list[int]], seats: int) -> None:
        """Drop empty slots and seats, or the last rows would be scored against every finished one."""
        width, count, slots = self._in_prompt.size(1), len(by_slot), torch.tensor(list(by_slot))
        held = torch.tensor([[self._places[row][1] for row in (rows * seats)[:seats]] for rows in by_slot.values()])
        own = width + torch.arange(self._steps)[:, None] * self._seats + held[:, None]
        columns = torch.cat([torch.arange(width).expand(count, -1), own.flatten(1)], dim=1)
        for layer, states in self._layers.items():
            kept = states[:, slots[:, None].to(states.device), :, columns.to(states.device)]
            self._layers[layer] = kept.permute(2, 0, 3, 1, 4).contiguous()
        self._in_prompt, self._end = self._in_prompt[slots], width + (self._end - width) // self._seats * seats
        self._seat(by_slot.values())

    def extend(self, counts: Sequence[int]) -> tuple[list[int], Attend]:
        """Positions and attention for a pass that adds one token to each running row."""
        positions = [self._lengths[row] for row in self._running]
        for row in self._running:
            self._lengths[row] += 1
        start, self._end = self._end, self._end + self._seats
        places = [self._places[row] for row in self._running]
        indices: dict[torch.device, Tensor] = {}

        def attend(call: AttentionCall) -> Tensor:
            states = self._layers[call.layer][:, :, :, : self._end]
            if states.device not in indices:
                indices[states.device] = torch.tensor(places, device=states.device).T.contiguous()
            slots, seats = indices[states.device]
            states[:, :, :, start:][:, slots, :, seats] = torch.cat([call.key, call.value]).permute(2, 0, 1, 3)

            _, count, key_heads, _, size = states.shape
            seated = call.query.new_zeros(count, call.query.size(1), self._seats, size)
            seated[slots, :, seats] = call.query[0].transpose(0, 1)
            query = seated.view(count, key_heads, -1, size)  # as in `KVCache`, heads that share a key are its queries
            mask = self._mask(like=query)[..., : self._end]
            output = F.scaled_dot_product_attention(query, states[0], states[1], attn_mask=mask, scale=call.scale)
            return output.reshape(seated.shape)[slots, :, seats][None]

        return positions, attend

    def _mask(self, like: Tensor) -> Tensor:
        if like.device not in self._masks:
            in_prompt = self._in_prompt[:, None].expand(-1, self._seats, -1)
            own = torch.eye(self._seats, dtype=torch.bool).repeat(len(in_prompt), 1, self._steps)
            visible = torch.cat([in_prompt, own], dim=2).to(like.device).repeat(1, like.size(2) // self._seats, 1)
            self._masks[like.device] = additive_mask(visible[:, None], like.dtype)
        return self._masks[like.device]
