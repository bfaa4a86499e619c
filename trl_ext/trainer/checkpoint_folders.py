"""The checkpoints in a run's folder: which are whole, which are this run's, and who may write there."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from trl_ext.errors import InputError
from trl_ext.trainer.distributed import on_first_process

RECORD_NAME = "trl_ext_state.json"
"""When the checkpoint's run and its latest `train()` began, which identifies them, and what the run trains from."""
_WRITING = ".tmp-writing"
"""Lies in a folder until every process has written its files."""


def is_whole(folder: Path) -> bool:
    try:
        _step(folder)
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return not (folder / _WRITING).exists()


def read_record(folder: Path) -> dict[str, Any]:
    """Checkpoints without one, as TRL's and earlier versions' are, all count as run 0."""
    try:
        return json.loads((folder / RECORD_NAME).read_bytes())
    except FileNotFoundError:
        return {"run": 0, "attempt": 0}
    except ValueError as error:
        raise InputError(f"{folder / RECORD_NAME} is damaged ({error}). Delete that file.") from error


def whole_checkpoints(output_dir: Path, run: int | None = None) -> list[Path]:
    """By step. A copy that waits to be replaced comes before its replacement."""
    whole = filter(is_whole, _checkpoints(output_dir, "_?checkpoint"))
    own = (folder for folder in whole if run in (None, read_record(folder)["run"]))
    return sorted(own, key=lambda folder: (_step(folder), not folder.name.startswith("_")))


def checkpoint_to_resume(wanted: str | Path | bool | None, output_dir: str | Path) -> str | None:
    """`True` stands for the highest whole checkpoint of the run that last saved in `output_dir`, and so does `auto`."""
    if not wanted:
        return None
    if wanted not in (True, "auto"):
        if is_whole(Path(wanted)):
            return str(wanted)
    elif records := list(map(read_record, whole_checkpoints(Path(output_dir)))):
        return str(whole_checkpoints(Path(output_dir), max(records, key=lambda record: record["attempt"])["run"])[-1])
    elif wanted == "auto":
        return None
    where = output_dir if wanted is True else wanted
    raise InputError(f"There is no whole checkpoint in {where}. Check `resume_from_checkpoint`.")


def later_checkpoints(resumed: Path, output_dir: Path) -> list[Path]:
    """Of the same run, in order."""
    return [each for each in whole_checkpoints(output_dir, read_record(resumed)["run"]) if _step(each) > _step(resumed)]


def rotate(output_dir: Path, run: int, limit: int | None, keep: Sequence[Path]) -> None:
    """Removes the run's checkpoints that were written longest ago. transformers would remove any run's."""
    if not limit or limit < 0:
        return
    own = sorted(whole_checkpoints(output_dir, run), key=lambda each: (each / "trainer_state.json").stat().st_mtime)
    kept = {each.resolve() for each in keep}
    for folder in [each for each in own if each.resolve() not in kept][: max(len(own) - limit, 0)]:
        remove(folder)


def remove(folder: Path) -> None:
    """A kill meanwhile leaves nothing that passes for a whole checkpoint."""
    (folder / "trainer_state.json").replace(folder / _WRITING)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def claimed(output_dir: Path) -> Iterator[None]:
    """Every process enters it. The lock ends with its process, so a killed run leaves none behind."""

    def lock() -> None:
        try:
            stack.enter_context(FileLock(output_dir.resolve() / ".tmp-training.lock", timeout=0, is_singleton=True))
        except Timeout:
            raise InputError(
                f"Another run is training in {output_dir}. Wait until it ends, or choose another `output_dir`."
            ) from None

    with ExitStack() as stack:
        on_first_process(lock)
        yield


@contextmanager
def explaining_write_errors(folder: Path, comfort: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Each library reports a full disk in its own way, and `tokenizers` with a bare `Exception`.
        if not (isinstance(error, OSError | RuntimeError | SafetensorError) or type(error) is Exception):
            raise
        free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.absolute().parents)))).free
        raise OSError(f"Cannot write {folder}, with {free / 1e9:.1f} GB free: {error}.{comfort}") from error


@contextmanager
def replacing(folder: Path, is_owner: bool) -> Iterator[None]:
    """Goes around a save. A whole checkpoint of the same step waits beside it until the new one is whole."""
    try:
        with explaining_write_errors(folder, " Earlier checkpoints are intact."):
            if is_owner:
                _tidy(folder.parent)
                if is_whole(folder):
                    folder.rename(folder.with_name(f"_{folder.name}"))
                folder.mkdir(parents=True, exist_ok=True)
                (folder / _WRITING).touch()
            yield
        if is_owner:
            (folder / _WRITING).unlink()
    finally:
        if is_owner:
            _tidy(folder.parent)


def _tidy(output_dir: Path) -> None:
    """Settles every save that has ended. A folder that the user has pruned has no marker, and is left alone."""
    for marker in list(output_dir.glob(f"checkpoint-*/{_WRITING}")):
        (marker.parent / "trainer_state.json").unlink(missing_ok=True)  # before the marker can go
        shutil.rmtree(marker.parent, ignore_errors=True)
    for earlier in _checkpoints(output_dir, "_checkpoint"):
        folder = earlier.with_name(earlier.name.removeprefix("_"))
        if is_whole(earlier) and not is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            earlier.rename(folder)
        else:
            shutil.rmtree(earlier, ignore_errors=True)


def _step(folder: Path) -> int:
    return json.loads((folder / "trainer_state.json").read_bytes())["global_step"]


def _checkpoints(output_dir: Path, prefix: str) -> list[Path]:
    return [path for path in output_dir.glob("*") if re.fullmatch(rf"{prefix}-\d+", path.name)]
