"""Expected-improvement advantages: our adaptation of ReMax (Nishimori et al., arXiv 2606.00151) to GRPO's groups.

The paper scores an action against a learned Q-critic. Here the group's other rewards stand in for it.
"""

import math
from dataclasses import dataclass

from torch.nn.utils.rnn import pad_sequence

from trl_ext.errors import InputError
from trl_ext.functional import expected_improvement_advantages
from trl_ext.learn.advantages import advantage_divisors
from trl_ext.plugin import Paper, Plugin
from trl_ext.rollout import Group


@dataclass
class ExpectedImprovement(Plugin):
    retries: float = 2.0
    """The paper's m: the objective is the expected best of this many samples. Any real in (0, `num_generations`]."""

    papers = (
        Paper(
            method="EI advantages",
            title="Emergence of Exploration in Policy Gradient Reinforcement Learning via Retrying",
            authors="Soichiro Nishimori and others",
            arxiv_id="2606.00151",
        ),
    )

    def __post_init__(self) -> None:
        if not 0 < self.retries < math.inf:
            raise InputError(f"`retries` is {self.retries}, but must be above 0 and at most `num_generations`.")

    def setup(self) -> None:
        size = self.run.args.num_generations
        if self.retries > size:
            raise InputError(f"`retries` is {self.retries:g}, above `num_generations` ({size}). Lower it.")
        if self.retries > size - 1:
            self.run.warn(
                f"With `retries={self.retries:g}` in groups of {size}, only a group's unique best sample is "
                "reinforced, and the gradient is noisy. Prefer at most half of `num_generations`."
            )
        if self.run.args.scale_rewards == "group":
            self.run.warn(
                "ExpectedImprovement overrides `scale_rewards='group'` and leaves advantages unscaled: dividing by "
                "each group's spread would undo the method."
            )

    def estimate(self, groups: list[Group]) -> list[Group]:
        if not groups:
            return groups
        # Padding counts as unscored, which caps `retries` at each group's own size.
        rewards = pad_sequence([group.rewards for group in groups], batch_first=True, padding_value=math.nan)
        advantages = expected_improvement_advantages(rewards, min(self.retries, rewards.size(1)))
        divisors = advantage_divisors(groups, "batch" if self.run.args.scale_rewards == "batch" else "none")
        return [
            group.with_advantages((values[: len(group.rollouts)] / divisor).tolist())
            for group, values, divisor in zip(groups, advantages, divisors, strict=True)
        ]
