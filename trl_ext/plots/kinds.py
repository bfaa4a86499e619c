"""What each kind of plot shows. Each gives None if the data does not allow it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trl_ext.errors import InputError, suggest
from trl_ext.plots.canvas import COLOURS, TEXT, Panel, Picture, add_axes, add_legend, draw_panels, new_figure, plain
from trl_ext.plots.curves import Curve, across_seeds, smoothed
from trl_ext.plots.results import PassAtKCurves, RunLog

_LEARNING = {
    "reward": "Reward",
    "eval_reward": "Held-out reward",
    "episodes/success": "Success rate",
    "eval_episodes/success": "Held-out success rate",
}
_CONTROL = {"return": "Return", "eval_return": "Evaluation return", "entropy": "Entropy", "regret": "Regret"}
_THINKING = "episodes/reasoning_length"
_COLLAPSE = {
    "reward_group_std": "Reward spread in a group",
    "frac_reward_zero_std": "Groups with equal rewards",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    _THINKING: "Reasoning tokens",
    "reasoning/mutual_information": "Mutual information",
    "reasoning/retrieval_accuracy": "Retrieval accuracy (dotted: chance)",
    "reasoning/conditional_entropy": "Conditional entropy",
}
_BASELINES = {"reasoning/retrieval_accuracy": "reasoning/retrieval_chance"}
_NAMES = _LEARNING | _CONTROL | _COLLAPSE
_PHASES = ("generate", "reward", "plugins", "score", "update", "optimizer")  # `time/insert` is part of the first


def learning(runs: Sequence[RunLog], metrics: Sequence[str], smooth: int) -> Picture | None:
    known = {metric for run in runs for metric in run.metrics}
    tasks = list(dict.fromkeys(run.task for run in runs))
    if metrics:
        wanted = [(metric, task) for metric in metrics for task in tasks]
    else:
        wanted = [(metric, None) for metric in (*_LEARNING, *_largest_pass(runs))]
        wanted += [(metric, task) for metric in _CONTROL for task in tasks if task is not None]
    panels = {(metric, task): panel for metric, task in wanted if (panel := _panel(runs, metric, task, smooth)).curves}
    drawn = {metric for metric, _ in panels}
    for metric in metrics:
        if metric not in drawn:
            raise InputError(f"No run has a finite value of {metric!r}.{suggest(metric, known - {metric})}")
    by_task = 1 < len(tasks) <= 5 and len(panels) == len(tasks) * len(drawn)  # then a column for each
    return draw_panels(list(panels.values()), [run.label for run in runs], len(tasks) if by_task else None)


def collapse(runs: Sequence[RunLog], smooth: int) -> Picture | None:
    thinks = any(run.series(_THINKING).y.any() for run in runs)
    panels = [_panel(runs, metric, None, smooth) for metric in _COLLAPSE if metric != _THINKING or thinks]
    return draw_panels([panel for panel in panels if panel.curves], [run.label for run in runs])


def pass_at_k(evaluations: Sequence[PassAtKCurves]) -> Picture | None:
    datasets: dict[str, dict[str, Curve]] = defaultdict(dict)
    for evaluation in evaluations:
        for name, curve in evaluation.pass_at_k.items():
            if len(curve.x):
                datasets[name][evaluation.label] = curve
    panels = [Panel(name, "k", "pass@k", curves, doubling=True) for name, curves in datasets.items()]
    return draw_panels(panels, [evaluation.label for evaluation in evaluations])


def time(runs: Sequence[RunLog]) -> Picture | None:
    seeds = defaultdict(list)
    for run in runs:
        if any(seconds := [_mean_per_step(run.series(f"time/{phase}")) for phase in _PHASES]):
            seeds[run.label].append(seconds)
    if not seeds:
        return None
    names = [plain(label) for label in seeds]
    heights = np.array([2 + name.count("\n") for name in names])  # in lines of text
    figure = new_figure(6.5, 0.7 + 0.16 * heights.sum())
    axes = add_axes(figure, 1, 1, 0, "Seconds for each optimizer step")
    means = np.array([np.mean(rows, axis=0) for rows in seeds.values()])  # [labels, phases]
    starts, places = means.cumsum(axis=1) - means, heights.cumsum() - heights / 2
    bars = [axes.barh(places, means[:, i], 1.4, starts[:, i], color=COLOURS[i]) for i in range(len(_PHASES))]
    axes.bar_label(bars[-1], [f"{total:.3g}" for total in means.sum(axis=1)], padding=3, fontsize=8)
    axes.set_yticks(places, names, **TEXT)
    axes.set(xlim=(0, 1.1 * means.sum(axis=1).max()), ylim=(heights.sum(), 0))
    add_legend(figure, [bar[0] for bar in bars], _PHASES)
    return figure


def _largest_pass(runs: Sequence[RunLog]) -> list[str]:
    """The held-out pass@k of the largest k, unless it repeats another panel, as pass@1 often does."""
    names = {name for run in runs for name in run.metrics if name.startswith("eval_pass@")}
    if not names:
        return []
    largest = max(names, key=lambda name: (len(name), name))

    def values(metric: str) -> list[list[float]]:
        return [run.series(metric).y.round(5).tolist() for run in runs]

    return [] if values(largest) in map(values, _LEARNING) else [largest]


def _mean_per_step(curve: Curve) -> float:
    """A logged value is the mean of the steps since the last."""
    steps = np.diff(curve.x, prepend=0)
    return float(np.average(curve.y, weights=steps)) if steps.sum() else 0.0


def _panel(runs: Sequence[RunLog], metric: str, task: str | None, smooth: int) -> Panel:
    runs = [run for run in runs if run.task == task]
    x_name = "Optimizer step" if task is None else "Round" if metric == "regret" else "Environment steps"
    y_name = _NAMES.get(metric, metric.replace("eval_pass@", "Held-out pass@"))
    if metric.startswith("eval_"):  # evaluations are few and far apart, so an average would lag badly
        smooth = 1
    baselines = _curves(runs, _BASELINES[metric], smooth) if metric in _BASELINES else {}
    return Panel(task or "", x_name, y_name, _curves(runs, metric, smooth), baselines)


def _curves(runs: Sequence[RunLog], metric: str, smooth: int) -> dict[str, Curve]:
    seeds = defaultdict(list)
    for run in runs:
        if len((curve := run.series(metric)).x):
            seeds[run.label].append(smoothed(curve, smooth))
    return {label: across_seeds(curves, 0 if runs[0].task is None else 0.25) for label, curves in seeds.items()}
