"""Saves what a run needs to go on exactly, beside transformers' own checkpoint, and restores it."""

import copy
import random
from dataclasses import asdict, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, override

from safetensors import safe_open
from torch import Tensor, nn
from transformers import set_seed

from trl_ext.engine.cycle import Cycle
from trl_ext.episodes.collapse import CollapseWatch
from trl_ext.errors import InputError
from trl_ext.trainer.checkpoint_folders import checkpoint_to_resume, later_checkpoints, replacing
from trl_ext.trainer.evaluation import EvaluatingTrainer
from trl_ext.trainer.generators import global_generators_kept
from trl_ext.trainer.state_file import FILE_NAME, START_AFRESH, Sections, read_state, write_state


class ResumingTrainer(EvaluatingTrainer):
    _rng: random.Random
    _buffered_inputs: Any
    use_adaptive_entropy: bool
    _saved: tuple[dict[str, Any], Sections] | None = None
    """The state file's contents, from when they are read until they are restored."""
    _epoch = _epoch_start = 0
    """The pass over the data that is under way, and the count of micro-steps at which it began."""

    @override
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = checkpoint_to_resume(resume_from_checkpoint, self.args.output_dir)
        if folder and (later := later_checkpoints(Path(folder), Path(self.args.output_dir))):
            self._say_once(
                f"{later[-1]} is later than the checkpoint being resumed. Until this run passes it, "
                "`resume_from_checkpoint=True` returns to it. Move it away, or use another `output_dir`."
            )
        self._has_own_optimizer = self.optimizer is not None and not self.state.global_step
        self._step, self._buffered_inputs = 0, None
        # vLLM is synced when the step's number changes, and loading a checkpoint changes the weights without that.
        self._last_loaded_step = -1
        try:
            return super().train(folder, *args, **kwargs)
        finally:
            self._last_loaded_step = -1

    @override
    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """An evaluation after a save, at the end of an epoch, would draw numbers that the resumed run does not."""
        state = self._rng.getstate()
        try:
            with global_generators_kept(self.accelerator.device):
                return super()._evaluate(*args, **kwargs)
        finally:
            self._rng.setstate(state)

    @override
    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> Any:
        skipped = kwargs["steps_trained_in_current_epoch"] if epoch == kwargs["epochs_trained"] else 0
        if self._buffered_inputs is None and not self.args.ignore_data_skip:  # as TRL is about to
            self._step = self.state.global_step * self.args.gradient_accumulation_steps
        self._epoch, self._epoch_start = epoch, self._step - skipped
        # On several processes, the loader that skips batches hides its sampler, which would shuffle as in epoch 0.
        if hasattr(train_dataloader, "set_epoch"):
            train_dataloader.set_epoch(epoch)
        return super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **kwargs)

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """With a sharded state dict, transformers writes no model. Only checkpoints should stay sharded."""
        if not self.is_fsdp_enabled or (_internal_call and output_dir is not None):
            return super().save_model(output_dir, _internal_call)
        state = self.accelerator.state
        plugin, state.fsdp_plugin = state.fsdp_plugin, copy.copy(state.fsdp_plugin)
        state.fsdp_plugin.state_dict_config = state.fsdp_plugin.optim_state_dict_config = None
        state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        try:
            return super().save_model(output_dir, _internal_call)
        finally:
            state.fsdp_plugin = plugin

    @override
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        # TRL would write the entropy controller's file after the older checkpoints are gone. Our state holds it.
        adapts, self.use_adaptive_entropy = self.use_adaptive_entropy, False
        try:
            with replacing(folder, self.args.should_save):
                self.accelerator.wait_for_everyone()
                super()._save_checkpoint(model, trial)
        finally:
            self.use_adaptive_entropy = adapts

    @override
    def _save_rng_state(self, output_dir: str) -> None:
        """Every process's last write before the checkpoint is marked whole."""
        super()._save_rng_state(output_dir)
        if self.args.should_save:
            write_state(Path(output_dir, FILE_NAME), *self._state())
        self.accelerator.wait_for_everyone()

    @property
    def _stateful_plugins(self) -> dict[str, Any]:
        return {type(plugin).__name__: plugin for plugin in self._stages.using("state_dict")}

    @property
    def _schedule(self) -> dict[str, int]:
        names = ("steps_per_generation", "gradient_accumulation_steps", "num_iterations", "num_generations")
        return {name: getattr(self.args, name) for name in (*names, "generation_batch_size", "world_size")}

    @property
    def _is_mid_cycle(self) -> bool:
        return self._step % (self.args.steps_per_generation * self.num_iterations) != 0

    def _state(self) -> tuple[dict[str, Any], Sections]:
        sections = {}
        for name, plugin in self._stateful_plugins.items():
            sections[f"plugin.{name}"] = state = plugin.state_dict()
            if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
                raise TypeError(f"{name}.state_dict must return tensors only, and `{others[0]}` is not one.")
        values = {
            "plugins": list(self._stateful_plugins),
            "rng": self._rng.getstate(),
            "effective_steps": self._meter.effective_steps,
            "micro_steps": self._step,
            "epoch": self._epoch,
            "micro_steps_in_epoch": self._step - self._epoch_start,
            "schedule": self._schedule,
        }
        if self._is_mid_cycle:
            values["cycle"], sections["cycle"] = self._cycle.encode()
        if self._watch is not None:
            values["collapse_watch"] = asdict(self._watch)
        if self.args.use_adaptive_entropy:
            values["entropy_control"] = self.entropy_coef, self._last_world_entropy
        if self.args.sync_ref_model and not self._is_sharded:
            sections["reference"] = self.ref_model.state_dict()
        return values, sections

    @override
    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        if self._load_renamed_weights(folder):
            return
        dtypes = {name: weight.dtype for name, weight in self.model.named_parameters()}
        super()._load_from_checkpoint(folder, model)
        for name, weight in self.model.named_parameters():
            if weight.dtype != dtypes.get(name, weight.dtype):  # PEFT widens QLoRA's bfloat16 adapters as it loads
                weight.data = weight.data.to(dtypes[name])

    @override
    def _load_best_model(self) -> None:
        if not self._load_renamed_weights(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_renamed_weights(self, folder: str) -> bool:
        """Some weights, such as experts', are saved under other names than they have. transformers would skip them."""
        if self._is_sharded:
            return False
        names = set()
        for path in Path(folder).glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                names |= set(file.keys())
        if names <= self.model.state_dict().keys():
            return False
        widest = max((weight.dtype for weight in self.model.parameters()), key=lambda dtype: dtype.itemsize)
        self.model.load_state_dict(type(self.model).from_pretrained(folder, dtype=widest).state_dict())
        return True

    @override
    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, folder: str | None, trial: Any
    ) -> tuple[int, int]:
        """The epoch to begin with, and how many of its micro-steps to skip."""
        epoch, skipped = super()._init_training_state(max_steps, steps_per_epoch, epochs, folder, trial)
        if folder is None:
            return epoch, skipped
        path = Path(folder, FILE_NAME)
        self._saved = read_state(path) if path.exists() else None
        if self.state.global_step >= max_steps:  # transformers would take one more step
            return epochs, 0
        if self._saved and not hasattr(self.train_dataset, "__len__") and not self.args.ignore_data_skip:
            # transformers takes a stream to be in its first pass.
            values = self._saved[0]
            if (in_epoch := self._rescaled(values["micro_steps_in_epoch"], values["schedule"])) is not None:
                return values["epoch"], in_epoch
        return epoch, skipped

    @override
    def _load_rng_state(self, folder: str | None) -> None:
        """A process that has no file of its own would otherwise repeat the numbers of the run's first steps."""
        place = f"{self.args.seed} {self.state.global_step} {self.args.process_index}"
        set_seed(random.Random(place).getrandbits(32))
        super()._load_rng_state(folder)

    @override
    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        super()._load_optimizer_and_scheduler(folder)
        if folder is None:
            return
        has_optimizer = any(Path(folder).glob("optimizer*")) and Path(folder, "scheduler.pt").exists()
        if not (has_optimizer or self.is_deepspeed_enabled):
            self._say_once(
                f"{folder} lacks the optimizer's or the scheduler's file, so the optimizer and the learning rate's "
                "schedule start afresh."
            )
        rates = {group["initial_lr"] for group in self.optimizer.param_groups if "initial_lr" in group}
        if rates and self.args.learning_rate not in rates and not self._has_own_optimizer:
            self._say_once(
                f"`learning_rate` is {self.args.learning_rate:g}, but the run resumes at the checkpoint's "
                f"{max(rates):g}. To change it, start a new run with the checkpoint as the model."
            )
        saved, self._saved = self._saved, None
        if self.args.sync_ref_model:
            if self._is_sharded or saved is None or "reference" not in saved[1]:
                raise InputError(
                    f"`sync_ref_model` cannot resume from {folder}: the moving reference is saved in {FILE_NAME}, "
                    f"only with that setting on, and not under FSDP or DeepSpeed. {START_AFRESH}"
                )
            self.ref_model.load_state_dict(saved[1]["reference"])
        path, plugins = Path(folder, FILE_NAME), self._stateful_plugins
        if saved is None:
            if plugins:
                raise InputError(f"{path} is missing, so {' and '.join(plugins)} cannot be restored. {START_AFRESH}")
            self._say_once(f"{folder} has no {FILE_NAME}, so any unfinished generation is sampled again.")
            return
        values, sections = saved
        if values["plugins"] != list(plugins):
            raise InputError(
                f"{path} holds the state of {values['plugins']}, but this run needs that of {list(plugins)}. Use the "
                "same plugins, or start a new run with this checkpoint as the model."
            )
        for name, plugin in plugins.items():
            plugin.load_state_dict(sections[f"plugin.{name}"])
        version, words, spare_gaussian = values["rng"]
        self._rng.setstate((version, tuple(words), spare_gaussian))
        self._meter.effective_steps = values["effective_steps"]
        if self._watch is not None:
            self._watch = CollapseWatch(**values.get("collapse_watch", {}))
        if self.args.use_adaptive_entropy and "entropy_control" in values:
            self.entropy_coef, self._last_world_entropy = values["entropy_control"]
        if not self.args.ignore_data_skip:
            self._restore_cycle(values, sections)

    def _rescaled(self, micro_steps: int, then: dict[str, int]) -> int | None:
        """A count under an earlier schedule, in this run's micro-steps; `None` if the batches are not the same."""
        now = self._schedule

        def rhythm(schedule: dict[str, int]) -> tuple:
            updates = Fraction(schedule["steps_per_generation"], schedule["gradient_accumulation_steps"])
            return updates, schedule["num_iterations"], schedule["num_generations"], schedule["generation_batch_size"]

        count = Fraction(micro_steps * now["steps_per_generation"], then["steps_per_generation"])
        return int(count) if rhythm(then) == rhythm(now) and count.denominator == 1 else None

    def _restore_cycle(self, values: dict[str, Any], sections: Sections) -> None:
        then, now = values["schedule"], self._schedule
        if (step := self._rescaled(values["micro_steps"], then)) is None:
            changes = ", ".join(f"`{name}` from {then[name]} to {now[name]}" for name in now if then[name] != now[name])
            self._say_once(
                f"The batches have changed since the checkpoint ({changes}), so the run goes on from another place in "
                "the data, and samples any unfinished generation again. To go on from the same place, keep processes "
                "x `per_device_train_batch_size` x `gradient_accumulation_steps` as it was."
            )
            return
        # Given any buffer, TRL keeps our count of micro-steps. Its own guess is wrong after an epoch's short last step.
        self._step, self._buffered_inputs = step, [None] * now["steps_per_generation"]
        if "cycle" not in values:
            return
        cycle = Cycle.decode(values["cycle"], sections["cycle"])
        if then != now:
            cycle = cycle.dealt_anew(now["steps_per_generation"], now["world_size"])
        # A run that ran out of memory is resumed with smaller passes.
        pieces_then, pieces_now = (each["steps_per_generation"] * each["world_size"] for each in (then, now))
        self._max_tokens = self._max_tokens_per_pass or max(cycle.max_tokens * pieces_then // pieces_now, 1)
        cycle = replace(cycle, max_tokens=self._max_tokens)
        self.model.train()  # which decides where metrics go
        if self.beta != 0:  # it may have been 0 before
            cycle = self._with_reference_logps(cycle)
        self._begin_cycle(cycle)
