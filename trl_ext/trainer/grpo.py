"""The trainer: TRL's loss over our own passes through the model."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, override

import torch
import trl
from accelerate.utils import is_peft_model
from datasets import Dataset
from torch import Tensor, nn

from trl_ext.data import checks as dataset_checks
from trl_ext.engine.loss_inputs import to_loss_inputs
from trl_ext.engine.scoring import FILLER, Scores
from trl_ext.engine.stages import Stages
from trl_ext.engine.support import context_length, keep_4bit_layout
from trl_ext.engine.update import Pass
from trl_ext.envs.protocol import Env
from trl_ext.episodes.config import EpisodeConfig
from trl_ext.episodes.seeds import DEFAULT_HELD_OUT_STATES, held_out_states
from trl_ext.errors import InputError
from trl_ext.plugin import Plugin, Run
from trl_ext.trainer import settings
from trl_ext.trainer.episodes import env as env_reward
from trl_ext.trainer.episodes import rows_for_new_states
from trl_ext.trainer.hub import PublishingTrainer
from trl_ext.trainer.metrics import clipped_replay_tokens, masked_sampled_rows
from trl_ext.trainer.resuming import ResumingTrainer
from trl_ext.trainer.vllm import sampling_masks_where_usable


class GRPOTrainer(PublishingTrainer, ResumingTrainer):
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
        if type(self)._compute_loss is not trl.GRPOTrainer._compute_loss:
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
                train_dataset = rows_for_new_states(args)
                if not more_args and kwargs.get("eval_dataset") is None:
                    kwargs["eval_dataset"] = held_out_states(DEFAULT_HELD_OUT_STATES)
        if isinstance(train_dataset, Dataset):
            dataset_checks.first_row(train_dataset, "training set")
        if isinstance(model, str):
            settings.check_model_name(model, args)
        try:
            adds_or_stores = self._stages.using("propose", "extend", "record")
            with sampling_masks_where_usable(args, has_unmasked_rows=bool(adds_or_stores or env)):
                super().__init__(model, reward_funcs, args, train_dataset, *more_args, **kwargs)
        except ValueError as error:
            if "chat_template is not set" not in str(error):
                raise
            raise InputError(
                "The prompts are chat messages, but the model's tokenizer has no chat template. Use an "
                "instruction-tuned model, set `tokenizer.chat_template` (in a recipe, `chat_template_path`), or give "
                "the prompts as strings."
            ) from error

        settings.check_settings(self, self._stages)
        for each in filter(None, (self.model, self.ref_model)):
            keep_4bit_layout(each)
        if isinstance(model, str) and is_peft_model(self.model):  # or the adapter is later loaded onto `main`
            adapter = self.model.active_peft_config
            adapter.revision = (self.args.model_init_kwargs or {}).get("revision", adapter.revision)
        self._set_up_vllm()
        self._context_length = context_length(self.model)
        if env is not None:
            self._set_up_episodes(eval_env)
        self._set_up_generation()
        self._set_up_diagnostics()
        self._set_up_evaluation(pass_reward, pass_threshold)
        self._choose_update_path()
        if type(self).compute_loss is not GRPOTrainer.compute_loss:
            self._say_once("`compute_loss` is overridden. It is called for each pass, not for each micro-batch.")
        for name, need in self.args.unused_settings(env is not None) if hasattr(args, "unused_settings") else ():
            self._say_once(f"`{name}` has no effect without `{need}`.")
        self._rng = random.Random(self.args.seed)
        self._stages.setup(
            Run(
                args=self.args,
                tokenizer=self._tokenizer,
                stop_token_ids=self._stop_token_ids(),
                context_length=self._context_length,
                samples_per_group=self.num_generations - bool(self._stages.using("propose")),
                dataset=given_dataset,
                problems=self._training_problems,
                held_out_questions=lambda: dataset_checks.questions_of(self.eval_dataset),
                entropies=self._entropies,
                log=self._log_value,
                warn=self._say_once,
                step=lambda: self.state.global_step,
                rng=self._rng,
                new_value_model=self._new_value_model,
            )
        )

    @property
    def plugins(self) -> list[Plugin]:
        return list(self._stages.plugins)

    @override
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
                self._meter.totals["passes_with_advantage"] += next_pass.has_advantage
        self._step += 1
        if self._step % self.args.steps_per_generation == 0:
            self._finish_recording()
        totals = self._meter.totals
        if self.accelerator.sync_gradients and totals["masked_rows"] > totals["sampled_rows"] / 2:
            self._say_once(
                "vLLM's importance sampling correction masked most sampled rows (see `sampling/masked_rows`), and "
                "those teach nothing. With long completions, try `vllm_importance_sampling_mode='token_truncate'`."
            )
        return loss

    def _due_passes(self, rows: list[dict[str, Any]]) -> list[Pass]:
        """Micro-steps wait until the weights or the batch are about to change, so their rows can be regrouped."""
        previous = self._buffered_inputs
        is_due = previous is None or not self._is_mid_cycle
        super()._prepare_inputs(self._opening_rows(rows) if is_due else rows)
        if self._buffered_inputs is not previous:
            self._begin_cycle(self._plan(self._buffered_inputs))

        step = self._step % self.args.steps_per_generation
        self._pending_steps.add(step)
        self._meter.totals["kept_groups"] += len(self._cycle.groups)
        syncs = self.accelerator.sync_gradients
        if not (syncs or self._whole_micro_batches or step + 1 == self.args.steps_per_generation):
            return []
        passes = self._update.passes(self._pending_steps, self.accelerator.process_index)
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
        return inputs if isinstance(inputs, dict) and "pass" in inputs else super()._prepare_inputs(inputs)

    @override
    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None, None]:
        update = self._update_for(self._plan([self._prepare_inputs(inputs)]))
        with torch.no_grad(), self.compute_loss_context_manager(), self._our_forward(model):
            passes = update.passes({0}, self.accelerator.process_index) or [Pass([])]
            loss = torch.stack([self.compute_loss(model, {"pass": each}) for each in passes]).sum()
        # Of the last batch, transformers may keep only the first processes' losses.
        return self.accelerator.reduce(loss, reduction="mean"), None, None

    @override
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
            entropy_weight=this_pass.entropy_weight if self._entropy_bonus_enabled else None,
        )
        loss_inputs["num_items_in_batch"] = torch.tensor(this_pass.main_tokens, device=scores.logps.device)
        if self._recording is not None and self.model.training:
            self._recording.add(dict(zip(rollouts, scores.logps.detach().cpu(), strict=False)))
        if this_pass.replayed_tokens:
            clipped = clipped_replay_tokens(rollouts, scores.logps, loss_inputs, self.args)
            self._meter.totals["clipped_replay"] += float(self.accelerator.reduce(clipped, reduction="sum"))
            self._meter.totals["replayed_tokens"] += this_pass.replayed_tokens
        if self.use_vllm and self.vllm_importance_sampling_correction and self.model.training:
            counts = masked_sampled_rows(rollouts, loss_inputs, self.args)
            masked, sampled = self.accelerator.reduce(counts, reduction="sum").tolist()
            self._meter.totals["masked_rows"] += masked
            self._meter.totals["sampled_rows"] += sampled
        with self._corrected_loss_metrics(has_tokens=this_pass.forwarded_tokens > 0):
            return super().compute_loss(scores, loss_inputs, return_outputs, num_items_in_batch) * this_pass.scale

    @contextmanager
    def _corrected_loss_metrics(self, has_tokens: bool) -> Iterator[None]:
        """The loss logs means over the forwarded tokens, which are not all that were sampled, and may be none."""
        earlier = self._swap_metrics()
        try:
            yield
        finally:
            logged = self._swap_metrics(earlier)
        for name, values in logged.items():
            if name == "entropy" and self._mode in self._sampled_entropy:
                earlier[name].append(self._sampled_entropy[self._mode])
            elif has_tokens or not (name == "entropy" or name.startswith("sampling/")):
                earlier[name] += values

    @override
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

    @override
    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """The last hook before the optimizer, which leaves alone any weight that has no gradient."""
        grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        # A float16 loss scaler skips such steps by itself, and DeepSpeed has stepped already.
        if self.accelerator.scaler is None and not self.is_deepspeed_enabled and not math.isfinite(grad_norm):
            model.zero_grad(set_to_none=True)
            self._meter.totals["passes_with_advantage"] = 0
            self._say_once(f"Step {self.state.global_step + 1} was skipped: its gradient is not finite.")
        elif not self._meter.totals["kept_groups"]:  # momentum and weight decay would move the weights even so
            model.zero_grad(set_to_none=True)
        return grad_norm
