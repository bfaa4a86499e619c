"""The decoder's keys and values: one slot a sequence, with the sequences being forwarded in the first slots."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trl_ext.models.attention import Attend, AttentionCall, additive_mask
from trl_ext.models.transfer import to_device

# Room is added in steps, so a high length limit costs memory only for the rows that reach it.
GROWTH_COLUMNS = 128


class PromptStates:
    """Collects the keys and values of prompts that are forwarded end to end."""

    def __init__(self) -> None:
        self._layers: dict[int, list[Tensor]] = defaultdict(list)
        self.has_window = False

    def add(self, call: AttentionCall) -> None:
        self._layers[call.layer].append(torch.cat([call.key, call.value]))
        self.has_window |= bool(call.window)

    def in_slots(self, spans: Sequence[range], room: int) -> dict[int, Tensor]:
        """Gives the states up, by layer, as `[key or value, slot, head, column, head size]`, plus `room` columns."""
        starts, ends = torch.tensor([(span[0], span[-1]) for span in spans]).T[:, :, None]
        source = torch.minimum(starts + torch.arange(max(map(len, spans))), ends)
        layers = {}
        while self._layers:
            layer, parts = self._layers.popitem()
            packed = torch.cat(parts, dim=2)
            source = to_device(source, packed.device)
            layers[layer] = F.pad(packed[:, :, source].transpose(1, 2), (0, 0, 0, room)).contiguous()
        return layers


class KVCache:
    def __init__(self, states: PromptStates, spans: dict[int, range]) -> None:
        """Give each row a copy of its prompt, which lies at `spans[row]` in `states`."""
        self.rows = list(spans)
        """By slot."""
        self.lengths = {row: len(span) for row, span in spans.items()}
        self._layers = states.in_slots(list(spans.values()), room=GROWTH_COLUMNS)

    def bring_forward(self, wanted: Collection[int], keep_others: bool) -> list[int]:
        """Move these rows into the first slots, which copies least. Returns them in their new order."""
        count = len(wanted)
        holes = [slot for slot in range(count) if self.rows[slot] not in wanted]
        movers = [slot for slot in range(count, len(self.rows)) if self.rows[slot] in wanted]
        if holes:
            moves = [holes + movers, movers + holes] if keep_others else [holes, movers]
            width = max(self.lengths[self.rows[slot]] for slot in moves[1])
            to, source = to_device(torch.tensor(moves), next(iter(self._layers.values())).device)
            for states in self._layers.values():
                used = states[:, :, :, :width]
                used[:, to.to(used.device)] = used[:, source.to(used.device)]
        for hole, mover in zip(holes, movers, strict=True):
            self.rows[hole], self.rows[mover] = self.rows[mover], self.rows[hole]
        if not keep_others:
            del self.rows[count:]
        return self.rows[:count]

    def extend(self, counts: Sequence[int]) -> tuple[list[int], Attend]:
        """Positions and attention for a pass that adds this many tokens to each of the first slots, end to end."""
        spans = []
        for row, count in zip(self.rows, counts, strict=False):
            spans.append(range(self.lengths[row], self.lengths[row] + count))
            self.lengths[row] += count
        extension = _Extension(self._layers, spans)
        for layer, states in self._layers.items():
            if (lacking := extension.end - states.size(3)) > 0:
                room = (0, 0, 0, lacking + GROWTH_COLUMNS)
                self._layers[layer] = F.pad(states[:, : len(self.rows)], room).contiguous()
        return extension.positions, extension.attend


class _Extension:
    """One pass's attention. `spans` has the columns that each slot writes."""

    def __init__(self, layers: dict[int, Tensor], spans: list[range]) -> None:
        self._layers, self._spans = layers, spans
        self.positions = [column for span in spans for column in span]
        self.end = max(span.stop for span in spans)
        self._start, self._width = min(span.start for span in spans), max(map(len, spans))
        self._indices: dict[torch.device, Tensor] = {}
        self._masks: dict[tuple[torch.device, int | None], Tensor | None] = {}

    def attend(self, call: AttentionCall) -> Tensor:
        states, count = self._layers[call.layer], len(self._spans)
        slots, columns, offsets = self._indices_on(states.device)
        states[:, slots, :, columns] = torch.cat([call.key, call.value]).permute(2, 0, 1, 3)
        first = max(self._start + 1 - call.window, 0) if call.window else 0
        keys, values = states[:, :count, :, first : self.end]

        query = call.query[0].transpose(0, 1)
        heads, size = query.shape[1:]
        if self._width > 1:
            padded = query.new_zeros(count, heads, self._width, size)
            padded[slots, :, offsets] = query
            query = padded
        # Heads that share a key become several queries of one head, so the cache is read once and never repeated.
        query = query.reshape(count, keys.size(1), -1, size)
        mask = self._mask(first, call.window, like=query)
        output = F.scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=call.scale)
        output = output.reshape(count, heads, self._width, size)
        return (output[slots, :, offsets] if self._width > 1 else output[:, :, 0])[None]

    def _indices_on(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            indices = [(slot, at, at - span.start) for slot, span in enumerate(self._spans) for at in span]
            self._indices[device] = to_device(torch.tensor(indices).T.contiguous(), device)
        return self._indices[device]

    def _mask(self, first: int, window: int | None, like: Tensor) -> Tensor | None:
        key = like.device, window
        if key not in self._masks and self._start + 1 < self.end:
            starts, lasts = to_device(torch.tensor([(s[0], s[-1]) for s in self._spans]), like.device).T[:, :, None]
            queries = torch.minimum(starts + torch.arange(self._width, device=like.device), lasts)
            queries = queries.repeat(1, like.size(2) // self._width) if self._width > 1 else queries
            queries, columns = queries[:, None, :, None], torch.arange(first, self.end, device=like.device)
            visible = columns <= queries
            if window:
                visible &= columns > queries - window
            self._masks[key] = additive_mask(visible, like.dtype)
        return self._masks.get(key)
