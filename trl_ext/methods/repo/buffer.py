"""A queue of completions for each problem, packed into bytes and bounded in total.

When the buffer is full, the problems with the lowest keys leave. Keys are hashes, so the same arbitrary share of the
data stays from epoch to epoch and keeps hitting. Evicting the least recently used would, in a cycle, never hit.
"""

import heapq
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

KEY_BYTES = 16
_HEADER = struct.Struct("<iif")  # tokens, step, reward
_TOKEN = np.dtype([("id", "<i4"), ("logp", "<f4")])  # an untrained token's id is stored as ~id
_QUEUE_OVERHEAD_BYTES = 192  # Python's objects for one key and its queue


@dataclass(frozen=True)
class Entry:
    """One stored completion. Its prompt is not stored, since it is part of the key."""

    step: int
    reward: float
    tokens: bytes

    @classmethod
    def pack(cls, step: int, reward: float, ids: Tensor, action_mask: Tensor, logps: Tensor) -> Self:
        tokens = np.empty(len(ids), _TOKEN)
        tokens["id"], tokens["logp"] = torch.where(action_mask, ids, ~ids).numpy(), logps.numpy()
        return cls(step, reward, tokens.tobytes())

    def unpack(self) -> tuple[Tensor, Tensor, Tensor]:
        """The ids, the action mask and the log-probs."""
        tokens = np.frombuffer(self.tokens, _TOKEN)
        ids = torch.from_numpy(tokens["id"].astype(np.int64))
        return torch.where(ids >= 0, ids, ~ids), ids >= 0, torch.from_numpy(tokens["logp"].astype(np.float32))


class ReplayBuffer:
    def __init__(self, queue_length: int, max_tokens: int) -> None:
        self._queue_length, self._max_bytes = queue_length, max_tokens * _TOKEN.itemsize
        self._queues: dict[bytes, bytes] = {}
        self._keys: list[bytes] = []  # a heap
        self._bytes = 0
        self.has_evicted = False

    def __len__(self) -> int:
        return len(self._queues)

    @property
    def tokens(self) -> int:
        """The room in use. Bookkeeping counts too, so that the bound holds for very short completions."""
        return self._bytes // _TOKEN.itemsize

    def read(self, key: bytes) -> list[Entry]:
        """Oldest first."""
        queue, entries, end = self._queues.get(key, b""), [], 0
        while end < len(queue):
            length, step, reward = _HEADER.unpack_from(queue, end)
            start = end + _HEADER.size
            end = start + length * _TOKEN.itemsize
            entries.append(Entry(step, reward, queue[start:end]))
        return entries

    def append(self, key: bytes, entries: Sequence[Entry]) -> None:
        kept = [*self.read(key), *entries][-self._queue_length :]
        if kept:
            parts = (_HEADER.pack(len(e.tokens) // _TOKEN.itemsize, e.step, e.reward) + e.tokens for e in kept)
            self._store(key, b"".join(parts))

    def _store(self, key: bytes, queue: bytes) -> None:
        if key not in self._queues:
            heapq.heappush(self._keys, key)
            self._bytes += _QUEUE_OVERHEAD_BYTES
        self._bytes += len(queue) - len(self._queues.get(key, b""))
        self._queues[key] = queue
        while self._bytes > self._max_bytes:
            self._bytes -= len(self._queues.pop(heapq.heappop(self._keys))) + _QUEUE_OVERHEAD_BYTES
            self.has_evicted = True

    def state_dict(self) -> dict[str, Tensor]:
        def joined(parts: Sequence[bytes]) -> Tensor:
            return torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))

        queues = list(self._queues.values())
        sizes = torch.tensor([len(queue) for queue in queues], dtype=torch.long)
        return {"keys": joined(list(self._queues)), "sizes": sizes, "queues": joined(queues)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._queues, self._keys, self._bytes = {}, [], 0
        keys, queues, start = state["keys"].numpy().reshape(-1, KEY_BYTES), state["queues"].numpy(), 0
        for key, size in zip(keys, state["sizes"].tolist(), strict=True):
            self._store(key.tobytes(), queues[start : start + size].tobytes())
            start += size
