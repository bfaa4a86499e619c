"""The base of the callbacks that watch each batch."""

from dataclasses import dataclass

from transformers import TrainerCallback

from trl_ext.collect.batch import Batch
from trl_ext.learn.learner import Learner
from trl_ext.reporting import Reporter
from trl_ext.rollout import Group


@dataclass(frozen=True)
class BatchEvent:
    batch: Batch
    """As it was sampled and scored, with all of its rounds."""
    trained: list[Group]
    """What the plugins made of it."""
    is_training: bool
    step: int
    """How many optimizer steps are done."""
    generation: int
    """How many generation batches came before this one in training."""
    learner: Learner
    """It can score tokens with the policy."""


@dataclass(eq=False)
class Monitor(TrainerCallback):
    """A callback of transformers' with one more event."""

    reporter: Reporter

    def on_batch(self, event: BatchEvent) -> None:
        """Called on every process, in training and in evaluation, before the batch's loss is computed."""
