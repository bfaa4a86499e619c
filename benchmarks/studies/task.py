"""What a study asks of its task."""

import zlib
from abc import ABC, abstractmethod

END = "<eos>"
"""Closes a lesson. A model with another end token gets its own."""


class Task(ABC):
    tokens: tuple[str, ...]
    """The small model's vocabulary."""
    pretraining_steps: int
    longest_completion: str
    reward = None
    env = None

    @abstractmethod
    def draw(self, kind, rng):
        """A problem's row, and the text that tells it from all others."""

    @abstractmethod
    def lesson(self, rng):
        """An example for pre-training, from a training problem."""

    def problem(self, kind, part, rng):
        """Each problem belongs to one part for good, so nothing is ever trained on a validation or test problem."""
        while True:
            row, identity = self.draw(kind, rng)
            if part == {0: "validation", 1: "test"}.get(zlib.crc32(identity.encode()) % 4, "train"):
                return row

    def episode_settings(self, tokenizer):
        return {}

    def trajectory(self, row):
        """A teacher's work on a problem, for RAPO's buffer."""
        raise NotImplementedError(f"{type(self).__name__} has no teacher.")
