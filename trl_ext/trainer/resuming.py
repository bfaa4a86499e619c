"""Puts a run where its checkpoint left it, and keeps count of its place in the data."""

import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, override

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, set_seed

from trl_ext.errors import InputError
from trl_ext.trainer.distributed import is_sharded
from trl_ext.trainer.run_state import RunState, decode_state, rescaled, schedule_of, stateful
from trl_ext.trainer.state_file import FILE_NAME, START_AFRESH, Sections, read_state
from trl_ext.trainer.weight_files import load_renamed_weights

_APPLIED = ("weight_decay", "betas", "eps")


class Loader(TrainerCallback):
    """Serves one call of `train()`. `folder` is the checkpoint that it resumes, if any."""

    def __init__(self, trainer: Any, folder: str | None, say: Callable[[str], None]) -> None:
        self._trainer, self._args, self._say = trainer, trainer.args, say
        self.folder = Path(folder) if folder else None
        self._saved: tuple[dict[str, Any], Sections] | None = None
        self._has_own_optimizer = trainer.optimizer is not None and not trainer.state.global_step
        self._optimizer_settings: list[dict[str, Any]] = []
        self._rates: list[float] = []
        self._epoch = self._epoch_start = self._skipped = 0
        """The pass over the data that is under way, the count of micro-steps at which it began, and those skipped."""

    def place(self, micro_steps: int) -> dict[str, int]:
        return {"epoch": self._epoch, "micro_steps_in_epoch": micro_steps - self._epoch_start}

    def start(self, epoch: int, skipped: int) -> tuple[int, int]:
        """Corrects transformers' first epoch, and how many of its micro-steps to skip."""
        state = self._trainer.state
        if self.folder and (self.folder / FILE_NAME).exists():
            self._saved = read_state(self.folder / FILE_NAME)
        if self.folder and state.global_step >= state.max_steps:  # transformers would take one more step
            epoch, skipped = state.num_train_epochs, 0
        elif self._saved and not hasattr(self._trainer.train_dataset, "__len__") and not self._args.ignore_data_skip:
            values = self._saved[0]  # transformers takes a stream to be in its first pass
            in_epoch = rescaled(values["micro_steps_in_epoch"], values["schedule"], schedule_of(self._args))
            epoch, skipped = (epoch, skipped) if in_epoch is None else (values["epoch"], in_epoch)
        self._epoch, self._skipped = epoch - 1, skipped
        return epoch, skipped

    def note_settings(self, optimizer: Any) -> Any:
        """Of a new optimizer, since loading the checkpoint's state replaces them."""
        if not self._has_own_optimizer:
            groups = optimizer.param_groups
            self._optimizer_settings = [{name: each[name] for name in _APPLIED if name in each} for each in groups]
            self._rates = [each.get("initial_lr", each["lr"]) for each in groups]
        return optimizer

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        micro_steps = 0 if args.ignore_data_skip else state.global_step * args.gradient_accumulation_steps
        run_state = replace(self._trainer._state(), micro_steps=micro_steps, cycle=None)
        if self.folder:
            # transformers loads each process's file later. One with no file would repeat the first steps' numbers.
            set_seed(random.Random(f"{args.seed} {state.global_step} {args.process_index}").getrandbits(32))
            self._settle_optimizer(self.folder)
            self._load_reference()
            self._load_plugins(self.folder / FILE_NAME)
            if self._saved:
                run_state = self._stored_state(*self._saved, guessed_micro_steps=micro_steps)
        self._saved = None
        self._trainer._restore(run_state)

    @override
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch += 1
        self._epoch_start, self._skipped = self._trainer._state().micro_steps - self._skipped, 0
        # On several processes, the loader that skips batches hides its sampler, which would shuffle as in epoch 0.
        if hasattr(kwargs["train_dataloader"], "set_epoch"):
            kwargs["train_dataloader"].set_epoch(self._epoch)

    @override
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        if best and not is_sharded(self._trainer.accelerator) and load_renamed_weights(self._trainer.model, best):
            self._say("The best model is loaded whole, including any weights that transformers has just listed.")

    def _settle_optimizer(self, folder: Path) -> None:
        trainer, rate = self._trainer, self._args.learning_rate
        has_files = any(folder.glob("optimizer*")) and (folder / "scheduler.pt").exists()
        if not (has_files or trainer.is_deepspeed_enabled):
            self._say(
                f"{folder} lacks the optimizer's or the scheduler's file, so the optimizer and the learning rate's "
                "schedule start afresh."
            )
        groups, scheduler = trainer.optimizer.param_groups, trainer.lr_scheduler
        if self._optimizer_settings and not trainer.is_deepspeed_enabled:
            for group, settings in zip(groups, self._optimizer_settings, strict=True):
                group.update(settings)
            if isinstance(scheduler, LambdaLR) and scheduler.base_lrs != self._rates:
                for group, initial_rate in zip(groups, self._rates, strict=True):
                    group["initial_lr"] = initial_rate
                scheduler.base_lrs = list(self._rates)
                scheduler.last_epoch -= 1  # so that it works out the coming step's rate again
                scheduler.step()
        rates = {group["initial_lr"] for group in groups if "initial_lr" in group}
        if rates and rate not in rates and not self._has_own_optimizer:
            self._say(
                f"`learning_rate` is {rate:g}, but the run resumes at the checkpoint's {max(rates):g}. To change it, "
                "start a new run with the checkpoint as the model."
            )

    def _load_reference(self) -> None:
        if not self._args.sync_ref_model:
            return
        if is_sharded(self._trainer.accelerator) or self._saved is None or "reference" not in self._saved[1]:
            raise InputError(
                f"`sync_ref_model` cannot resume from {self.folder}: the moving reference is saved in {FILE_NAME}, "
                f"only with that setting on, and not under FSDP or DeepSpeed. {START_AFRESH}"
            )
        self._trainer.ref_model.load_state_dict(self._saved[1]["reference"])

    def _load_plugins(self, path: Path) -> None:
        plugins = stateful(self._trainer.plugins)
        if self._saved is None:
            if plugins:
                raise InputError(f"{path} is missing, so {' and '.join(plugins)} cannot be restored. {START_AFRESH}")
            self._say(f"{self.folder} has no {FILE_NAME}, so any unfinished generation is sampled again.")
            return
        values, sections = self._saved
        if values["plugins"] != list(plugins):
            raise InputError(
                f"{path} holds the state of {values['plugins']}, but this run needs that of {list(plugins)}. Use the "
                "same plugins, or start a new run with this checkpoint as the model."
            )
        for name, plugin in plugins.items():
            plugin.load_state_dict(sections[f"plugin.{name}"])

    def _stored_state(self, values: dict[str, Any], sections: Sections, guessed_micro_steps: int) -> RunState:
        then, now = values["schedule"], schedule_of(self._args)
        if not self._args.ignore_data_skip:
            if (micro_steps := rescaled(values["micro_steps"], then, now)) is not None:
                return decode_state(values, sections, micro_steps, now)
            changes = ", ".join(f"`{name}` from {then[name]} to {now[name]}" for name in now if then[name] != now[name])
            self._say(
                f"The batches have changed since the checkpoint ({changes}), so the run goes on from another place in "
                "the data, and samples any unfinished generation again. To go on from the same place, keep processes "
                "x `per_device_train_batch_size` x `gradient_accumulation_steps` as it was."
            )
        return decode_state(values, sections, guessed_micro_steps, None)
