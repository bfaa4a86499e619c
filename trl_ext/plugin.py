"""The public protocol by which a method joins the trainer."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from trl_ext.rollout import Group, Problem, Rollout


@dataclass(frozen=True)
class Run:
    """What the trainer lends its plugins."""

    args: Any
    """The trainer's `GRPOConfig`."""
    tokenizer: Any
    stop_token_ids: tuple[int, ...]
    """Every token that ends a completion, the one that should close a supplied reply first."""
    context_length: int | None
    samples_per_group: int
    """`num_generations`, less one if a plugin proposes rows."""
    dataset: Any
    """The training set, or `None` if an environment draws a new state for each group."""
    problems: Callable[[], Iterator[Problem]]
    """Iterates over the training set, or over the first rows of a streamed one."""
    held_out_questions: Callable[[], Iterator[str]]
    """The last message of each prompt in the evaluation sets."""
    entropies: Callable[[Sequence[Rollout]], Mapping[Rollout, Tensor]]
    """Before the update: the policy's entropy at each trained token. Without our decoder, it costs a forward pass."""
    log: Callable[[str, float], None]
    """Adds a value to a metric, which is averaged between logging steps."""
    warn: Callable[[str], None]
    """Prints a message once, on one process."""
    step: Callable[[], int]
    """How many optimizer steps are done."""
    rng: random.Random
    """Seeded alike on every process."""
    new_value_model: Callable[[float], Any]
    """In `setup`: from a learning rate to a `ValueModel`, a copy of the policy that the processes train together."""


@dataclass(frozen=True)
class Paper:
    """What a model card cites for a method."""

    method: str
    title: str
    authors: str
    """As BibTeX writes them: joined by `and`."""
    arxiv_id: str


@dataclass(frozen=True, eq=False)
class History:
    """An episode between an observation and its next reply."""

    question: str
    """The last message before the first reply."""
    steps: tuple[str, ...]
    """The text of each turn with its observation, and of each insertion."""
    member: int
    """The episode's place in its group."""
    rng: random.Random
    """Seeded for this episode and turn, whichever process plays it."""


class Plugin:
    """A method. Override the stages that it takes part in; they run in the order below, in training only.

    Every process runs every plugin on the whole generation batch, so plugins need no communication, and must draw
    random numbers from `self.run.rng` only.
    """

    run: Run
    papers: ClassVar[tuple[Paper, ...]] = ()
    needs_old_logps: ClassVar[bool] = False
    """Whether every scored sample must have `old_logps` in `record`. That can cost a forward pass."""

    def setup(self) -> None:
        """Check the settings and data in `self.run`. Called once, as the trainer is built."""

    def choose(self, groups: list[Group]) -> Sequence[int]:
        """Rows of the training set to sample next, given this generation's groups so far. One plugin at most.

        The first call must give one batch of problems, and none ends the generation. `screen` then gets every group.
        """
        return ()

    def propose(self, problem: Problem) -> Sequence[Sequence[int]]:
        """Completions, as token ids, that take the place of the group's first samples. One plugin at most."""
        return ()

    def insert(self, histories: Sequence[History]) -> Sequence[str | None]:
        """Text to show before each episode's next reply, untrained and ungraded. One plugin at most.

        Unlike the other stages, it sees only this process's episodes, and draws from their own `rng`.
        """
        return [None] * len(histories)

    def screen(self, groups: list[Group]) -> list[Group]:
        """Drop groups by their rewards, before anything is added to them or computed for them."""
        return groups

    def extend(self, groups: list[Group]) -> list[Group]:
        """Add rollouts or groups to the rewarded batch. New and changed groups get new advantages."""
        return groups

    def estimate(self, groups: list[Group]) -> list[Group]:
        """Set the advantages, in place of GRPO's. One plugin at most."""
        return groups

    def shape(self, groups: list[Group]) -> list[Group]:
        """Adjust the advantages."""
        return groups

    def select(self, groups: list[Group]) -> list[Group]:
        """Drop groups. The loss is averaged over those that remain."""
        return groups

    def reweight(self, rollout: Rollout, logps: Tensor, old_logps: Tensor) -> Tensor | None:
        """Factors for the advantage of each completion token, from its detached log-probs; `None` for no change.

        The log-probs are on the training device, and the rollout's tensors on the CPU. The factors may be on either.
        """
        return None

    def record(self, groups: list[Group]) -> None:
        """See the groups as they were generated, after `select` and before the next generation or checkpoint."""

    def state_dict(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for this plugin to resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
