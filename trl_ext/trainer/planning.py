"""Between generation and update: the plugins' stages, and the log-probs that the loss and the plugins need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from trl.trainer import utils as trl_utils

from trl_ext.engine.dropout import has_dropout, without_dropout
from trl_ext.engine.objective import AVERAGE_BY_LOSS_TYPE, Objective
from trl_ext.engine.planning import Planner
from trl_ext.engine.recording import Recording
from trl_ext.engine.scoring import FILLER, Scorer
from trl_ext.engine.update import Update
from trl_ext.errors import InputError
from trl_ext.rollout import MAIN_TERM, Group, Rollout, Source
from trl_ext.trainer import settings
from trl_ext.trainer.generation import GeneratingTrainer
from trl_ext.trainer.metrics import trained_advantages

# TRL's LM head takes 32,768 vocabulary entries at a time. That suits a GPU; a CPU is faster when they fit its cache.
_CPU_HEAD_TILE = 512


class PlanningTrainer(GeneratingTrainer):
    """Turns the batch just generated into an `Update`."""

    _max_tokens_per_pass: int | None
    _recording: Recording | None = None
    """The generated groups, while they wait for log-probs from the update's passes."""

    def _choose_update_path(self) -> None:
        reason = settings.padding_reason(self)
        self._scorer = Scorer(self.accelerator, packed=reason is None)
        if reason:
            self._say_once(f"The update takes the padded path: {reason}.")
        statistic = settings.micro_batch_statistic(self)
        self._whole_micro_batches = statistic is not None
        if statistic and self._max_tokens_per_pass:
            raise InputError(f"`max_tokens_per_pass` cannot be combined with {statistic}. Remove one of them.")
        if statistic:
            self._say_once(f"The update keeps TRL's micro-batches and skips no row: {statistic} depends on them.")

    @property
    def _on_policy(self) -> bool:
        """Whether each generation is used up before the weights change."""
        cycle = self.args.steps_per_generation * self.num_iterations
        return not self.model.training or self.args.gradient_accumulation_steps % cycle == 0

    @contextmanager
    def _our_forward(self, model: nn.Module) -> Iterator[None]:
        """Goes around each use of the scorer, and the backward pass after it."""
        head_tile = trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE
        if self.accelerator.device.type == "cpu":
            trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE = _CPU_HEAD_TILE
        try:
            with self._scorer.attention(model):
                yield
        finally:
            trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE = head_tile

    def _plan(self, micro_batches: list[dict[str, Any]]) -> Update:
        """Run the plugins on the batch just generated. Every process derives the same plan."""
        generated, layout = self._gather_groups(micro_batches)
        samples = [rollout for group in generated for rollout in group.rollouts if rollout.source is Source.POLICY]
        widest = max(len(r.prompt_ids) for r in samples) + max(len(r.completion_ids) for r in samples)
        max_tokens = self._max_tokens_per_pass or len(micro_batches[0]["row"]) * widest
        planner = Planner(max_tokens, self._scorer.packed, self.accelerator.num_processes)

        groups = self._stages.prepare(generated) if self.model.training else generated
        if self.log_completions and self.model.training:
            self._logs["advantages"].extend(trained_advantages(generated, groups))
        objective = Objective(groups, layout, AVERAGE_BY_LOSS_TYPE[self.loss_type])
        if self.importance_sampling_level == "sequence" and any(
            isinstance(rollout.advantage, Tensor) for rollout in objective.micro_batch
        ):
            raise InputError("Per-token advantages cannot be combined with `importance_sampling_level='sequence'`.")
        update = Update(objective, planner, self.beta != 0, self._whole_micro_batches)
        self._log_value("rows/skipped", update.skipped_share)

        if not self._on_policy:
            update.fill("old_logps", lambda _: True, partial(self._score, self.model, planner))
        if self.beta != 0:
            with self._reference_model() as reference:
                update.fill("ref_logps", lambda r: r.term == MAIN_TERM, partial(self._score, reference, planner))
        if self.model.training:
            self._start_recording(generated, update)
        return update

    def _start_recording(self, generated: list[Group], update: Update) -> None:
        recording = Recording(generated, any(plugin.needs_old_logps for plugin in self._stages.plugins))
        if not recording.is_complete:
            fresh = [rollout for rollout in update.rollouts if rollout.source is Source.POLICY]
            recording.add({rollout: rollout.old_logps for rollout in fresh if rollout.old_logps is not None})
            # The update's own passes give the same numbers, if the weights have not moved and add no noise.
            reusable = self._on_policy and not has_dropout(self.model) and not self.args.neftune_noise_alpha
            recording.add(self._score(self.model, update.planner, recording.missing(fresh if reusable else [])))
        self._recording = None if recording.is_complete else recording
        if recording.is_complete:
            self._stages.record(recording.groups())

    def _finish_recording(self) -> None:
        """Called once every row of the generation has been through the update."""
        if self._recording is not None:
            self._recording.merge(gather_object([self._recording.logps]))
            self._stages.record(self._recording.groups())
            self._recording = None

    @contextmanager
    def _reference_model(self) -> Iterator[nn.Module]:
        if self.ref_model is not None:
            yield self.ref_model
            return
        adapted = self.accelerator.unwrap_model(self.model)
        with trl_utils.use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
            yield self.model

    @torch.no_grad()
    def _score(self, model: nn.Module, planner: Planner, rollouts: Sequence[Rollout]) -> dict[Rollout, Tensor]:
        """Each process scores a share of the rollouts, and all get every result."""
        index = {rollout: position for position, rollout in enumerate(rollouts)}
        results = []
        with self._meter.phase("score"), self._our_forward(model), without_dropout(model):
            for shares in planner.deal(planner.split(rollouts)):
                mine = shares[self.accelerator.process_index]
                logps = self._scorer.score(model, mine or [FILLER]).logps.cpu()
                results += [(index[r], logps[row, : len(r.completion_ids)].clone()) for row, r in enumerate(mine)]
                self._meter.totals["tokens/forwarded"] += sum(map(planner.tokens, shares))
            return {rollouts[position]: logps for position, logps in gather_object(results)}
