"""RAPO's step buffer (Zhang et al. 2026, arXiv 2603.03078): steps, found by the history that led to them.

Unlike the authors' code, it makes keys and queries with one function and keeps the encoder's own pooling, which is
the mean for MiniLM.
"""

import hashlib
import math
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
import torch

from trl_ext.errors import InputError, require_count, require_flag, require_number
from trl_ext.methods.rapo.buffer_files import Folder, StepEntry, read_files, require_vacant, write_files
from trl_ext.tools.encoder import DEFAULT_ENCODER, Device, Encoder
from trl_ext.tools.nearest import nearest
from trl_ext.tools.trajectory import Trajectory

# These three are part of the stored format: buffers already written depend on them.
KEY_CHARACTERS = 1300
KEY_TOKENS = 512
_PROBE = ("Which river flows through Vienna?", "<python>print(17 * 23)</python> <result>\n391\n</result>")

_PROBE_TOLERANCE = 0.01  # between unit vectors; leaves room for another device's rounding
_BATCH = 2048

type History = tuple[str, Sequence[str]]
"""A question, and the steps taken so far."""


def history_key(question: str, steps: Sequence[str]) -> str:
    """The text that is embedded, for stored keys and for queries alike."""
    return "\n".join(part.strip() for part in (question, *steps))[-KEY_CHARACTERS:]


def best_of(trajectories: Iterable[Trajectory], keep: int) -> list[Trajectory]:
    """The `keep` best of each question, the best first. Ties keep their order, and those without a reward come last."""
    require_count("keep", keep)
    groups: dict[int, list[Trajectory]] = {}
    for trajectory in trajectories:
        groups.setdefault(_question_id(trajectory.question), []).append(trajectory)
    return [best for group in groups.values() for best in sorted(group, key=lambda t: -_merit(t.reward))[:keep]]


def write_buffer(
    trajectories: Sequence[Trajectory], folder: Folder, encoder: str = DEFAULT_ENCODER, device: Device = None
) -> None:
    """Stores one entry a step. A folder that already holds a buffer is refused."""
    if not any(step.strip() for trajectory in trajectories for step in trajectory.steps):
        raise InputError("There are no steps to store, so the step buffer would be empty. Check the trajectories.")
    require_vacant(folder)
    encode = Encoder(encoder, device, KEY_TOKENS)
    write_files(folder, _full_name(encoder), probe(encode), _batches(trajectories, encode))


def probe(encode: Encoder) -> np.ndarray:
    """The vectors by which a buffer recognises its encoder."""
    return encode(_PROBE).cpu().numpy()


