"""What `trl-ext train` may write into `output_dir`, and its last save."""

import logging
import sys
import time
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from trl_ext.cli.settings import Settings, saved_model
from trl_ext.errors import InputError
from trl_ext.models.loading import holds_adapter, holds_whole_model
from trl_ext.overriding import overridden
from trl_ext.trainer.checkpoint_folders import (
    checkpoint_to_resume,
    explaining_write_errors,
    read_record,
    remove,
    whole_checkpoints,
)
from trl_ext.trainer.signals import Signals

logger = logging.getLogger("trl_ext")

SECONDS_BETWEEN_TRIES, MOST_TRIES = 5, 120


def checkpoint_to_start_from(settings: Settings) -> str | None:
    """Refuses a folder where this run would replace another's work, or be mixed up with it."""
    folder, wanted = Path(settings.training.output_dir), settings.training.resume_from_checkpoint
    words: dict[str, Any] = {"true": True, "false": False, "auto": "auto"}
    wanted = words.get(str(wanted).lower(), wanted)
    checkpoint = checkpoint_to_resume(wanted, folder)
    has_adapter, has_model = holds_adapter(folder), holds_whole_model(folder)
    saves_adapter = settings.model.use_peft or (
        (has_adapter or has_model) and saved_model(settings).adapter is not None
    )
    if has_model if saves_adapter else has_adapter:
        old, new = ("a whole model", "an adapter") if saves_adapter else ("an adapter", "a whole model")
        raise InputError(f"{folder} holds {old}, and this run would save {new} beside it. Choose another `output_dir`.")
    is_own = checkpoint is not None and Path(checkpoint).absolute().parent.resolve() == folder.resolve()
    if is_own:
        return checkpoint
    earlier = {each.resolve() for each in whole_checkpoints(folder)}
    if settings.engine.overwrite_output_dir:
        if earlier and (sources := earlier & _sources(settings)):
            raise InputError(
                f"This run starts from {sources.pop()}, and would replace that checkpoint. Move it out of {folder}, or "
                "choose another `output_dir`."
            )
        return checkpoint
    remedies = "another `output_dir`, or set `overwrite_output_dir` to true to replace"
    if earlier:
        raise InputError(
            f"{folder} holds an earlier run's checkpoints. Go on with `--resume_from_checkpoint auto`, choose "
            f"{remedies} that run's model."
        )
    if has_adapter or has_model:
        raise InputError(f"{folder} holds a model already. Choose {remedies} it.")
    return checkpoint


def _sources(settings: Settings) -> set[Path]:
    """Where the model is loaded from, and its base if it is an adapter."""
    model = saved_model(settings)
    return {Path(name).resolve() for name in (model.name, model.base)}


def remove_replaced_checkpoints(settings: Settings, run: int) -> None:
    """Once their run's model is replaced, `auto` would resume them over this run's."""
    for checkpoint in whole_checkpoints(Path(settings.training.output_dir)):
        if read_record(checkpoint)["run"] != run and checkpoint.resolve() not in _sources(settings):
            remove(checkpoint)


def save_final_model(trainer: Any, signals: Signals) -> None:
    """The weights are only in memory, so a full disk must not end the program at once."""
    args, tries = trainer.args, 0
    while True:
        failure = None
        try:
            with explaining_write_errors(Path(args.output_dir)), overridden(args, push_to_hub=False):
                trainer.save_model()
                trainer.save_state()
        except OSError as error:
            failure = str(error)
        outcomes = gather_object([(failure, signals.received)])
        if not (failure := next(filter(None, (each for each, _ in outcomes)), None)):
            if signals.received and trainer.is_world_process_zero():
                logger.warning(f"The run has stopped after its last step. The model is saved in {args.output_dir}.")
            return
        tries += 1
        if tries >= MOST_TRIES or any(received for _, received in outcomes):
            raise OSError(f"{failure} The trained model is not saved.")
        if args.world_size == 1 and sys.stdin is not None and sys.stdin.isatty():
            logger.warning(f"{failure} The trained model is still in memory.")
            with Signals() as asking:
                asking.release()
                answer = input("Free some space and press Enter, or type another folder to save it in: ").strip()
            folder = Path(answer).expanduser()
            if answer and (holds_adapter(folder) or holds_whole_model(folder) or whole_checkpoints(folder)):
                logger.warning(f"{folder} holds a model or checkpoints already.")
            elif answer:
                args.output_dir = str(folder)
            continue
        if tries == 1 and trainer.is_world_process_zero():
            logger.warning(
                f"{failure} The trained model is still in memory, and saving it will be tried again for "
                f"{SECONDS_BETWEEN_TRIES * MOST_TRIES // 60} minutes. Free some space, or move {args.output_dir} to "
                "another disk and leave a symbolic link in its place."
            )
        time.sleep(SECONDS_BETWEEN_TRIES)
