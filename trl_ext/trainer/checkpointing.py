"""All that a trainer does about checkpoints, put together around each call of `train()`."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from trl_ext.errors import require_flag
from trl_ext.overriding import overridden
from trl_ext.secret_settings import Secret, replaced_secrets
from trl_ext.trainer.checkpoint_folders import checkpoint_to_resume, claimed, later_checkpoints, read_record
from trl_ext.trainer.distributed import on_first_process
from trl_ext.trainer.provenance import ADAPTIVE_SCHEDULES, check_provenance, describe_dataset, provenance
from trl_ext.trainer.rescue import Rescue
from trl_ext.trainer.resuming import Loader
from trl_ext.trainer.saving import Saver
from trl_ext.trainer.weight_files import accept_generation_defaults


class Checkpointing:
    """It reaches the trainer's own state only through `_state()` and `_restore()`."""

    def __init__(self, trainer: Any, env: Any, say: Callable[[str], None]) -> None:
        self._trainer, self._env, self._say = trainer, env, say
        self._provenance: dict[str, Any] | None = None
        self.resume_command: Callable[[Path], str] = "call `train(resume_from_checkpoint='{}')`.".format
        self.loader = Loader(trainer, None, say)
        self.run: int
        """What marks this run's checkpoints."""
        self._rescue: Rescue
        vars(trainer.args).update(replaced_secrets(trainer.args, Secret))
        _choose_best_by_reward(trainer.args, say)
        accept_generation_defaults(trainer.model)
        # `enable_jit_checkpoint` asks for what we always do. Its own callback would save in the middle of a step.
        if stock := trainer.pop_callback(JITCheckpointCallback):
            stock.on_train_end(trainer.args, trainer.state, trainer.control)  # which removes its signal handler

    @contextmanager
    def training(self, wanted: Any, trial: Any, allows_changes: bool) -> Iterator[str | None]:
        """Goes around transformers' `train()`, and gives it the checkpoint to resume."""
        require_flag("resume_with_changes", allows_changes)
        trainer = self._trainer
        output_dir = Path(trainer._get_output_dir(trial))
        with claimed(output_dir), ExitStack() as stack:
            folder, record = on_first_process(lambda: self._plan(wanted, output_dir, allows_changes))
            self.run, self.loader = record["run"], Loader(trainer, folder, self._say)
            saver = Saver(trainer, output_dir, record, self.loader.place)
            self._rescue = rescue = Rescue(trainer, saver, self.loader.folder, record["attempt"])
            for callback in (_Disguise(trainer.args, stack), self.loader, rescue):
                trainer.add_callback(callback)
                stack.callback(trainer.remove_callback, callback)
            with rescue.signals:
                try:
                    try:
                        rescue.signals.release()
                        yield folder
                        rescue.finish()
                    finally:
                        rescue.signals.hold()
                except BaseException as error:
                    trainer.is_in_train = False
                    rescue.save_last_step(error, self.resume_command)
                    raise
                saver.finish()

    def save(self, stock_save: Callable[[], None]) -> None:
        self._rescue.save(stock_save)

    def _plan(self, wanted: Any, output_dir: Path, allows_changes: bool) -> tuple[str | None, dict[str, Any]]:
        """The checkpoint to resume, and the record that this run's checkpoints will carry."""
        self._provenance = self._provenance or provenance(self._trainer, self._env)
        now = self._provenance | {"the training set": describe_dataset(self._trainer.train_dataset)}
        record = dict.fromkeys(("run", "attempt"), time.time_ns()) | {"provenance": now}
        if (folder := checkpoint_to_resume(wanted, output_dir)) is None:
            return None, record
        earlier = read_record(Path(folder))
        if not allows_changes:
            check_provenance(earlier.get("provenance", {}), now, Path(folder), self._trainer.ref_model is not None)
        if later := later_checkpoints(Path(folder), output_dir):
            self._say(
                f"{later[-1]} is later than the checkpoint being resumed. Until this run passes it, "
                "`resume_from_checkpoint=True` returns to it. Move it away, or use another `output_dir`."
            )
        return folder, record | {"run": earlier["run"]}


def _choose_best_by_reward(args: Any, say: Callable[[str], None]) -> None:
    """transformers writes `loss` where no metric is named, and GRPO's loss does not say how good a model is."""
    is_unnamed = args.load_best_model_at_end and args.metric_for_best_model == "loss"
    if is_unnamed and args.lr_scheduler_type not in ADAPTIVE_SCHEDULES:
        args.metric_for_best_model, args.greater_is_better = "reward", True
        say(
            "The best model will be the one with the highest held-out reward. To choose it by the loss, set "
            "`metric_for_best_model` to `eval_loss`."
        )


class _Disguise(TrainerCallback):
    """Hides secrets from the loggers, which write the settings down as training begins. After that it hides
    `save_total_limit` from transformers, which would remove other runs' checkpoints."""

    def __init__(self, args: Any, stack: ExitStack) -> None:
        self._stack = stack
        secrets = replaced_secrets(args, lambda _: "<hidden>")
        secrets.pop("hub_token", None)  # transformers hides this one itself, and pushes with it
        self._secrets_hidden = stack.enter_context(ExitStack())
        self._secrets_hidden.enter_context(overridden(args, **secrets))

    def on_train_begin(self, args: Any, *more: Any, **kwargs: Any) -> None:
        self._secrets_hidden.close()
        self._stack.enter_context(overridden(args, save_total_limit=None))