class StepBuffer:
    """A stored buffer, opened for retrieval.

    Args:
        folder: As given to `write_buffer`.
        encoder: Must be the one that built the buffer, which is the default. It may name the new place of an
            encoder's folder that has moved.
        device: Where to encode and compare. By default, a GPU if there is one.
    """

    def __init__(self, folder: Folder, encoder: str | None = None, device: Device = None) -> None:
        self._stored = stored = read_files(folder)
        self.fingerprint = stored.fingerprint
        self.encoder = stored.encoder if encoder is None else _full_name(encoder)
        built = f"The step buffer in {folder} was built with the encoder {stored.encoder}"
        if os.path.isabs(stored.encoder) and not os.path.isdir(stored.encoder):
            if not os.path.isdir(self.encoder):
                raise InputError(f"{built}, which is not there. Set the encoder to that folder's new place.")
        elif self.encoder != stored.encoder:
            raise InputError(f"{built}, not {encoder}. Leave the encoder unset, or build the buffer again.")
        self._encode = Encoder(self.encoder, device, KEY_TOKENS)
        now = probe(self._encode)
        if now.shape != stored.probe.shape or not np.linalg.norm(now - stored.probe, axis=1).max() < _PROBE_TOLERANCE:
            raise InputError(f"{built}, and {self.encoder} now gives other vectors. Build the buffer again.")
        self._keys = torch.from_numpy(stored.keys)
        self._excluded = np.zeros(len(self._keys), bool)
        self._rewarded = not np.isnan(stored.entries["reward"]).all()

    def __len__(self) -> int:
        return len(self._keys)

    def retrieve(
        self,
        histories: Sequence[History],
        *,
        top_k: int = 1,
        min_reward: float | None = None,
        same_question: bool = False,
        final_steps: bool = True,
    ) -> list[str | None]:
        """For each history, the step stored under the nearest key, or `None`. With no histories, it checks settings.

        Args:
            top_k: Take the step with the highest reward among this many nearest, and the nearest on ties.
            min_reward: Give `None` where the chosen step's reward is below this, or unknown.
            same_question: Search only the steps of the history's own question.
            final_steps: If false, give `None` where the chosen step ends its trajectory, and so holds the answer.
        """
        require_count("top_k", top_k)
        require_flag("same_question", same_question)
        require_flag("final_steps", final_steps)
        if min_reward is not None:
            require_number("min_reward", min_reward)
        if (top_k > 1 or min_reward is not None) and not self._rewarded:
            raise InputError("`top_k` and `min_reward` choose by reward, but the step buffer has none. Unset them.")
        if not histories:
            return []

        queries = self._encode([history_key(*history) for history in histories])
        rewards = self._stored.entries["reward"]
        steps: list[str | None] = [None] * len(histories)
        for asking, among in self._candidates(histories, same_question):
            for index, rows in zip(asking, nearest(self._keys, queries[asking], top_k, among), strict=True):
                row = max(rows, key=lambda row: _merit(rewards[row]), default=None)
                if row is not None and (min_reward is None or rewards[row] >= min_reward):
                    steps[index] = self._step(row, final_steps)
        return steps

    def at_random(self, rng: random.Random, final_steps: bool = True) -> str | None:
        rows = np.flatnonzero(~self._excluded)
        return self._step(int(rows[rng.randrange(len(rows))]), final_steps) if len(rows) else None

    def exclude(self, questions: Iterable[str]) -> int:
        """Never retrieve these questions' steps. Returns how many steps that is."""
        self._excluded = np.isin(self._stored.entries["question"], [_question_id(question) for question in questions])
        return int(self._excluded.sum())

    def _step(self, row: int, final_steps: bool) -> str | None:
        """No other step takes a final one's place: the next nearest belongs to another point in an episode."""
        return self._stored.step(row) if final_steps or not self._stored.entries["final"][row] else None

    def _candidates(
        self, histories: Sequence[History], same_question: bool
    ) -> Iterator[tuple[list[int], torch.Tensor | None]]:
        """Groups of histories, each with the rows that it may take, or `None` for all."""
        entries, allowed = self._stored.entries, ~self._excluded
        if not same_question:
            among = None if allowed.all() else torch.from_numpy(np.flatnonzero(allowed))
            yield list(range(len(histories))), among
            return
        asked = np.array([_question_id(question) for question, _ in histories])
        rows = np.flatnonzero(np.isin(entries["question"], asked) & allowed)
        questions = entries["question"][rows]
        for question in np.unique(asked):
            yield np.flatnonzero(asked == question).tolist(), torch.from_numpy(rows[questions == question])


def _batches(trajectories: Iterable[Trajectory], encode: Encoder) -> Iterator[tuple[np.ndarray, Sequence[StepEntry]]]:
    pairs = (
        (
            history_key(t.question, t.steps[:i]),
            StepEntry(step, _question_id(t.question), t.reward, i == len(t.steps) - 1),
        )
        for t in trajectories
        for i, step in enumerate(t.steps)
    )
    for batch in batched(pairs, _BATCH, strict=False):
        keys, entries = zip(*batch, strict=True)
        yield encode(keys).cpu().numpy(), entries


def _question_id(question: str) -> int:
    digest = hashlib.sha256(" ".join(question.split()).encode(errors="replace")).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _merit(reward: float | None) -> float:
    return -math.inf if reward is None or math.isnan(reward) else reward


def _full_name(encoder: str) -> str:
    """A folder's absolute path, so that a run may start anywhere. A Hub name stays as it is."""
    path = os.path.expanduser(encoder)
    return os.path.realpath(path) if os.path.isdir(path) else path
