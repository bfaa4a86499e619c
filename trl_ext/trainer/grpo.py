"""The trainer. It passes each batch from a collector to a learner, and gives the passes to TRL's loss."""

import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, override

import torch
import trl
from accelerate.utils import is_peft_model
from datasets import Dataset
from torch import Tensor, nn
from trl.data_utils import is_conversational
from trl.trainer.utils import use_adapter

from trl_ext.collect.batch import Batch
from trl_ext.collect.chat_template import ChatTemplate, no_chat_template
from trl_ext.collect.episode import Episode
from trl_ext.collect.episode_config import EpisodeConfig
from trl_ext.collect.replies import ReplyParser
from trl_ext.collect.reward_functions import env as env_reward
from trl_ext.collect.seeds import DEFAULT_HELD_OUT_STATES, held_out_states
from trl_ext.data import checks as dataset_checks
from trl_ext.envs.protocol import Env
from trl_ext.errors import InputError
from trl_ext.learn.layout import evaluation_layout, shuffled_layout
from trl_ext.learn.learner import Learner
from trl_ext.learn.loss_counts import clipped_replay_tokens, masked_sampled_rows
from trl_ext.learn.loss_inputs import to_loss_inputs
from trl_ext.learn.recording import Recording
from trl_ext.learn.rollout_batch import RolloutBatch
from trl_ext.learn.stages import Stages
from trl_ext.learn.update import Pass
from trl_ext.models.adapter_base import complete_adapter_folder
from trl_ext.models.scoring import FILLER, Scores
from trl_ext.models.support import context_length, keep_4bit_layout
from trl_ext.monitors.collapse import CollapseDetector
from trl_ext.monitors.monitor import BatchEvent, Monitor
from trl_ext.plugin import Plugin
from trl_ext.processes import Processes
from trl_ext.random_state import evaluation_draws_undone
from trl_ext.reporting import Reporter
from trl_ext.rollout import Rollout, Source
from trl_ext.samplers.protocol import Sampler
from trl_ext.trainer import collecting, datasets, distributed, hub, set_up, settings, trl_adapter, vllm
from trl_ext.trainer.checkpointing import Checkpointing
from trl_ext.trainer.run_state import RunState
from trl_ext.trainer.sampling import sampler_for
from trl_ext.trainer.weight_files import dtypes_kept, load_renamed_weights, whole_state_dict


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, with the same arguments and the same update, made faster and open to plugins.

    Args:
        plugins: The methods to apply, in any order.
        env: A function that returns a fresh environment. With it, `reward_funcs` and `train_dataset` are optional.
        eval_env: Another, for evaluation.
        episodes: The settings of the episode loop, unless `args` has them.
        max_tokens_per_pass: The most tokens that one forward pass may hold. By default, as many as TRL's largest
            micro-batch would: `per_device_train_batch_size` times the longest prompt plus the longest sample.
        pass_reward: The name of the reward function that decides, for pass@k, whether a sample is correct.
        pass_threshold: The reward from which it is.
    """

    _tag_names = [*trl.GRPOTrainer._tag_names, "trl-ext"]  # noqa: RUF012
    _rows_before = 0
    _collected: Batch | None = None
    """These two pass through a subclass's `_generate_and_score_completions`, whose signature has no room for them."""

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: trl.GRPOConfig | None = None,
        train_dataset: Any = None,
        *more_args: Any,
        plugins: Sequence[Plugin] | None = None,
        env: Callable[[], Env] | None = None,
        eval_env: Callable[[], Env] | None = None,
        episodes: EpisodeConfig | None = None,
        max_tokens_per_pass: int | None = None,
        pass_reward: str | None = None,
        pass_threshold: float = 1.0,
        **kwargs: Any,
    ) -> None:
        plugins = plugins or ()
        if not isinstance(plugins, Sequence):
            raise InputError(f"`plugins` takes a list: write `plugins=[{plugins!r}]`.")
        if trl_adapter.is_overridden(self, "_compute_loss"):
            raise InputError(
                f"{type(self).__name__} overrides `_compute_loss`, which here sees regrouped rows and no token ids. "
                "Write the change as a plugin, or subclass `trl.GRPOTrainer`."
            )
        # A preset's config brings its plugins along, so that no trainer can ignore its fields.
        self._stages = Stages([*getattr(args, "make_plugins", list)(), *plugins])
        if max_tokens_per_pass is not None and max_tokens_per_pass < 1:
            raise InputError(f"`max_tokens_per_pass` is {max_tokens_per_pass}, but must be 1 or more.")
        self._max_tokens_per_pass = max_tokens_per_pass
        self._env, self._episode_config = env, settings.episode_config(args, episodes, env, eval_env)
        given_dataset = train_dataset
        if env is not None:
            reward_funcs = reward_funcs or env_reward
            if train_dataset is None:
                train_dataset = datasets.rows_for_new_states(args)
                if not more_args and kwargs.get("eval_dataset") is None:
                    kwargs["eval_dataset"] = held_out_states(DEFAULT_HELD_OUT_STATES)
        if isinstance(train_dataset, Dataset):
            dataset_checks.first_row(train_dataset, "training set")
        model, kwargs = set_up.model_for_trl(model, args, kwargs, has_tokenizer=len(more_args) > 1)
        has_unmasked_rows = bool(env or self._stages.using("propose", "extend", "record"))
        try:
            with vllm.sampling_masks_where_usable(args, has_unmasked_rows):
                super().__init__(model, reward_funcs, args, train_dataset, *more_args, **kwargs)
        except ValueError as error:
            tokenizer = getattr(self, "_tokenizer", None)
            if tokenizer is not None and not tokenizer.chat_template and is_conversational(next(iter(train_dataset))):
                raise no_chat_template() from error
            raise

        distributed.set_up_processes(self)
        settings.check_settings(self, self._stages)
        # TRL asks this when it writes the card. By then the folder may be gone, and its path pass for a Hub id.
        self._base_is_local = os.path.isdir(self.model.config.name_or_path)
        for each in filter(None, (self.model, self.ref_model)):
            keep_4bit_layout(each)
        if isinstance(model, str) and is_peft_model(self.model):  # or the adapter is later loaded onto `main`
            adapter = self.model.active_peft_config
            adapter.revision = (self.args.model_init_kwargs or {}).get("revision", adapter.revision)
        accelerator = self.accelerator
        self._processes = Processes(accelerator.process_index, accelerator.num_processes)
        self._reporter = Reporter(lambda: self._metrics[self._mode], accelerator.device, accelerator.is_main_process)
        self.checkpointing = Checkpointing(self, env, self._reporter.warn)
        self._has_trained = False
        engine_context = vllm.set_up_vllm(self, has_unmasked_rows) if self.use_vllm else None
        self._context_length = min(filter(None, (context_length(self.model), engine_context)), default=None)
        template_options = {"chat_template": self.chat_template, **self.chat_template_kwargs}
        self._template = ChatTemplate(self.processing_class, self.eos_token_ids, template_options)
        self._parser = ReplyParser(self._tokenizer)
        self._multi_turn = collecting.set_up_episodes(self, eval_env) if env is not None else {}
        datasets.check_datasets(self)
        self._scorer, self._whole_micro_batches = settings.update_path(self)
        self._max_tokens = max_tokens_per_pass or 1
        self._rollout_batch: RolloutBatch | None = None
        self._recording: Recording | None = None
        self._unrecorded: list[tuple[Sequence[Rollout], Tensor]] = []
        self._sampled_entropy: dict[str, float | None] = {}
        set_up.add_monitors(self, eval_env is None, pass_reward, pass_threshold)
        if trl_adapter.is_overridden(self, "compute_loss", GRPOTrainer):
            self._reporter.warn("`compute_loss` is overridden. It is called for each pass, not for each micro-batch.")
        for name, need in self.args.unused_settings(env is not None) if hasattr(args, "unused_settings") else ():
            self._reporter.warn(f"`{name}` has no effect without `{need}`.")
        self._rng = random.Random(self.args.seed)
        self._stages.setup(set_up.run_for_plugins(self, given_dataset))

    @property
    def plugins(self) -> list[Plugin]:
        return list(self._stages.plugins)

    @override
    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *args: Any,
        resume_with_changes: bool = False,
        **kwargs: Any,
    ) -> Any:
        """`resume_from_checkpoint="auto"` resumes if `output_dir` has a checkpoint, and starts otherwise.

        `resume_with_changes` allows another base model, training set, reward or optimizer than the checkpoint's.
        """
        if not self._has_trained:
            distributed.undo_evaluation_set_up(self)
        self._has_trained = True
        try:
            with (
                hub.listed_uploads_only(self.model, self.processing_class),
                self.checkpointing.training(resume_from_checkpoint, trial, resume_with_changes) as folder,
            ):
                return super().train(folder, trial, *args, **kwargs)
        finally:
            self._last_loaded_step = -1  # the best model may have been loaded

    def play(self, rows: Iterable[Mapping[str, Any]], num_samples: int = 1) -> Iterator[list[Episode]]:
        """Each row's episodes, without training or plugins. Several processes each yield their share of the rows."""
        if self._env is None:
            raise InputError("`play` needs a trainer with `env`.")
        if distributed.is_sharded(self.accelerator) and not self._has_trained:
            raise InputError(
                "FSDP and DeepSpeed set a model up only in `train()`, so it cannot play before that. Launch with DDP."
            )
        return collecting.played(self, rows, num_samples)

    # The parts, built from the settings as they are now

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _generation_index(self) -> int:
        return self._step // (self.args.steps_per_generation * self.num_iterations)

    @property
    def _is_mid_cycle(self) -> bool:
        return self._step % (self.args.steps_per_generation * self.num_iterations) != 0

    def _sampler(self) -> Sampler:
        return sampler_for(self)

    def _learner(self) -> Learner:
        return Learner(
            policy=self.model,
            reference=self._reference_model if self.beta != 0 else None,
            scorer=self._scorer,
            stages=self._stages,
            reporter=self._reporter,
            processes=self._processes,
            args=self.args,
            loss_type=self.loss_type,
            has_entropy_bonus=self._entropy_bonus_enabled,
            whole_micro_batches=self._whole_micro_batches,
            max_tokens=self._max_tokens,
            temperature=self.temperature,
            sampler_filters=vllm.filters(self),
        )

    @contextmanager
    def _reference_model(self) -> Iterator[nn.Module]:
        if self.ref_model is not None:
            yield self.ref_model
            return
        adapted = self.accelerator.unwrap_model(self.model)
        with use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
            yield self.model

    # From rows to a planned batch

    def _collect(self, rows: list[dict[str, Any]], rows_before: int = 0) -> Batch:
        self._rows_before, self._collected = rows_before, None
        if trl_adapter.is_overridden(self, "_generate_and_score_completions", GRPOTrainer):
            return trl_adapter.from_trl_batch(self._generate_and_score_completions(rows), self._collected)
        return collecting.collected(self, rows, rows_before)

    @override
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """Called only by a subclass that overrides it."""
        self._collected = batch = collecting.collected(self, inputs, self._rows_before)
        self._logs = trl_adapter.as_trl_logs(batch, self.reward_func_names)
        pad_id, device = self._tokenizer.pad_token_id, self.accelerator.device
        return trl_adapter.as_trl_batch(batch, pad_id, self.mask_truncated_completions, device)

    def _plan(self, rows: list[dict[str, Any]]) -> tuple[Batch, RolloutBatch]:
        is_training = self.model.training
        chooses = is_training and self._stages.using("choose")
        if chooses and len(rows) != len(rows := datasets.own_rows(self, self._stages.choose([]))):
            raise ValueError(f"{self._stages.names('choose')} must begin by choosing one whole batch of problems.")
        batch = self._collect(rows)
        if is_training:
            masks = self.mask_truncated_completions
            lengths = [0 if masks and c.is_cut else len(c.rollout.completion_ids) for c in batch.own.values()]
            layout = shuffled_layout(batch.groups, lengths, self._step, self.args, self._processes)
        else:
            layout = evaluation_layout(batch.groups, self._processes)
        while chooses and (problems := self._stages.choose(batch.groups)):
            batch = batch.followed_by(self._collect(datasets.own_rows(self, problems), len(batch.facts)))

        samples = [rollout for rollout in batch.rollouts if rollout.source is Source.POLICY]
        widest = max(len(r.prompt_ids) for r in samples) + max(len(r.completion_ids) for r in samples)
        micro_batch = len(rows) // (self.args.steps_per_generation if is_training else 1)
        self._max_tokens = self._max_tokens_per_pass or micro_batch * widest
        learner = self._learner()
        planned = learner.plan(batch.groups, layout)

        if is_training:
            prompt_tokens = sum(len(rollout.prompt_ids) for rollout in batch.rollouts)
            self.state.num_input_tokens_seen += prompt_tokens + sum(facts.length for facts in batch.facts)
        self._metrics[self._mode]["num_tokens"] = [self.state.num_input_tokens_seen]
        self._sampled_entropy[self._mode] = batch.entropy
        event = BatchEvent(batch, planned.groups, is_training, self.state.global_step, self._generation_index, learner)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, Monitor):
                callback.on_batch(event)
        return batch, planned

    def _begin_update(self, planned: RolloutBatch) -> None:
        self._rollout_batch, self._update = planned, self._learner().update(planned)
        self._pending_steps: set[int] = set()

    def _record(self) -> None:
        """Shows plugins the generated groups, once they have every log-prob that they need."""
        if self._recording is not None and self._recording.is_complete:
            self._stages.record(self._recording.groups())
            self._recording = None

    # From a planned batch to gradients

    @override
    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        if hasattr(self.optimizer, "train"):  # schedule-free optimizers swap the weights that generation reads
            self.optimizer.train()
        if self._rollout_batch is None or not self._is_mid_cycle:
            batch, planned = self._plan(inputs)
            self._recording = self._learner().recording(batch.groups, planned)
            self._record()
            self._begin_update(planned)
        passes, totals = self._due_passes(), self._reporter.totals
        loss = torch.zeros((), device=self.args.device)
        self._unrecorded.clear()
        with self._reporter.timed("update"), self._scorer.kernels(model) if passes else nullcontext():
            for index, next_pass in enumerate(passes, start=1):
                with self._deferred_sync(model) if index < len(passes) else nullcontext():
                    # TRL's own `training_step` would count each pass as a micro-step.
                    loss += super(trl.GRPOTrainer, self).training_step(model, {"pass": next_pass}, num_items_in_batch)
                totals["tokens/forwarded"] += next_pass.forwarded_tokens
                totals["passes_with_advantage"] += next_pass.has_advantage
        if self._recording is not None:
            for rollouts, logps in self._unrecorded:  # only now, since each copy waits for the device
                self._recording.add(dict(zip(rollouts, logps.cpu(), strict=False)))
        self._step += 1
        if self._recording is not None and self._step % self.args.steps_per_generation == 0:
            self._recording.merge(self._processes.gather([self._recording.logps]))
            self._record()
        return loss

    def _due_passes(self) -> list[Pass]:
        """Micro-steps wait until the weights or the batch are about to change, so their rows can be regrouped."""
        assert self._rollout_batch is not None
        step = self._step % self.args.steps_per_generation
        self._pending_steps.add(step)
        self._reporter.totals["kept_groups"] += len(self._rollout_batch.groups)
        syncs = self.accelerator.sync_gradients
        if not (syncs or self._whole_micro_batches or step + 1 == self.args.steps_per_generation):
            return []
        passes = self._update.passes(self._pending_steps, self._processes.index)
        self._pending_steps.clear()
        # With nothing to train on, zero gradients must still reach the optimizer, as they do in TRL.
        return passes or ([Pass([])] if syncs else [])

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

    @override
    def _prepare_inputs(self, inputs: Any) -> Any:
        """TRL's would sample here."""
        return inputs

    @override
    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None, None]:
        _, planned = self._plan(inputs)
        passes = self._learner().update(planned).passes({0}, self._processes.index) or [Pass([])]
        with torch.no_grad(), self.compute_loss_context_manager(), self._scorer.kernels(model):
            loss = torch.stack([self.compute_loss(model, {"pass": each}) for each in passes]).sum()
        # Of the last batch, transformers may keep only the first processes' losses.
        return self.accelerator.reduce(loss, reduction="mean"), None, None

    @override
    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        this_pass: Pass = inputs["pass"]
        rollouts, is_training, totals = this_pass.rollouts or [FILLER], self.model.training, self._reporter.totals
        loss_inputs, scores = to_loss_inputs(
            rollouts,
            self._scorer.score(model, rollouts, aux_loss=self.aux_loss_enabled),
            loss_rows=this_pass.loss_rows,
            on_policy=self._learner().on_policy,
            has_sampler_logps=self.use_vllm or any(r.sampler_logps is not None for r in rollouts),
            token_weights=self._stages.token_weights if is_training and self._stages.using("reweight") else None,
            entropy_weight=this_pass.entropy_weight if self._entropy_bonus_enabled else None,
        )
        loss_inputs["num_items_in_batch"] = scores.logps.new_full((), this_pass.main_tokens, dtype=torch.long)
        if self._recording is not None and is_training:
            self._unrecorded.append((rollouts, scores.logps.detach()))
        # These sums stay on the device until the step ends.
        if this_pass.replayed_tokens:
            clipped = clipped_replay_tokens(rollouts, scores.logps, loss_inputs, self.args)
            totals["clipped_replay"] += self.accelerator.reduce(clipped, reduction="sum")
            totals["replayed_tokens"] += this_pass.replayed_tokens
        if self.use_vllm and self.vllm_importance_sampling_correction and is_training:
            masked, sampled = self.accelerator.reduce(masked_sampled_rows(rollouts, loss_inputs, self.args), "sum")
            totals["masked_rows"] += masked
            totals["sampled_rows"] += sampled
        # The loss logs means over the forwarded tokens, which are not all that were sampled, and may be none.
        misleading: tuple[str, ...] = () if this_pass.forwarded_tokens else ("entropy", "sampling")
        if (entropy := self._sampled_entropy.get(self._mode)) is not None:
            self._reporter.log("entropy", entropy)
            misleading += ("entropy",)
        with trl_adapter.metrics_set_aside(self, keep=lambda name: name.partition("/")[0] not in misleading):
            return super().compute_loss(scores, loss_inputs, return_outputs, num_items_in_batch) * this_pass.scale

    @override
    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's loss is given our scores in place of the model."""
        if isinstance(model, Scores):
            return model.logps, model.entropies, model.aux_loss
        return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)

    @override
    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """The last hook before the optimizer, which leaves alone any weight that has no gradient."""
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        # A float16 loss scaler skips such steps by itself, and DeepSpeed has stepped already.
        if self.accelerator.scaler is None and not self.is_deepspeed_enabled and not math.isfinite(grad_norm):
            model.zero_grad(set_to_none=True)
            self._reporter.totals["passes_with_advantage"] = 0
            self._reporter.warn(f"Step {self.state.global_step + 1} was skipped: its gradient is not finite.")
        elif not self._reporter.totals["kept_groups"]:  # momentum and weight decay would move the weights even so
            model.zero_grad(set_to_none=True)
        return grad_norm

    # Evaluation and logs

    @override
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with evaluation_draws_undone(self._rng, self.accelerator.device, self.is_in_train):
            return super().evaluate(*args, **kwargs)

    @override
    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if self._env is None or dataset is None:
            return super().get_eval_dataloader(eval_dataset)
        return super().get_eval_dataloader(datasets.with_held_out_seeds(dataset))

    @override
    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._pass_at_k.groups.clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics.update(
            {f"{metric_key_prefix}_{name}": value for name, value in self._pass_at_k.metrics().items()}
        )
        return output

    @override
    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self._logs = self._table.columns()
        super().log(logs, *args, **kwargs)

    # Checkpoints and the Hub

    @override
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return self.checkpointing.loader.note_settings(super().create_optimizer(*args, **kwargs))

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with whole_state_dict(self.accelerator, self.is_fsdp_enabled and not (_internal_call and output_dir)):
            super().save_model(output_dir, _internal_call)

    @override
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.checkpointing.save(partial(super()._save_checkpoint, model, trial))

    @override
    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        if distributed.is_sharded(self.accelerator) or not load_renamed_weights(self.model, folder):
            with dtypes_kept(self.model):
                super()._load_from_checkpoint(folder, model)

    @override
    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.checkpointing.loader.start(*super()._init_training_state(*args, **kwargs))

    @override
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if is_peft_model(model := self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
            complete_adapter_folder(model, output_dir or self.args.output_dir, state_dict, self.args.trust_remote_code)

    def _state(self) -> RunState:
        return RunState(
            micro_steps=self._step,
            cycle=self._rollout_batch if self._is_mid_cycle else None,
            rng=self._rng.getstate(),
            effective_steps=self._meter.effective_steps,
            collapse_watch=asdict(self._collapse.detector),
            entropy_control=(self.entropy_coef, self._last_world_entropy) if self.use_adaptive_entropy else None,
        )

    def _restore(self, state: RunState) -> None:
        """Called as every `train()` begins, resumed or not. It also clears what an abandoned step has left."""
        self._step, self._meter.effective_steps = state.micro_steps, state.effective_steps
        self._rng.setstate(state.rng)
        self._rollout_batch = self._recording = self._entropy_window_stats = None
        # vLLM is synced when the step's number changes, and loading a checkpoint changes the weights without that.
        self._last_loaded_step = -1
        self._collapse.detector = CollapseDetector(**state.collapse_watch or {})
        if self.use_adaptive_entropy and state.entropy_control:
            self.entropy_coef, self._last_world_entropy = state.entropy_control
        if state.cycle is not None:
            self._max_tokens = self._max_tokens_per_pass or state.cycle.max_tokens
            self.model.train()  # which decides where metrics go
            # `beta` may have been 0 before.
            self._begin_update(self._learner().with_reference_logps(replace(state.cycle, max_tokens=self._max_tokens)))

    @override
    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with hub.listed_uploads_only(self.model, self.processing_class):
            return super().push_to_hub(*args, **kwargs)

    @override
    def create_model_card(self, model_name: Any = None, dataset_name: Any = None, tags: Any = None) -> None:
        super().create_model_card(*hub.card_names(model_name, dataset_name), tags)
        if self.is_world_process_zero():
            hub.complete_card(self.args.output_dir, self.model, self.plugins, self._base_is_local)
