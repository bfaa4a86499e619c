"""Tells whole checkpoints from those that a crash cut short. `trainer_state.json` is written last, and marks one."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from trl_ext.errors import InputError

_SAVING = ".tmp-saving"
"""Lies in a folder while we write it, so that we never remove one that the user has pruned."""


def is_whole(folder: Path) -> bool:
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return True


def checkpoint_to_resume(wanted: str | Path | bool | None, output_dir: str) -> str | None:
    """`True` stands for the newest whole checkpoint in `output_dir`."""
    if not wanted:
        return None
    if wanted is True:
        named = _checkpoints(Path(output_dir), "_?checkpoint")
        candidates = sorted(named, key=lambda path: (-int(path.name.split("-")[1]), path.name.startswith("_")))
    else:
        candidates = [Path(wanted)]
    if folder := next(filter(is_whole, candidates), None):
        return str(folder)
    where = output_dir if wanted is True else wanted
    raise InputError(f"There is no whole checkpoint in {where}. Check `resume_from_checkpoint`.")


def later_checkpoints(resumed: Path, output_dir: Path) -> list[Path]:
    """The whole ones in `output_dir` with more steps, in order."""

    def step(folder: Path) -> int:
        return json.loads((folder / "trainer_state.json").read_bytes())["global_step"]

    whole = filter(is_whole, _checkpoints(output_dir, "checkpoint"))
    return sorted((folder for folder in whole if step(folder) > step(resumed)), key=step)


@contextmanager
def replacing(folder: Path, is_owner: bool) -> Iterator[None]:
    """Goes around a save. A whole checkpoint of the same step waits beside it until the new one is whole."""
    try:
        if is_owner:
            _tidy(folder.parent)
            if is_whole(folder):
                folder.rename(folder.with_name(f"_{folder.name}"))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _SAVING).touch()
        yield
    except Exception as error:
        # Each library reports a full disk in its own way, and `tokenizers` with a bare `Exception`.
        is_write_error = isinstance(error, OSError | RuntimeError | SafetensorError) or type(error) is Exception
        if not is_write_error or is_whole(folder) or not folder.parent.exists():
            raise
        free = shutil.disk_usage(folder.parent).free
        raise OSError(
            f"Cannot write {folder}, with {free / 1e9:.1f} GB free: {error}. Earlier checkpoints are intact."
        ) from error
    finally:
        if is_owner:
            _tidy(folder.parent)


def _tidy(output_dir: Path) -> None:
    """Settles every save that has ended. What a crash leaves would otherwise count towards `save_total_limit`."""
    for marker in list(output_dir.glob(f"checkpoint-*/{_SAVING}")):
        if is_whole(marker.parent):
            marker.unlink(missing_ok=True)
        else:
            shutil.rmtree(marker.parent, ignore_errors=True)
    for earlier in _checkpoints(output_dir, "_checkpoint"):
        folder = earlier.with_name(earlier.name.removeprefix("_"))
        if is_whole(earlier) and not is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            earlier.rename(folder)
        else:
            shutil.rmtree(earlier, ignore_errors=True)


def _checkpoints(output_dir: Path, prefix: str) -> list[Path]:
    return [path for path in output_dir.glob("*") if re.fullmatch(rf"{prefix}-\d+", path.name)]
