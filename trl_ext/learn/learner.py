"""From a batch's scored groups to the passes of its update, with the log-probs that the loss and the plugins need."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.errors import InputError
from trl_ext.learn.layout import with_refills_in_place
from trl_ext.learn.objective import AVERAGE_BY_LOSS_TYPE, Layout, Objective, moves_gradient
from trl_ext.learn.planning import Planner, shared_results
from trl_ext.learn.recording import Recording
from trl_ext.learn.rollout_batch import RolloutBatch
from trl_ext.learn.stages import Stages
from trl_ext.learn.update import Update
from trl_ext.models.dropout import has_dropout, without_dropout
from trl_ext.models.scoring import FILLER, Scorer
from trl_ext.processes import Processes
from trl_ext.reporting import Reporter
from trl_ext.rollout import MAIN_TERM, Group, Rollout, Source

_MAX_TOKENS_WITH_LOGITS = 2048


@dataclass(frozen=True)
class Learner:
    """Made anew for each use, since callbacks may change the settings. Every process derives the same plan."""

    policy: nn.Module
    reference: Callable[[], AbstractContextManager[nn.Module]] | None
    """Gives the reference model, if the loss has a KL penalty."""
    scorer: Scorer
    stages: Stages
    reporter: Reporter
    processes: Processes
    args: Any
    loss_type: str
    has_entropy_bonus: bool
    whole_micro_batches: bool
    """Whether the loss has a statistic of the micro-batch, so that rows can be neither skipped nor regrouped."""
    max_tokens: int
    """For one pass."""
    temperature: float
    sampler_filters: Sequence[Any] = field(default_factory=list)
    """Those that vLLM samples through, if it does not say which tokens they kept."""

    @property
    def on_policy(self) -> bool:
        """Whether each generation is used up before the weights change."""
        micro_steps = self.args.steps_per_generation * self.args.num_iterations
        return not self.policy.training or self.args.gradient_accumulation_steps % micro_steps == 0

    def plan(self, generated: list[Group], layout: Layout) -> RolloutBatch:
        with self.reporter.timed("plugins"):
            groups = self.stages.prepare(generated) if self.policy.training else generated
        if len(generated) > len(layout):
            layout = with_refills_in_place(layout, groups)
        batch = RolloutBatch(groups, layout, self.max_tokens)
        has_token_advantages = any(isinstance(r.advantage, Tensor) for r in batch.rollouts)
        if has_token_advantages and self.args.importance_sampling_level == "sequence":
            raise InputError("Per-token advantages cannot be combined with `importance_sampling_level='sequence'`.")

        batch = self._with_unfiltered_sampler_logps(batch)
        if not self.on_policy:
            logps = self.score([r for r in self._forwarded(batch) if r.old_logps is None])
            batch = batch.with_fields({rollout: {"old_logps": values} for rollout, values in logps.items()})
        return self.with_reference_logps(batch)

    def update(self, batch: RolloutBatch) -> Update:
        objective = Objective(batch.groups, batch.layout, AVERAGE_BY_LOSS_TYPE[self.loss_type])
        update = Update(objective, self.planner(batch.max_tokens), self._is_regularised, self.whole_micro_batches)
        self.reporter.log("rows/skipped", update.skipped_share)
        return update

    def recording(self, generated: list[Group], batch: RolloutBatch) -> Recording:
        """Scores now the rows whose log-probs plugins need and the update's own passes will not give."""
        recording = Recording(generated, any(plugin.needs_old_logps for plugin in self.stages.plugins))
        if not recording.is_complete:
            fresh = [rollout for rollout in self._forwarded(batch) if rollout.source is Source.POLICY]
            recording.add({rollout: rollout.old_logps for rollout in fresh if rollout.old_logps is not None})
            # The update's own passes give the same numbers, if the weights have not moved and add no noise.
            reusable = self.on_policy and not has_dropout(self.policy) and not self.args.neftune_noise_alpha
            recording.add(self.score(recording.missing(fresh if reusable else [])))
        return recording

    def with_reference_logps(self, batch: RolloutBatch) -> RolloutBatch:
        if self.reference is None:
            return batch
        wanted = [r for r in self._forwarded(batch) if r.term == MAIN_TERM and r.ref_logps is None]
        with self.reference() as reference:
            logps = replace(self, policy=reference).score(wanted)
        return batch.with_fields({rollout: {"ref_logps": values} for rollout, values in logps.items()})

    def entropies(self, rollouts: Sequence[Rollout]) -> dict[Rollout, Tensor]:
        known = {rollout: rollout.entropies for rollout in rollouts if rollout.entropies is not None}
        unknown = [rollout for rollout in rollouts if rollout not in known]
        return known | self._score(unknown, lambda rows: self.scorer.score(self.policy, rows).entropies)

    def score(self, rollouts: Sequence[Rollout]) -> dict[Rollout, Tensor]:
        """The policy's log-probs."""
        return self._score(rollouts, lambda rows: self.scorer.score(self.policy, rows).logps)

    def score_filtered(self, rollouts: Sequence[Rollout]) -> dict[Rollout, Tensor]:
        """`[tokens, 2]`: the policy's log-probs, and the log of the probability that the sampler's filters keep."""
        smaller = replace(self, max_tokens=min(self.max_tokens, _MAX_TOKENS_WITH_LOGITS))
        options = self.temperature, self.sampler_filters
        return smaller._score(rollouts, lambda rows: self.scorer.score_filtered(self.policy, rows, *options))

    def planner(self, max_tokens: int | None = None) -> Planner:
        return Planner(max_tokens or self.max_tokens, self.scorer.packed, self.processes.count)

    @property
    def _is_regularised(self) -> bool:
        return self.reference is not None or self.has_entropy_bonus

    def _forwarded(self, batch: RolloutBatch) -> list[Rollout]:
        return [r for r in batch.rollouts if self.whole_micro_batches or moves_gradient(r, self._is_regularised)]

    def _with_unfiltered_sampler_logps(self, batch: RolloutBatch) -> RolloutBatch:
        """Or the correction would take what top-p and top-k cut off for a difference between the two models."""
        is_read = self.args.vllm_importance_sampling_correction or self.args.off_policy_mask_threshold is not None
        if not (is_read and self.sampler_filters):
            return batch
        reported = {r: r.sampler_logps for r in self._forwarded(batch) if r.sampler_logps is not None}
        scores = self.score_filtered(list(reported))
        return batch.with_fields(
            {r: {"old_logps": both[:, 0], "sampler_logps": both[:, 1] + reported[r]} for r, both in scores.items()}
        )

    @torch.no_grad()
    def _score(self, rollouts: Sequence[Rollout], forward: Callable[[Sequence[Rollout]], Any]) -> dict[Rollout, Any]:
        planner = self.planner()
        with self.reporter.timed("score"), self.scorer.kernels(self.policy), without_dropout(self.policy):
            rounds = planner.shard(planner.split(rollouts))
            self.reporter.totals["tokens/forwarded"] += sum(planner.tokens(rows) for each in rounds for rows in each)
            return shared_results(rollouts, rounds, lambda rows: forward(rows or [FILLER]), self.processes)
