"""A study's table and picture, from each arm's runs in the order of their seeds."""

from statistics import fmean

from matplotlib.figure import Figure
from scipy.stats import sem, t

from trl_ext.plots.canvas import COLOURS

BASE = "Base model"


def mean_and_margin(values):
    """The margin is half of Student's 95% interval, and 0 for a single value."""
    return fmean(values), t.ppf(0.975, len(values) - 1) * sem(values) if len(values) > 1 else 0.0


def table(study, rates, runs):
    titles = [title for c in study.columns for title in [c.title, *[f"less {study.reference}"] * c.is_compared]]
    lines = [["Arm", "Rate", *titles], ["---"] * (2 + len(titles))]
    for arm, own in runs.items():
        cells = [arm, f"{rates[arm]:g}" if arm in rates else ""]
        for column in study.columns:
            values, reference = ([column.of_run(run) for run in each] for each in (own, runs[study.reference]))
            cells.append("" if None in values else _figure(values, column.style))
            if column.is_compared:
                is_blank = None in values or arm == study.reference
                cells.append("" if is_blank else _difference(values, reference, column.style))
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _figure(values, style, sign=""):
    if isinstance(values[0], bool):
        return f"{sum(values)} of {len(values)}"
    mean, margin = mean_and_margin(values)
    return f"{mean:{sign}{style}}" + f" ± {margin:{style}}" * (len(values) > 1)


def _difference(values, reference, style):
    """Paired by seed, and bold where the interval leaves out 0."""
    gains = [value - other for value, other in zip(values, reference, strict=True)]
    (mean, margin), text = mean_and_margin(gains), _figure(gains, style, "+")
    return f"**{text}**" if len(gains) > 1 and abs(mean) > margin else text


def draw(study, runs, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    colours = {BASE: "grey"} | dict(zip(study.arms, COLOURS, strict=False))
    for axes, panel in zip(figure.subplots(1, len(study.panels)), study.panels, strict=True):
        for arm, own in runs.items():
            curves = [panel.of_run(run) for run in own]
            if len(xs := list(curves[0])) > 1:
                by_x = [[curve[x] for curve in curves] for x in xs]
                axes.plot(xs, list(map(fmean, by_x)), "--" if arm == BASE else "-", color=colours[arm], label=arm)
                axes.fill_between(xs, list(map(min, by_x)), list(map(max, by_x)), color=colours[arm], alpha=0.1, lw=0)
        axes.set(xlabel=panel.x_name, ylabel=panel.y_name)
        axes.spines[["top", "right"]].set_visible(False)
        if panel.x_name == "k":
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
