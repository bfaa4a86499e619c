"""Leaves a checkpoint of the last whole step when a signal or an error ends a run.

The weights and the optimizer change only at the end of a step. So a step can be abandoned at any earlier moment, given
a copy of what else it changes: the random generators, the trainer's counts and the plugins' state. Signals are held
while the optimizer steps and while a checkpoint is written.

With DDP, each process has all that a checkpoint needs, so the first to stop writes it and waits for no other. Sharded
processes must stop and save together, so they agree on a signal between micro-steps.
"""

import logging
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, override

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from transformers import TrainerCallback

from trl_ext.overriding import overridden
from trl_ext.plugin import Plugin
from trl_ext.random_state import Generators, generator_states, set_generator_states
from trl_ext.trainer.distributed import is_sharded
from trl_ext.trainer.run_state import PluginStates, snapshot, snapshot_bytes, stateful
from trl_ext.trainer.saving import Saver, StepStart
from trl_ext.trainer.signals import Interrupted, Signals

logger = logging.getLogger("trl_ext")

MOST_BYTES_COPIED_BY_EACH = 2**30
"""With more plugin state than this, as a large critic has, only the saving process copies it."""
SECONDS_FOR_PEERS = 20


class Rescue(TrainerCallback):
    """Serves one call of `train()`, as its last callback, so that no other runs between it and the optimizer."""

    def __init__(self, trainer: Any, saver: Saver, resumed: Path | None, attempt: int) -> None:
        self._trainer, self._saver, self._attempt = trainer, saver, attempt
        self.signals = Signals()
        self._latest = resumed
        """The newest checkpoint, of step `_saved_step`."""
        self._saved_step: int | None = None
        self._obstacle: str | None = None
        """Why no checkpoint can be written at this moment."""
        self._generators: list[Generators] = []
        """Every process's, at the end of the last step."""
        self._plugins: PluginStates | None = None
        self._stops_together = False
        self._engine_steps = self._tokens_seen = 0

    def save(self, stock_save: Callable[[], None]) -> None:
        """Writes a checkpoint of this step, with every process."""
        self.signals.hold()
        # Trying again is of use only if it was the push, at the end of the save, that failed.
        may_be_push = self._trainer.args.push_to_hub and self._trainer.is_world_process_zero()
        self._obstacle = None if may_be_push and not self._stops_together else "writing its checkpoint failed"
        self._saver.save_together(stock_save)
        self._latest, self._saved_step, self._obstacle = self._saver.folder, self._trainer.state.global_step, None

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._saved_step, self._plugins = state.global_step, None
        is_large = sum(map(snapshot_bytes, stateful(self._trainer.plugins).values())) > MOST_BYTES_COPIED_BY_EACH
        self._stops_together = is_sharded(self._trainer.accelerator) or (is_large and args.world_size > 1)
        self._allow_signals()

    @override
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._allow_signals()
        trainer = self._trainer
        if self._plugins is None:
            copies = args.should_save or not self._stops_together
            self._plugins = {name: snapshot(each) for name, each in stateful(trainer.plugins).items() if copies}
        self._tokens_seen = state.num_input_tokens_seen
        self._engine_steps = getattr(trainer.deepspeed, "global_steps", 0)
        self._saver.step_start = StepStart(trainer._state(), self._plugins)

    @override
    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._allow_signals()

    on_prediction_step = on_save = on_substep_end

    @override
    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.signals.hold()
        self._obstacle = "it ended while the weights were being changed"

    @override
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._generators = gather_object([generator_states(args)])  # in case another's `on_step_end` fails

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._generators = gather_object([generator_states(args)])
        start, end = self._saver.step_start, self._trainer._state()
        # Within a cycle only `reweight` runs, so the copies of other plugins stay good.
        is_within_cycle = start is not None and end.cycle is not None and start.state.cycle is end.cycle
        plugins = stateful(self._trainer.plugins).values()
        if not is_within_cycle or any(type(each).reweight is not Plugin.reweight for each in plugins):
            self._plugins = None
        self._saver.step_start = self._obstacle = None
        self._allow_signals()

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "train_runtime" in logs:  # the last hook before transformers loads the best model
            self.signals.hold()
            if args.load_best_model_at_end and state.best_model_checkpoint:
                self._obstacle = "the best model had taken the last one's place"

    def finish(self) -> None:
        """After the last step, a signal that was held still ends the run."""
        self._plugins = None
        self._allow_signals()
        self.signals.hold()

    def save_last_step(self, error: BaseException, resume_command: Callable[[Path], str]) -> None:
        """Called as `error` ends the run. It reports a failure of its own, and leaves `error` to be raised."""
        step, reports = self._trainer.state.global_step, self._trainer.is_world_process_zero()
        if self._saved_step is None or self.signals.is_repeated:
            return
        if step != self._saved_step:
            try:
                if not (obstacle := self._find_obstacle(error)):
                    reports |= self._write()
            except Exception as failure:
                obstacle = f"{type(failure).__name__}: {failure}"
            if obstacle:
                logger.warning(f"The run has stopped, and this process could not save step {step}: {obstacle}.")
        if self._latest and reports:
            logger.warning(
                f"The run has stopped. Step {self._saved_step} is saved in {self._latest}. To resume it, "
                f"{resume_command(self._latest)}"
            )

    def _allow_signals(self) -> None:
        if not self._stops_together:
            return self.signals.release()
        self.signals.hold()
        accelerator = self._trainer.accelerator
        own = torch.tensor([self.signals.received or 0], device=accelerator.device)
        if number := int(accelerator.gather(own).max()):
            self.signals.note(number)
            raise Interrupted

    def _find_obstacle(self, error: BaseException) -> str | None:
        trainer, start = self._trainer, self._saver.step_start
        frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        # The step is whole if only another callback's `on_step_end` failed, unless the reference was still to move.
        if start and any(code.co_name == "on_step_end" for code in frames) and not trainer.args.sync_ref_model:
            self._saver.step_start = self._obstacle = None
        elif start and trainer.is_deepspeed_enabled:  # which steps its optimizer inside the backward pass
            is_in_step = any(code.co_name == "step" and "deepspeed" in code.co_filename for code in frames)
            if is_in_step or trainer.deepspeed.global_steps != self._engine_steps:
                return "it ended while the weights were being changed"
        if self._obstacle is None and self._stops_together and not self._peers_have_stopped():
            return f"that needs every process, and some had not stopped after {SECONDS_FOR_PEERS} seconds"
        return self._obstacle

    def _peers_have_stopped(self) -> bool:
        """Not by a collective call: a process that has not failed is in another one."""
        if not dist.is_initialized():
            return True
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        prefix = f"trl_ext/stopped/{self._attempt}/{self._trainer.state.global_step}"
        store.set(f"{prefix}/{dist.get_rank()}", "")
        try:
            keys = [f"{prefix}/{rank}" for rank in range(dist.get_world_size())]
            store.wait(keys, timedelta(seconds=SECONDS_FOR_PEERS))
        except dist.DistError:
            return False
        return True

    def _write(self) -> bool:
        """Returns whether this process saved for all."""
        trainer = self._trainer
        if self._saver.step_start:
            trainer.state.num_input_tokens_seen = self._tokens_seen
        if self._stops_together:
            set_generator_states(self._generators[trainer.args.process_index])
            with overridden(trainer.args, save_only_model=False, push_to_hub=False):
                trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
            return False
        has_written = self._saver.save_alone(self._generators)
        self._latest, self._saved_step = self._saver.folder, trainer.state.global_step
        return has_written
