"""The plugin.

Departures from the authors' code: entropies are exact, the nearest key is used, the advantage's multiplier stops at 0,
and retrieved steps are never graded.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from statistics import fmean

import torch
from torch import Tensor

from trl_ext.errors import InputError, require_choice, require_count, require_flag, require_number
from trl_ext.functional import RETRIEVAL_REWARDS, centred_rewards, retrieval_reward, reward_std
from trl_ext.methods.rapo.buffer import StepBuffer
from trl_ext.methods.rapo.monitor import RetrievalMonitor
from trl_ext.plugin import History, Paper, Plugin
from trl_ext.rollout import Group, Rollout, Source

NOTICE = "\nAnother agent's step, which may or may not help:"


@dataclass
class StepRetrieval(Plugin):
    buffer: str | PathLike[str]
    """A folder that `trl-ext buffer` wrote."""
    num_hybrid: int | None = None
    """How many episodes of a group may retrieve; by default half."""
    probability: float = 0.5
    advantage_weight: float = 0.2
    importance_shaping: float = 0.05
    combination: str = "multiplicative"
    reward: str = "paper"
    """Or one of the paper's ablations."""
    selection: str = "nearest"
    """Or `random`, the paper's ablation."""
    top_k: int = 1
    """The best-rewarded of this many nearest steps is taken."""
    min_reward: float | None = None
    same_question: bool = False
    final_steps: bool = True
    """If false, a retrieval that finds a step with an answer is skipped."""
    encoder: str | None = None
    """If given, it must be the buffer's."""

    papers = (
        Paper(
            method="RAPO",
            title="RAPO: Expanding Exploration for LLM Agents via Retrieval-Augmented Policy Optimization",
            authors="Siwei Zhang and others",
            arxiv_id="2603.03078",
        ),
    )

    def __post_init__(self) -> None:
        require_number("retrieval_probability", self.probability, 0, 1)
        require_number("retrieval_advantage_weight", self.advantage_weight, 0)
        require_number("importance_shaping", self.importance_shaping, 0)
        require_choice("retrieval_combination", self.combination, ("multiplicative", "additive"))
        require_choice("retrieval_reward", self.reward, RETRIEVAL_REWARDS)
        require_choice("retrieval_selection", self.selection, ("nearest", "random"))
        require_count("retrieval_top_k", self.top_k)
        require_flag("retrieval_same_question", self.same_question)
        require_flag("retrieval_final_steps", self.final_steps)
        if self.num_hybrid is not None:
            require_count("num_hybrid_generations", self.num_hybrid, 0)
        if self.selection == "random" and (self.top_k != 1 or self.same_question or self.min_reward is not None):
            raise InputError("Random retrieval ranks nothing. Remove the top-k, same-question and reward settings.")

    def setup(self) -> None:
        args, size = self.run.args, self.run.args.num_generations
        if not self.buffer:
            raise InputError("RAPO needs `step_buffer`: a folder that `trl-ext buffer` wrote.")
        self._num_hybrid = size // 2 if self.num_hybrid is None else self.num_hybrid
        if self._num_hybrid > size:
            raise InputError(f"`num_hybrid_generations` is {self._num_hybrid}, above `num_generations` ({size}).")
        if self.importance_shaping and args.off_policy_mask_threshold is not None:
            raise InputError("`off_policy_mask_threshold` would take importance shaping for drift. Remove one of them.")
        self.steps = StepBuffer(self.buffer, self.encoder, device=args.device)
        self._choice = {name: getattr(self, name) for name in ("top_k", "min_reward", "same_question", "final_steps")}
        self.steps.retrieve([], **self._choice)  # which checks them against the buffer
        self._exclude_held_out_questions()
        self._monitor = RetrievalMonitor(self.probability, self.final_steps)

        if self.combination == "multiplicative" and self.advantage_weight * (size - 1) / math.sqrt(size) > 1:
            self.run.warn(
                f"In groups of {size}, a retrieval advantage weight of {self.advantage_weight:g} could turn an "
                "advantage's sign. Such advantages are set to 0 (see `retrieval/floored`)."
            )
        if self.importance_shaping > (args.epsilon if args.epsilon_high is None else args.epsilon_high):
            self.run.warn(
                "`importance_shaping` is above the upper clipping range, so good episodes that retrieved much are "
                "clipped from the first update, and teach nothing."
            )

    def _exclude_held_out_questions(self) -> None:
        """Training could otherwise show their answers."""
        if count := self.steps.exclude(self.run.held_out_questions()):
            if count == len(self.steps):
                raise InputError("The step buffer holds evaluation questions only. Build it from training questions.")
            self.run.warn(f"{count} steps in the buffer belong to evaluation questions, and will not be retrieved.")

    def insert(self, histories: Sequence[History]) -> Sequence[str | None]:
        chosen = [h for h in histories if h.member < self._num_hybrid and h.rng.random() < self.probability]
        if self.selection == "random":
            steps = [self.steps.at_random(history.rng, self.final_steps) for history in chosen]
        else:
            steps = self.steps.retrieve([(h.question, h.steps) for h in chosen], **self._choice)
        found = dict(zip(chosen, steps, strict=True))
        return [(step := found.get(h)) and f"{NOTICE}\n<retrieve>\n{step}\n</retrieve>\n" for h in histories]

    def shape(self, groups: list[Group]) -> list[Group]:
        # Under multiplication, a group without advantages needs no entropies.
        active = [g for g in groups if self.combination == "additive" or any(r.has_advantage for r in g.rollouts)]
        hybrids = [r for g in active for r in g.rollouts if _is_fresh(r) and _retrievals(r)]
        entropies = self.run.entropies(hybrids if self.advantage_weight else [])
        gains = {rollout: self._gain(rollout, values) for rollout, values in entropies.items()}
        for gain in gains.values():
            self.run.log("retrieval/reward", gain)
        return [self._shaped(group, gains) if group in active else group for group in groups]

    def _gain(self, rollout: Rollout, entropies: Tensor) -> float:
        """The mean retrieval reward, over retrievals that have a policy step on each side."""
        steps = _runs(rollout.action_mask)
        by_step = [entropies[step].double().mean() for step in steps]
        after = [sum(step.start < span.start for step in steps) for span in _retrievals(rollout)]
        rewards = [retrieval_reward(by_step[i - 1], by_step[i], self.reward) for i in after if 0 < i < len(steps)]
        return fmean(map(float, rewards)) if rewards else 0.0

    def _shaped(self, group: Group, gains: Mapping[Rollout, float]) -> Group:
        values = [gains.get(r, 0.0) if _is_fresh(r) else math.nan for r in group.rollouts]
        scores = torch.tensor(values, dtype=torch.float64)
        terms = (self.advantage_weight * centred_rewards(scores) / (reward_std(scores) + 1e-6)).tolist()
        shaped = []
        for rollout, term in zip(group.rollouts, terms, strict=True):
            if self.combination == "additive":
                advantage = rollout.advantage + term
            else:
                advantage = rollout.advantage * max(1 + term, 0)
                self.run.log("retrieval/floored", term < -1)
            scale = 1 + self.importance_shaping * _retrieved_share(rollout)
            shaped.append(replace(rollout, advantage=advantage, ratio_scale=scale))
        return replace(group, rollouts=tuple(shaped))

    def record(self, groups: list[Group]) -> None:
        hybrid, on_policy = (
            [r for group in groups for r in group.rollouts[members] if r.is_scored]
            for members in (slice(self._num_hybrid), slice(self._num_hybrid, None))
        )
        for kind, rollouts in (("hybrid", hybrid), ("on_policy", on_policy)):
            for rollout in rollouts:
                self.run.log(f"retrieval/{kind}_reward", rollout.reward)
                self.run.log("retrieval/rate", bool(_retrievals(rollout)))
                self.run.log("retrieval/token_share", _retrieved_share(rollout))
        helped = [r.reward for r in hybrid if _retrievals(r)]
        for warning in self._monitor.see(len(hybrid), helped, [r.reward for r in on_policy]):
            self.run.warn(warning)

    def state_dict(self) -> dict[str, Tensor]:
        return {"fingerprint": torch.tensor(list(self.steps.fingerprint), dtype=torch.uint8)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if not torch.equal(state["fingerprint"], self.state_dict()["fingerprint"]):
            self.run.warn("The step buffer is not the one that the checkpoint was trained with.")


def _is_fresh(rollout: Rollout) -> bool:
    return rollout.source is Source.POLICY and rollout.is_scored


def _retrievals(rollout: Rollout) -> list[slice]:
    return [] if rollout.inserted_mask is None else _runs(rollout.inserted_mask)


def _retrieved_share(rollout: Rollout) -> float:
    if rollout.inserted_mask is None or not rollout.trained_length:
        return 0.0
    return float(rollout.inserted_mask.sum()) / rollout.trained_length


def _runs(mask: Tensor) -> list[slice]:
    edges = torch.nn.functional.pad(mask.int(), (1, 1)).diff().nonzero().view(-1, 2)
    return [slice(start, stop) for start, stop in edges.tolist()]
