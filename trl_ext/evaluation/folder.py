"""An evaluation's files: its settings, and every sample, so that it can go on after an interruption."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trl_ext.drafts import drafted
from trl_ext.errors import InputError, require_number

HEADER = {"format": "trl-ext-eval", "version": 1}
SETTINGS, RESULTS = "settings.json", "results.json"


@dataclass(frozen=True)
class Record:
    problem: str
    sample: int
    completion: Any
    """A reply's text, or an episode's messages."""
    reward: float | None
    tokens: int
    cut_off: bool
    success: bool | None = None
    env: str | None = None
    failure: str | None = None
    still_thinking: bool | None = None
    """Where the chat template opens the reasoning: whether it was never closed."""


def file_for(folder: Path, kind: str, name: str) -> Path:
    """A dataset's name may hold anything, and file systems may ignore case."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", name.lower())[:80]
    suffix = "" if plain == name else f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    return folder / kind / f"{plain}{suffix}.jsonl"


def write_whole(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafted(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def read_stored(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}, which an evaluation writes: {error}") from error
    if not isinstance(stored, dict) or stored.get("format") != HEADER["format"]:
        raise InputError(f"{path} was not written by an evaluation. Choose another folder.")
    if stored.get("version") != HEADER["version"]:
        raise InputError(f"{path} has format version {stored.get('version')!r}. Upgrade trl-ext to read it.")
    return stored


@contextmanager
def claimed(folder: Path, settings: dict[str, Any], graders: dict[str, str]) -> Iterator[None]:
    """Samples drawn or graded in different ways never share a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another evaluation is writing to {folder}. Wait for it, or choose another folder.") from None
    with lock:
        if (folder / RESULTS).exists():
            read_stored(folder / RESULTS)
        if any(path.stat().st_size for path in folder.glob("samples/*.jsonl")):
            stored = read_stored(folder / SETTINGS)
            was = stored["settings"] | {f"the grader of {name}": each for name, each in stored["graders"].items()}
            for name, value in (settings | {f"the grader of {name}": each for name, each in graders.items()}).items():
                if was.get(name, value) != value:
                    raise InputError(
                        f"{folder} holds samples of another evaluation: {name} was {was[name]!r:.200}, and is now "
                        f"{value!r:.200}. Choose another `output_dir`."
                    )
            graders = stored["graders"] | graders
        write_whole(folder / SETTINGS, [json.dumps(HEADER | {"settings": settings, "graders": graders}, indent=2)])
        yield


def _checked(line: bytes) -> Record:
    record = Record(**json.loads(line))
    if record.reward is not None:
        require_number("reward", record.reward)
    return record


class SampleFile:
    """Holds in memory only where each sample lies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[str, dict[int, int]] = defaultdict(dict)
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self._end = 0
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):  # torn by an interruption
                    os.truncate(path, self._end)
                    break
                try:
                    self._note(_checked(line) if line.strip() else None, line)
                except (ValueError, TypeError) as error:
                    raise InputError(f"Line {number} of {path} is damaged. Delete it to draw it again.") from error

    def _note(self, record: Record | None, line: bytes) -> None:
        if record is not None:
            self._offsets[record.problem][record.sample] = self._end
        self._end += len(line)

    def has(self, problem: str, sample: int) -> bool:
        return sample in self._offsets[problem]

    def add(self, records: Sequence[Record]) -> None:
        with self._path.open("ab") as file:
            for record in records:
                fields = {name: value for name, value in vars(record).items() if value is not None or name == "reward"}
                line = json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
                file.write(line)
                self._note(record, line)

    def by_problem(self, problems: Iterable[str], count: int) -> Iterator[list[Record]]:
        with self._path.open("rb") as file:

            def read(offset: int) -> Record:
                file.seek(offset)
                return Record(**json.loads(file.readline()))

            for problem in problems:
                yield [read(self._offsets[problem][sample]) for sample in range(count)]
