"""Writes a run's checkpoints: with all processes, as transformers does, or from one process whose peers may be gone."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from filelock import FileLock
from transformers.trainer_callback import ExportableState

from trl_ext.models.adapter_base import complete_adapter_folder
from trl_ext.overriding import overridden
from trl_ext.random_state import Generators
from trl_ext.trainer.checkpoint_folders import RECORD_NAME, is_whole, read_record, replacing, rotate
from trl_ext.trainer.distributed import is_sharded
from trl_ext.trainer.run_state import PluginStates, RunState, schedule_of, stateful, tensors_of
from trl_ext.trainer.state_file import FILE_NAME, write_state


@dataclass(frozen=True)
class StepStart:
    """The state that a step changes before its optimizer runs, as it was when the step began."""

    state: RunState
    plugins: PluginStates


class Saver:
    def __init__(
        self, trainer: Any, output_dir: Path, record: Mapping[str, Any], place: Callable[[int], dict[str, int]]
    ) -> None:
        self._trainer, self._output_dir, self._record, self._place = trainer, output_dir, record, place
        self._limit = trainer.args.save_total_limit
        self.step_start: StepStart | None = None
        """While a step is under way, what is saved in place of the live state."""

    @property
    def folder(self) -> Path:
        return self._output_dir / f"checkpoint-{self._trainer.state.global_step}"

    def save_together(self, stock_save: Callable[[], None]) -> None:
        """Every process calls this."""
        args, wait = self._trainer.args, self._trainer.accelerator.wait_for_everyone
        wait()  # before anything is touched, since a process that has failed may be saving alone
        with replacing(self.folder, args.should_save):
            wait()
            if args.should_save:
                self._write_ours(has_state=not args.save_only_model)
            stock_save()
            wait()
        if args.should_save:
            self._rotate()
        wait()

    def save_alone(self, generators: Sequence[Generators]) -> bool:
        """Uses no collective call, so the model must not be sharded. Returns false if another process came first."""
        device = self._trainer.accelerator.device
        if device.type != "cpu":  # a process whose device waits for lost peers must not get the lock
            torch.accelerator.synchronize(device)
        with FileLock(self._output_dir / ".tmp-saving.lock"):
            if is_whole(self.folder) and read_record(self.folder).get("attempt") == self._record["attempt"]:
                return False
            with replacing(self.folder, is_owner=True):
                self._write_ours(has_state=True)
                _write_stock_files(self._trainer, self.folder, generators)
            self._rotate()
        return True

    def finish(self) -> None:
        """As in transformers, a limit of one leaves the best checkpoint alone in the end."""
        best = self._trainer.state.best_model_checkpoint
        if best and self._limit == 1 and self._trainer.args.should_save:
            rotate(self._output_dir, self._record["run"], 1, keep=[Path(best)])

    def _rotate(self) -> None:
        keep = [Path(each) for each in (self.folder, self._trainer.state.best_model_checkpoint) if each]
        rotate(self._output_dir, self._record["run"], self._limit, keep)

    def _write_ours(self, has_state: bool) -> None:
        trainer = self._trainer
        (self.folder / RECORD_NAME).write_text(json.dumps(self._record, indent=2), encoding="utf-8")
        if not has_state:
            return
        start = self.step_start or StepStart(
            trainer._state(), {name: partial(tensors_of, each) for name, each in stateful(trainer.plugins).items()}
        )
        values, sections = start.state.encode()
        values |= {"plugins": list(start.plugins), "schedule": schedule_of(trainer.args)}
        sections |= {f"plugin.{name}": state_dict() for name, state_dict in start.plugins.items()}
        if trainer.args.sync_ref_model and not is_sharded(trainer.accelerator):
            sections["reference"] = trainer.ref_model.state_dict()
        write_state(self.folder / FILE_NAME, values | self._place(start.state.micro_steps), sections)


def _write_stock_files(trainer: Any, folder: Path, generators: Sequence[Generators]) -> None:
    """The files that transformers resumes from. Its own save needs every process."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    with overridden(model, should_save_on_this_rank=lambda _: True):
        model.save_pretrained(folder)
    if is_peft_model(model):
        complete_adapter_folder(model, str(folder), None, trainer.args.trust_remote_code)
    trainer.processing_class.save_pretrained(folder)
    for name, part in (
        ("optimizer", trainer.optimizer),
        ("scheduler", trainer.lr_scheduler),
        ("scaler", trainer.accelerator.scaler),
    ):
        if part is not None:
            torch.save(part.state_dict(), folder / f"{name}.pt")
    torch.save(trainer.args, folder / "training_args.bin")
    for process, states in enumerate(generators):
        torch.save(states, folder / (f"rng_state_{process}.pth" if len(generators) > 1 else "rng_state.pth"))
    exported: dict[str, list[dict]] = {}
    for each in (*trainer.callback_handler.callbacks, trainer.control):
        if isinstance(each, ExportableState):
            exported.setdefault(type(each).__name__, []).append(each.state())
    with overridden(trainer.state, stateful_callbacks={k: v if v[1:] else v[0] for k, v in exported.items()}):
        trainer.state.save_to_json(folder / "trainer_state.json")
