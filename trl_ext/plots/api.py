"""From folders to figures, and from figures to files."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trl_ext.errors import InputError, require_choice, require_count
from trl_ext.plots.finding import read_all
from trl_ext.plots.results import PassAtKCurves, RunLog

if TYPE_CHECKING:
    from trl_ext.plots.canvas import Picture

type Paths = str | PathLike[str] | Iterable[str | PathLike[str]]

FORMATS = ("png", "pdf", "svg")
_NEEDS = {
    "learning": "a run that has logged a reward or a return",
    "pass_at_k": "an evaluation's results.json",
    "time": "a training run that has logged its `time/` metrics",
    "collapse": "a training run that has logged its entropy or the spread of its rewards",
}
KINDS = tuple(_NEEDS)


def figures(
    runs: Paths,
    *,
    kinds: Sequence[str] | None = None,
    metrics: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    smooth: int = 1,
) -> dict[str, Picture]:
    """Matplotlib figures by kind. A notebook shows one that ends a cell.

    `runs` are run folders, their JSON files, or folders of runs. `kinds` defaults to all that the data allows.
    `metrics` are the panels of the learning curves. `labels` has a name for each of `runs`, and runs with one name are
    seeds of one curve. `smooth` averages each point with those before it, that many in all.
    """
    kinds, metrics = _listed(kinds), _listed(metrics)
    for kind in kinds:
        require_choice("kinds", kind, KINDS)
    require_count("smooth", smooth)
    if metrics and kinds and "learning" not in kinds:
        raise InputError("`metrics` chooses the panels of the learning curves. Add `learning` to `kinds`.")

    results = read_all(_paths(runs), _listed(labels))
    from trl_ext.plots import kinds as draw  # matplotlib takes a second, which help and bad input are spared

    logs = [result for result in results if isinstance(result, RunLog)]
    drawers = {
        "learning": lambda: draw.learning(logs, metrics, smooth),
        "pass_at_k": lambda: draw.pass_at_k([result for result in results if isinstance(result, PassAtKCurves)]),
        "time": lambda: draw.time(logs),
        "collapse": lambda: draw.collapse(logs, smooth),
    }
    drawn = {kind: figure for kind in kinds or KINDS if (figure := drawers[kind]()) is not None}
    for kind in kinds:
        if kind not in drawn:
            raise InputError(f"The `{kind}` plot needs {_NEEDS[kind]}, and none was given.")
    if not drawn:
        raise InputError(f"There is nothing to draw yet: {results[0].path} has no rewards, returns or scores.")
    if smooth > 1 and not drawn.keys() & {"learning", "collapse"}:
        raise InputError("`smooth` applies to the `learning` and `collapse` plots, and neither is drawn.")
    return drawn


def plot(
    runs: Paths,
    output_dir: str | PathLike[str] | None = None,
    *,
    kinds: Sequence[str] | None = None,
    metrics: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    smooth: int = 1,
    formats: Sequence[str] = ("png",),
) -> list[Path]:
    """Saves each of `figures` as `output_dir/KIND.FORMAT`, and returns the files.

    `output_dir` defaults to `plots/`, inside the folder if one is given, and in the working directory for several.
    """
    paths, formats = _paths(runs), _listed(formats)
    for suffix in formats or [None]:
        require_choice("formats", suffix, FORMATS)
    drawn = figures(paths, kinds=kinds, metrics=metrics, labels=labels, smooth=smooth)
    if output_dir is None:
        home = Path() if len(paths) > 1 else paths[0] if paths[0].is_dir() else paths[0].parent
        output_dir = home / "plots"
    folder = Path(output_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / f"{kind}.{suffix}": figure for kind, figure in drawn.items() for suffix in formats}
    for file, figure in files.items():
        figure.save(file)
    return list(files)


def _paths(runs: Paths) -> list[Path]:
    return [Path(run).expanduser() for run in _listed(runs)]


def _listed(values: Any) -> list[Any]:
    return [] if values is None else [values] if isinstance(values, str | PathLike) else list(values)
