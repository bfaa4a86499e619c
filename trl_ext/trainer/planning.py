"""Between generation and update: the plugins' stages, and the log-probs that the loss and the plugins need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from trl.trainer import utils as trl_utils

from trl_ext.engine.cycle import Cycle
from trl_ext.engine.dropout import has_dropout, without_dropout
from trl_ext.engine.objective import AVERAGE_BY_LOSS_TYPE, Objective, moves_gradient
from trl_ext.engine.planning import Planner
from trl_ext.engine.recording import Recording
from trl_ext.engine.scoring import FILLER, Scorer
from trl_ext.engine.update import Update
from trl_ext.engine.value_model import ValueModel
from trl_ext.errors import InputError
from trl_ext.rollout import MAIN_TERM, Group, Rollout, Source
from trl_ext.trainer import settings
from trl_ext.trainer.metrics import trained_advantages
from trl_ext.trainer.refilling import RefillingTrainer, with_refills_in_place

# TRL's LM head takes 32,768 vocabulary entries at a time. That suits a GPU; a CPU is faster when they fit its cache.
_CPU_HEAD_TILE = 512
_MAX_TOKENS_WITH_LOGITS = 2048
LARGE_SAMPLER_GAP = 0.05


class PlanningTrainer(RefillingTrainer):
    """Turns the batch just generated into an `Update`."""

    _max_tokens_per_pass: int | None
    _recording: Recording | None = None
    """The generated groups, while they wait for log-probs from the update's passes."""

    def _choose_update_path(self) -> None:
        reason = settings.padding_reason(self)
        self._scorer = Scorer(self.accelerator, packed=reason is None)
        if reason:
            self._say_once(f"The update takes the padded path: {reason}.")
        statistic = settings.micro_batch_statistic(self, self._stages)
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

    @property
    def _is_regularised(self) -> bool:
        return self.beta != 0 or self._entropy_bonus_enabled

    def _planner(self, max_tokens: int) -> Planner:
        return Planner(max_tokens, self._scorer.packed, self.accelerator.num_processes)

    def _new_value_model(self, learning_rate: float) -> ValueModel:
        for setting, active in {"ZeRO-3": self._dist.is_zero3, "`fp16`": self.args.fp16}.items():
            if active:
                raise InputError(f"A critic cannot be combined with {setting}. Use DDP, FSDP or ZeRO-2, and `bf16`.")
        return ValueModel(self.model, self._scorer, lambda: self._planner(self._max_tokens), self.args, learning_rate)

    @contextmanager
    def _our_forward(self, model: nn.Module) -> Iterator[None]:
        """Goes around each use of the scorer, and the backward pass after it."""
        head_tile = trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE
        if self.accelerator.device.type == "cpu":
            trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE = _CPU_HEAD_TILE
        try:
            with self._scorer.kernels(model):
                yield
        finally:
            trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE = head_tile

    def _plan(self, micro_batches: list[dict[str, Any]]) -> Cycle:
        """Run the plugins on the batch just generated. Every process derives the same plan."""
        generated, layout = self._gather_groups(micro_batches)
        generated = self._refilled(generated)
        samples = [rollout for group in generated for rollout in group.rollouts if rollout.source is Source.POLICY]
        widest = max(len(r.prompt_ids) for r in samples) + max(len(r.completion_ids) for r in samples)
        self._max_tokens = self._max_tokens_per_pass or len(micro_batches[0]["row"]) * widest

        with self._meter.phase("plugins"):
            groups = self._stages.prepare(generated) if self.model.training else generated
        if self.log_completions and self.model.training:
            self._logs["advantages"].extend(trained_advantages(generated, groups))
        if len(generated) > len(layout):
            layout = with_refills_in_place(layout, groups)
        cycle = Cycle(groups, layout, self._max_tokens)
        if self.importance_sampling_level == "sequence" and any(
            isinstance(r.advantage, Tensor) for r in cycle.rollouts
        ):
            raise InputError("Per-token advantages cannot be combined with `importance_sampling_level='sequence'`.")

        if self.use_vllm:
            self._watch_sampler_gap(samples)
            cycle = self._with_unfiltered_sampler_logps(cycle)
        if not self._on_policy:
            logps = self._score(self.model, [r for r in self._forwarded(cycle) if r.old_logps is None])
            cycle = cycle.with_fields({rollout: {"old_logps": values} for rollout, values in logps.items()})
        if self.beta != 0:
            cycle = self._with_reference_logps(cycle)
        if self.model.training:
            self._start_recording(generated, cycle)
        return cycle

    def _update_for(self, cycle: Cycle) -> Update:
        objective = Objective(cycle.groups, cycle.layout, AVERAGE_BY_LOSS_TYPE[self.loss_type])
        update = Update(objective, self._planner(cycle.max_tokens), self._is_regularised, self._whole_micro_batches)
        self._log_value("rows/skipped", update.skipped_share)
        return update

    def _begin_cycle(self, cycle: Cycle) -> None:
        self._cycle, self._update = cycle, self._update_for(cycle)
        self._pending_steps: set[int] = set()

    def _forwarded(self, cycle: Cycle) -> list[Rollout]:
        return [r for r in cycle.rollouts if self._whole_micro_batches or moves_gradient(r, self._is_regularised)]

    def _with_reference_logps(self, cycle: Cycle) -> Cycle:
        wanted = [r for r in self._forwarded(cycle) if r.term == MAIN_TERM and r.ref_logps is None]
        with self._reference_model() as reference:
            return cycle.with_fields({r: {"ref_logps": logps} for r, logps in self._score(reference, wanted).items()})

    def _watch_sampler_gap(self, samples: Sequence[Rollout]) -> None:
        """Scores one row a process for this alone: a broken sampler earns equal rewards, which skip the update."""
        reported = [r for r in samples if r.sampler_logps is not None and r.num_actions]
        probed = sorted(reported, key=lambda r: r.num_actions)[len(reported) // 2 :][: self.accelerator.num_processes]
        if not probed:
            return
        if self._vllm_filters():
            expected = {r: both[:, 0] - both[:, 1] for r, both in self._score(self.model, probed, True).items()}
        else:
            expected = self._score(self.model, probed)
        gap = float(torch.cat([(expected[r] - _reported(r))[r.action_mask] for r in probed]).abs().nanmean())
        self._log_value("sampling/gap", gap)
        if not gap <= LARGE_SAMPLER_GAP:  # NaN too, which the correction passes over
            self._say_once(
                f"vLLM's log-probs differ from the training model's by more than {LARGE_SAMPLER_GAP} a token (see "
                "`sampling/gap`), so the samples are not the policy's. Check that vLLM runs the same model at the same "
                "precision, that the weights sync, and that no penalty or bias changes its logits."
            )

    def _with_unfiltered_sampler_logps(self, cycle: Cycle) -> Cycle:
        """Or the correction would take what top-p and top-k cut off for a difference between the two models."""
        is_read = self.vllm_importance_sampling_correction or self.off_policy_mask_threshold is not None
        if not (is_read and self._vllm_filters()):
            return cycle
        scores = self._score(self.model, [r for r in self._forwarded(cycle) if r.sampler_logps is not None], True)
        return cycle.with_fields(
            {r: {"old_logps": both[:, 0], "sampler_logps": _reported(r) + both[:, 1]} for r, both in scores.items()}
        )

    def _start_recording(self, generated: list[Group], cycle: Cycle) -> None:
        recording = Recording(generated, any(plugin.needs_old_logps for plugin in self._stages.plugins))
        if not recording.is_complete:
            fresh = [rollout for rollout in self._forwarded(cycle) if rollout.source is Source.POLICY]
            recording.add({rollout: rollout.old_logps for rollout in fresh if rollout.old_logps is not None})
            # The update's own passes give the same numbers, if the weights have not moved and add no noise.
            reusable = self._on_policy and not has_dropout(self.model) and not self.args.neftune_noise_alpha
            recording.add(self._score(self.model, recording.missing(fresh if reusable else [])))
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

    def _entropies(self, rollouts: Sequence[Rollout]) -> dict[Rollout, Tensor]:
        known = {rollout: rollout.entropies for rollout in rollouts if rollout.entropies is not None}
        return known | self._score(self.model, [r for r in rollouts if r not in known], measure="entropies")

    @torch.no_grad()
    def _score(
        self, model: nn.Module, rollouts: Sequence[Rollout], filtered: bool = False, measure: str = "logps"
    ) -> dict[Rollout, Tensor]:
        """Each process scores a share of the rollouts, and all get every result."""
        max_tokens = min(self._max_tokens, _MAX_TOKENS_WITH_LOGITS) if filtered else self._max_tokens
        planner = self._planner(max_tokens)
        index = {rollout: position for position, rollout in enumerate(rollouts)}
        results = []
        with self._meter.phase("score"), self._our_forward(model), without_dropout(model):
            for shares in planner.deal(planner.split(rollouts)):
                mine = shares[self.accelerator.process_index]
                if filtered:
                    rows = self._scorer.score_filtered(model, mine or [FILLER], self.temperature, self._vllm_filters())
                else:
                    rows = getattr(self._scorer.score(model, mine or [FILLER]), measure)
                results += [(index[r], row[: len(r.completion_ids)].clone()) for r, row in zip(mine, rows.cpu())]  # noqa: B905
                self._meter.totals["tokens/forwarded"] += sum(map(planner.tokens, shares))
            return {rollouts[position]: values for position, values in gather_object(results)}


def _reported(rollout: Rollout) -> Tensor:
    assert rollout.sampler_logps is not None
    return rollout.sampler_logps
