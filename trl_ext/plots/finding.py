"""Finds result files under the paths given, and names them. Runs with one name are seeds of one curve."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path, PurePath

from trl_ext.errors import InputError, printable
from trl_ext.plots.results import ForeignFile, PassAtKCurves, RunLog, read

_STATE, _RESULTS = "trainer_state.json", "results.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# `s1` counts only at the end of a name, since elsewhere it is as often a model or a stage.
_SEED = re.compile(r"(?:^|[-_., ])(?:seed[-_= ]?\d+(?=$|[-_, ])|s\d+$)", re.IGNORECASE)

logger = logging.getLogger("trl_ext")


def read_all(paths: Sequence[Path], labels: Sequence[str]) -> list[RunLog | PassAtKCurves]:
    if not paths:
        raise InputError("Name at least one run to plot.")
    if labels and len(labels) != len(paths):
        raise InputError(f"There are {len(paths)} runs and {len(labels)} `labels`. Give one label for each run.")
    found: dict[Path, RunLog | PassAtKCurves] = {}  # a file that is reached twice must not count as two seeds
    for index, path in enumerate(paths):
        for result in _read_under(path):
            first = found.setdefault(result.path.resolve(), result)
            if labels:
                if first is not result and first.label != str(labels[index]):
                    raise InputError(f"{result.path} is given twice, with different `labels`.")
                result.label = str(labels[index])
    results = list(found.values())
    evaluations = [result for result in results if isinstance(result, PassAtKCurves)]
    if not labels:
        _name_training_runs([result for result in results if isinstance(result, RunLog) and result.task is None])
        _name_evaluations(evaluations)
    _refuse_repeated_seeds([result for result in results if isinstance(result, RunLog) and result.seed is not None])
    for first, second in _clashes(evaluations):
        raise InputError(f"{first.path} and {second.path} score one data set under one name. Give different `labels`.")
    return results


def _read_under(path: Path) -> list[RunLog | PassAtKCurves]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [read(path)]
    results = []
    for file in _files(path, set()):
        try:
            results.append(read(file))
        except ForeignFile as error:  # results.json is a common name
            logger.warning("%s It is left out.", printable(str(error)))
    if not results:
        raise InputError(
            f"{path} holds no {_STATE}, no checkpoint, and no {_RESULTS} of trl-ext. "
            "From Python, `trainer.save_state()` writes the first."
        )
    return results


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # links can form a loop
        return
    seen.add(folder.resolve())
    children = [child for child in folder.iterdir() if child.is_dir() and not child.name.startswith(".")]
    children.sort(key=lambda child: re.sub(r"\d+", lambda digits: digits[0].zfill(20), child.name))
    checkpoints = [child for child in children if _CHECKPOINT.fullmatch(child.name)]
    if states := [home / _STATE for home in (*checkpoints, folder) if (home / _STATE).is_file()]:
        yield states[-2] if _has_gone_on(folder / _STATE, states) else states[-1]
    if (folder / _RESULTS).is_file():
        yield folder / _RESULTS
    for child in children:
        # A checkpoint's state repeats its run's, but it may hold an evaluation.
        repeats = child in checkpoints or child.name == "last-checkpoint"
        yield from (file for file in _files(child, seen) if not (repeats and file == child / _STATE))


def _has_gone_on(final: Path, states: Sequence[Path]) -> bool:
    """A finished run that is resumed leaves its old state in place. Times alone would mislead after a copy."""
    if states[-1] != final or len(states) < 2 or states[-2].stat().st_mtime <= final.stat().st_mtime:
        return False
    run = read(final)
    step = int(states[-2].parent.name.rpartition("-")[2])
    return isinstance(run, RunLog) and all(float(log["step"]) < step for log in run.logs)


def _name_training_runs(runs: Sequence[RunLog]) -> None:
    folders = [_folder(run) for run in runs]
    homes = [folder.parent if _CHECKPOINT.fullmatch(folder.name) else folder for folder in folders]
    groups = []  # several checkpoints of one run keep their names, since they are not seeds
    for run, folder, home in zip(runs, folders, homes, strict=True):
        parts = [_without_seed(part) for part in (home if homes.count(home) == 1 else folder).parts]
        groups.append(PurePath(*parts, *[run.path.stem] * (run.path.name != _STATE)))
    for run, name in zip(runs, _short_names(groups), strict=True):
        run.label = name


def _without_seed(name: str) -> str:
    rest = _SEED.sub("", name)
    return rest.lstrip("-_, ") if _SEED.match(name) else rest


def _name_evaluations(evaluations: Sequence[PassAtKCurves]) -> None:
    for evaluation, name in zip(evaluations, _short_names([PurePath(e.label) for e in evaluations]), strict=True):
        evaluation.label = name
    repeated = {first.label for first, _ in _clashes(evaluations)}
    places = [_folder(e) if e.path.name == _RESULTS else _folder(e) / e.path.stem for e in evaluations]
    for evaluation, place in zip(evaluations, _short_names(places), strict=True):
        if evaluation.label in repeated:
            evaluation.label += f" ({place})"


def _folder(result: RunLog | PassAtKCurves) -> Path:
    return Path(os.path.abspath(result.path)).parent  # not `resolve`: a link's own name is the one the user chose


def _short_names(paths: Sequence[PurePath]) -> list[str]:
    """The shortest ending of each path that no other path has."""
    names = []
    for path in paths:
        length = 2 if _CHECKPOINT.fullmatch(path.name) else 1
        while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
            length += 1
        names.append(PurePath(*path.parts[-length:]).as_posix())
    return names


def _clashes(evaluations: Sequence[PassAtKCurves]) -> list[tuple[PassAtKCurves, PassAtKCurves]]:
    return [(a, b) for a, b in combinations(evaluations, 2) if a.label == b.label and a.pass_at_k.keys() & b.pass_at_k]


def _refuse_repeated_seeds(runs: Sequence[RunLog]) -> None:
    for a, b in combinations(runs, 2):
        if (a.label, a.task, a.seed) == (b.label, b.task, b.seed):
            raise InputError(
                f"{a.path} and {b.path} are both seed {a.seed!r} of {a.label!r} on {a.task!r}, so they are not "
                "independent runs. Leave one out, or give them different `labels`."
            )
