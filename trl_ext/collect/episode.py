"""The record of one episode. A problem that takes a single reply is an episode of one turn."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trl_ext.samplers.protocol import Sample

type Messages = list[dict[str, Any]]


@dataclass
class Turn:
    start: int
    """Where its sampled tokens begin in the episode's tokens."""
    sample: Sample
    prefill: str
    reply: str
    reward: float = 0.0
    observation: str = ""
    info: Mapping[str, Any] = field(default_factory=dict)
    insertion: str = ""
    """What a plugin put after the observation. The environment and the reward functions never see it."""
    inserted: range = range(0)
    """Where that lies in the episode's tokens."""

    @property
    def end(self) -> int:
        return self.start + len(self.sample.token_ids)


@dataclass(eq=False)
class Episode:
    row: dict[str, Any]
    """The dataset's. Once an environment has opened the episode, `prompt` is that opening."""
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    """What its environment is reset with."""
    member: int = 0
    """Its place in its group."""
    opening: Messages = field(default_factory=list)
    first_info: Mapping[str, Any] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    """The model's whole context."""
    prompt_length: int = 0
    turns: list[Turn] = field(default_factory=list)
    name: str | None = None
    is_inline: bool = False
    """Whether observations are written into one long reply, and not as messages."""
    stops: tuple[str, ...] = ()
    prefill: str = ""
    """Of the next reply."""
    is_over: bool = False
    overflowed: bool = False
    was_cut: bool = False
    """Whether any observation was."""
    failure: str | None = None
    stops_run: type[Exception] | None = None
    """The error to raise, if the failure would recur."""

    @property
    def reward(self) -> float | None:
        return None if self.failure else math.fsum(turn.reward for turn in self.turns)

    @property
    def info(self) -> dict[str, Any]:
        """Each key's latest value."""
        infos = [self.first_info, *(turn.info for turn in self.turns)]
        return {key: value for info in infos for key, value in info.items()}

    @property
    def messages(self) -> Messages:
        """Those after the opening, up to the last reply."""
        role = "tool" if self.is_inline else "user"
        pairs = [(("assistant", turn.prefill + turn.reply), (role, turn.observation)) for turn in self.turns]
        said = [message for pair in pairs for message in pair][:-1] or [("assistant", "")]
        return [{"role": role, "content": content} for role, content in said]

    @property
    def question(self) -> str:
        return self.opening[-1]["content"]

    @property
    def steps(self) -> list[str]:
        """The text of each turn with its observation, and of each insertion."""
        gap = "" if self.is_inline else "\n"
        pairs = [(f"{t.prefill}{t.reply}{gap}{t.observation}", t.insertion) for t in self.turns]
        return [text for pair in pairs for text in pair if text]

    @property
    def completion_ids(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def inserted_mask(self) -> np.ndarray:
        """After the prompt."""
        mask = np.zeros(len(self.tokens), dtype=bool)
        for turn in [] if self.failure else self.turns:
            mask[turn.inserted.start : turn.inserted.stop] = True
        return mask[self.prompt_length :]

    def per_token(self, of_turn: Callable[[Turn], Any], dtype: type = np.float32) -> np.ndarray:
        """After the prompt: `of_turn(turn)` over each turn's sampled tokens, and 0 on all others."""
        values: np.ndarray = np.zeros(len(self.tokens) - self.prompt_length, dtype)
        for turn in [] if self.failure else self.turns:
            values[turn.start - self.prompt_length : turn.end - self.prompt_length] = of_turn(turn)
        return values

    def add_turn(self, sample: Sample, reply: str = "") -> None:
        self.turns.append(Turn(len(self.tokens), sample, self.prefill, reply))
        self.tokens += sample.token_ids
