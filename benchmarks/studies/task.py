"""What a study asks of its task."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass

END = "<eos>"
"""Closes a lesson. A model with another end token gets its own."""


@dataclass(frozen=True)
class Pretraining:
    steps: int
    lessons_per_step: int = 64
    rate: float = 3e-3
    model: str | None = None
    """The pre-trained model to teach, in place of a new small one."""


class Task(ABC):
    tokens: tuple[str, ...]
    """The small model's vocabulary."""
    pretraining: Pretraining
    longest_completion: str
    reward = None
    env = None
    is_pass_computed = False
    """From the right answer's probability, where sampling would take as long as training."""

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
