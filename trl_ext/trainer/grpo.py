"""The second half of a step: the plugins' stages, then TRL's loss over our own passes through the model."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from trl.trainer import utils as trl_utils

from trl_ext.engine.loss_inputs import to_loss_inputs
from trl_ext.engine.objective import AVERAGE_BY_LOSS_TYPE, MicroBatch, Objective
from trl_ext.engine.planning import Planner
from trl_ext.engine.scoring import FILLER, Scorer, Scores
from trl_ext.engine.stages import Stages
from trl_ext.engine.update import Pass, Update
from trl_ext.errors import InputError
from trl_ext.plugin import Plugin, Run
from trl_ext.rollout import MAIN_TERM, Rollout, Source
from trl_ext.trainer import dataset_checks, settings
from trl_ext.trainer.generation import GeneratingTrainer

# TRL's LM head takes 32,768 vocabulary entries at a time. That suits a GPU; a CPU is faster when they fit its cache.
_CPU_HEAD_TILE = 512


class GRPOTrainer(GeneratingTrainer):
    """TRL's `GRPOTrainer`, with the same arguments and the same update, made faster and open to plugins.

    Args:
        plugins: The methods to apply, in any order.
        max_tokens_per_pass: The most tokens that one forward pass may hold. By default, as many as TRL's largest
            micro-batch would: `per_device_train_batch_size` times the longest prompt plus the longest sample.
    """

    _tag_names = [*trl.GRPOTrainer._tag_names, "trl-ext"]  # noqa: RUF012

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: trl.GRPOConfig | None = None,
        train_dataset: Any = None,
        *more_args: Any,
        plugins: Sequence[Plugin] = (),
        max_tokens_per_pass: int | None = None,
        **kwargs: Any,
    ) -> None:
        # A preset's config brings its plugins along, so that no trainer can ignore its fields.
        self._stages = Stages([*getattr(args, "make_plugins", list)(), *plugins])
        if max_tokens_per_pass is not None and max_tokens_per_pass < 1:
            raise InputError(f"`max_tokens_per_pass` is {max_tokens_per_pass}, but must be 1 or more.")
        self._max_tokens_per_pass = max_tokens_per_pass
        if isinstance(train_dataset, Dataset):
            dataset_checks.first_row(train_dataset, "training set")
        if isinstance(model, str):
            settings.check_model_name(model, args)
        super().__init__(model, reward_funcs, args, train_dataset, *more_args, **kwargs)

        settings.check_settings(self, self._stages)
        self._set_up_generation()
        self._choose_update_path()
        self._pending_steps: set[int] = set()
        self._stages.setup(
            Run(
                args=self.args,
                tokenizer=self._tokenizer,
                stop_token_ids=self._stop_token_ids(),
                context_length=self._context_length,
                problems=self._training_problems,
                log=self._log_value,
                rng=random.Random(self.args.seed),
            )
        )

    @property
    def plugins(self) -> list[Plugin]:
        return list(self._stages.plugins)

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

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if hasattr(self.optimizer, "train"):  # schedule-free optimizers swap the weights that generation reads
            self.optimizer.train()
        passes = self._due_passes(inputs)
        loss = torch.zeros((), device=self.args.device)
        with self._meter.phase("update"), self._our_forward(model):
            for index, next_pass in enumerate(passes, start=1):
                with self._deferred_sync(model) if index < len(passes) else nullcontext():
                    # TRL's own `training_step` would count each pass as a micro-step.
                    loss += super(trl.GRPOTrainer, self).training_step(model, {"pass": next_pass}, num_items_in_batch)
                self._meter.totals["tokens/forwarded"] += next_pass.forwarded_tokens
        self._step += 1
        return loss

    def _due_passes(self, rows: list[dict[str, Any]]) -> list[Pass]:
        """Micro-steps wait until the weights or the batch are about to change, so their rows can be regrouped."""
        previous = self._buffered_inputs
        super()._prepare_inputs(rows)
        if self._buffered_inputs is not previous:
            self._update = self._plan([batch["row"].tolist() for batch in self._buffered_inputs])
            self._pending_steps.clear()

        step = self._step % self.args.steps_per_generation
        self._pending_steps.add(step)
        syncs = self.accelerator.sync_gradients
        if not (syncs or self._whole_micro_batches or step + 1 == self.args.steps_per_generation):
            return []
        passes = self._update.passes(self._pending_steps, self.accelerator.process_index)
        self._pending_steps.clear()
        # With nothing to train on, zero gradients must still reach the optimizer, as they do in TRL.
        return passes or ([Pass([])] if syncs else [])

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

    @contextmanager
    def _deferred_sync(self, model: nn.Module) -> Iterator[None]:
        """DeepSpeed steps its optimizer in any backward pass that is flagged as syncing."""
        state = self.accelerator.gradient_state
        syncs = state.sync_gradients
        can_wait = syncs and not self.is_deepspeed_enabled and not state.plugin_kwargs.get("sync_each_batch")
        state._set_sync_gradients(False)
        try:
            with self.accelerator.no_sync(model) if can_wait else nullcontext():
                yield
        finally:
            state._set_sync_gradients(syncs)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs if isinstance(inputs, dict) and "pass" in inputs else super()._prepare_inputs(inputs)

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None, None]:
        update = self._plan([self._prepare_inputs(inputs)["row"].tolist()])
        with torch.no_grad(), self.compute_loss_context_manager(), self._our_forward(model):
            passes = update.passes({0}, self.accelerator.process_index) or [Pass([])]
            return torch.stack([self.compute_loss(model, {"pass": each}) for each in passes]).sum(), None, None

    def _plan(self, rows_by_step: list[list[int]]) -> Update:
        """Run the plugins on the batch just generated. Every process derives the same plan."""
        places = {
            row: MicroBatch(step, process)
            for process, steps in enumerate(gather_object([rows_by_step]))
            for step, rows in enumerate(steps)
            for row in rows
        }
        groups = self._groups
        size = len(groups[0].rollouts)
        layout = {group.problem: [places[index * size + i] for i in range(size)] for index, group in enumerate(groups)}
        samples = [rollout for group in groups for rollout in group.rollouts if rollout.source is Source.POLICY]
        widest = max(len(r.prompt_ids) for r in samples) + max(len(r.completion_ids) for r in samples)
        max_tokens = self._max_tokens_per_pass or len(rows_by_step[0]) * widest
        planner = Planner(max_tokens, self._scorer.packed, self.accelerator.num_processes)

        if self.model.training:
            groups = self._stages.prepare(groups)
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
        return update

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
        with self._meter.phase("score"), self._our_forward(model):
            for shares in planner.deal(planner.split(rollouts)):
                mine = shares[self.accelerator.process_index]
                logps = self._scorer.score(model, mine or [FILLER]).logps.cpu()
                results += [(index[r], logps[row, : len(r.completion_ids)].clone()) for row, r in enumerate(mine)]
                self._meter.totals["tokens/forwarded"] += sum(map(planner.tokens, shares))
            return {rollouts[position]: logps for position, logps in gather_object(results)}

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        this_pass: Pass = inputs["pass"]
        rollouts = this_pass.rollouts or [FILLER]
        reweights = self.model.training and self._stages.using("reweight")
        loss_inputs, scores = to_loss_inputs(
            rollouts,
            self._scorer.score(model, rollouts, aux_loss=self.aux_loss_enabled),
            loss_rows=this_pass.loss_rows,
            on_policy=self._on_policy,
            has_sampler_logps=self.use_vllm or any(r.sampler_logps is not None for r in rollouts),
            token_weights=self._stages.token_weights if reweights else None,
        )
        loss_inputs["num_items_in_batch"] = torch.tensor(this_pass.main_tokens, device=scores.logps.device)
        with self._corrected_loss_metrics(has_tokens=this_pass.forwarded_tokens > 0):
            return super().compute_loss(scores, loss_inputs, return_outputs, num_items_in_batch) * this_pass.scale

    @contextmanager
    def _corrected_loss_metrics(self, has_tokens: bool) -> Iterator[None]:
        """The loss logs means over the forwarded tokens, which are not all that were sampled, and may be none."""
        earlier, self._metrics[self._mode] = self._metrics[self._mode], defaultdict(list)
        try:
            yield
        finally:
            logged, self._metrics[self._mode] = self._metrics[self._mode], earlier
        for name, values in logged.items():
            if name == "entropy" and self._mode in self._sampled_entropy:
                earlier[name].append(self._sampled_entropy[self._mode])
            elif has_tokens or not (name == "entropy" or name.startswith("sampling/")):
                earlier[name] += values

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if isinstance(model, Scores):
            return model.logps, model.entropies, model.aux_loss
        if self._is_generating:
            # TRL asks for old and reference log-probs before the rewards are known. `_plan` computes those it needs.
            return torch.zeros(len(input_ids), 0), None, None
        return super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
        )
