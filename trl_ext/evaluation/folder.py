"""An evaluation's files: its settings, and every sample, so that it can go on after an interruption."""

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trl_ext.atomic_write import atomic_write
from trl_ext.errors import InputError, require_number
from trl_ext.evaluation.identity import is_known_by_name_alone, without_settings

logger = logging.getLogger("trl_ext")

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
    """Files hold it only up to its first colon, since an error's message may quote a key or a password."""
    still_thinking: bool | None = None
    """Where the chat template opens the reasoning: whether it was never closed."""
    token_ids: list[int] | None = None
    """Of a reply. Files hold them only until it has a reward."""

    def line(self) -> bytes:
        kept = replace(
            self,
            failure=self.failure and self.failure.partition(":")[0],
            token_ids=self.token_ids if self.reward is None else None,
        )
        fields = {name: value for name, value in vars(kept).items() if value is not None or name == "reward"}
        return json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def file_for(folder: Path, kind: str, name: str) -> Path:
    """A dataset's name may hold anything, and file systems may ignore case."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", name.lower())[:80]
    suffix = "" if plain == name else f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    return folder / kind / f"{plain}{suffix}.jsonl"


def write_whole(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as unfinished, unfinished.open("w", encoding="utf-8") as file:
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
            for name, value in settings.items():
                if stored["settings"].get(name, value) != value:
                    raise _another_evaluation(folder, name, stored["settings"][name], value)
            earlier = {name: without_settings(grader) for name, grader in stored["graders"].items()}
            for name in earlier.keys() & graders.keys():
                _check_grader(folder, name, earlier[name], graders[name], "model_settings" not in stored["settings"])
            graders = earlier | graders
        write_whole(folder / SETTINGS, [json.dumps(HEADER | {"settings": settings, "graders": graders}, indent=2)])
        yield


def _check_grader(folder: Path, dataset: str, earlier: str, grader: str, is_old_folder: bool) -> None:
    if earlier == grader or not SampleFile(file_for(folder, "samples", dataset)).has_scores:
        return
    if not is_known_by_name_alone(earlier, grader, is_old_folder):
        raise _another_evaluation(folder, f"the grader of {dataset}", earlier, grader)
    logger.warning(
        f"An older trl-ext scored the samples in {folder}, so only the name of their grader could be checked. If you "
        "have edited it since, choose another `output_dir`."
    )


def _another_evaluation(folder: Path, name: str, earlier: Any, value: Any) -> InputError:
    return InputError(
        f"{folder} holds samples of another evaluation: {name} was {earlier!r:.200}, and is now {value!r:.200}. "
        "Choose another `output_dir`."
    )


def _checked(line: bytes) -> Record:
    record = Record(**json.loads(line))
    if record.reward is not None:
        require_number("reward", record.reward)
    return record


class SampleFile:
    """Holds in memory only where each sample lies. Of two lines for one sample, the later stands."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[str, dict[int, int]] = defaultdict(dict)
        self._scored: set[tuple[str, int]] = set()
        self._has_replaced_lines = False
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
            self._has_replaced_lines |= record.sample in self._offsets[record.problem]
            self._offsets[record.problem][record.sample] = self._end
            if record.reward is not None:
                self._scored.add((record.problem, record.sample))
        self._end += len(line)

    @property
    def has_scores(self) -> bool:
        return bool(self._scored)

    def is_scored(self, problem: str, sample: int) -> bool:
        return (problem, sample) in self._scored

    def add(self, records: Sequence[Record]) -> None:
        with self._path.open("ab") as file:
            for record in records:
                file.write(line := record.line())
                self._note(record, line)

    def read(self, wanted: Iterable[tuple[str, int]]) -> Iterator[Record]:
        """Those that the file has."""
        with self._path.open("rb") as file:
            for problem, sample in wanted:
                if sample in self._offsets[problem]:
                    file.seek(self._offsets[problem][sample])
                    yield Record(**json.loads(file.readline()))

    def by_problem(self, problems: Iterable[str], count: int) -> Iterator[list[Record]]:
        stored = self.read((problem, sample) for problem in problems for sample in range(count))
        return map(list, batched(stored, count, strict=True))

    def drop_replaced_lines(self) -> None:
        """So that whoever reads the file meets each sample once."""
        if not self._has_replaced_lines:
            return
        wanted = [(problem, sample) for problem, samples in self._offsets.items() for sample in samples]
        offsets: dict[str, dict[int, int]] = defaultdict(dict)
        with atomic_write(self._path) as unfinished, unfinished.open("wb") as file:
            for record in self.read(wanted):
                offsets[record.problem][record.sample] = file.tell()
                file.write(record.line())
        self._offsets, self._end, self._has_replaced_lines = offsets, self._path.stat().st_size, False
