"""The step buffer on disk. docs/step-buffer.md describes the format."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trl_ext.errors import InputError

FORMAT = 1
SUBFOLDER = "step_buffer"
_MANIFEST = "manifest.json"
_FILES = ("keys.f32", "entries.bin", "steps.utf8")
_ENTRY = np.dtype([("end", "<i8"), ("question", "<i8"), ("reward", "<f8"), ("final", "?")])

type Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class StepEntry:
    step: str
    question: int
    """A hash of the question."""
    reward: float | None
    final: bool


@dataclass(frozen=True)
class StoredSteps:
    encoder: str
    probe: np.ndarray
    """(texts, width): what the encoder gave for fixed texts."""
    keys: np.ndarray
    entries: np.ndarray
    text: np.ndarray
    fingerprint: bytes

    def step(self, row: int) -> str:
        ends = self.entries["end"]
        return self.text[ends[row - 1] if row else 0 : ends[row]].tobytes().decode()


def require_vacant(folder: Folder) -> None:
    """Refuses a folder that cannot take a new buffer. Call it before any costly work."""
    root = Path(folder).expanduser()
    if os.path.lexists(root / SUBFOLDER):
        raise InputError(f"{folder} already holds a step buffer. Choose another folder, or delete {root / SUBFOLDER}.")
    if root.is_file():
        raise InputError(f"{folder} is a file. Name a folder for the step buffer.")


def write_files(
    folder: Folder, encoder: str, probe: np.ndarray, batches: Iterable[tuple[np.ndarray, Sequence[StepEntry]]]
) -> None:
    """Writes batches of keys and their entries aside, then moves the whole into place with one rename."""
    require_vacant(folder)
    root = Path(folder).expanduser()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{SUBFOLDER}-", dir=root) as scratch:
            unfinished = Path(scratch, SUBFOLDER)  # the scratch folder itself is readable by its owner alone
            unfinished.mkdir()
            _write_files(unfinished, encoder, probe, batches)
            unfinished.rename(root / SUBFOLDER)  # fails if another writer has finished meanwhile
    except OSError as error:
        raise InputError(f"Cannot write a step buffer in {folder}: {error}") from error


def _write_files(
    unfinished: Path, encoder: str, probe: np.ndarray, batches: Iterable[tuple[np.ndarray, Sequence[StepEntry]]]
) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context((unfinished / name).open("wb")) for name in (*_FILES, _MANIFEST)]
        keys, records, text, manifest = files
        end = 0
        for vectors, entries in batches:
            rows = []
            for entry in entries:
                end += text.write(entry.step.encode(errors="replace"))
                rows.append((end, entry.question, np.nan if entry.reward is None else entry.reward, entry.final))
            keys.write(vectors.astype("<f4").tobytes())
            records.write(np.array(rows, _ENTRY).tobytes())
        for file in files:
            file.flush()
        fields = {"format": FORMAT, "encoder": encoder, "sha256": _digests(unfinished), "probe": probe.tolist()}
        manifest.write(json.dumps(fields).encode() + b"\n")
        manifest.flush()
        for file in files:
            os.fsync(file.fileno())


def read_files(folder: Folder) -> StoredSteps:
    """Checks the files against their checksums and maps them into memory."""
    root = Path(folder).expanduser()
    if (root / SUBFOLDER).is_dir():
        root /= SUBFOLDER
    elif not (root / _MANIFEST).is_file():
        raise InputError(f"There is no step buffer in {folder}. Check the path, or build one with `trl-ext buffer`.")
    try:
        manifest = json.loads((root / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"The step buffer in {folder} has format {manifest['format']}, and this version reads up to {FORMAT}. "
                "Upgrade trl-ext."
            )
        digests = _digests(root)
        if changed := [name for name in _FILES if digests[name] != manifest["sha256"][name]]:
            raise ValueError(f"{changed[0]} does not match its checksum")
        keys, entries, text = (root / name for name in _FILES)
        if not text.stat().st_size:
            raise InputError(f"The step buffer in {folder} is empty. Build it again from trajectories with steps.")
        probe, records = np.array(manifest["probe"], np.float32), np.memmap(entries, _ENTRY, "r")
        return StoredSteps(
            encoder=os.fspath(manifest["encoder"]),
            probe=probe,
            # Copy-on-write, because torch has no read-only tensors. Nothing writes, so the pages stay shared.
            keys=np.memmap(keys, "<f4", "c").reshape(len(records), probe.shape[1]),
            entries=records,
            text=np.memmap(text, np.uint8, "r"),
            fingerprint=hashlib.sha256("".join(digests.values()).encode()).digest(),
        )
    except InputError:
        raise
    except (OSError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"The step buffer in {folder} is damaged ({cause}). Copy or build it again.") from error


def _digests(root: Path) -> dict[str, str]:
    digests = {}
    for name in _FILES:
        with (root / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
