"""Numbers and curves from a run's result. Shares are in percent."""

from functools import partial
from statistics import fmean

from .study import Column, Panel

WINDOW = 10
"""Steps over which a logged metric is averaged."""
COLLAPSE = 0.75
"""A run has collapsed if its held-out success ends under this share of its best, the base model's included."""


def pass_at(run, k=1, kind=None, evaluation=-1):
    passes = run["evaluations"][evaluation]["pass"]
    return 100 * fmean(passes[each][k - 1] for each in ([kind] if kind else passes))


def first_and_all_tries(run):
    """The mean of pass@1 and of pass@k over all samples, so that tuning favours neither."""
    return (pass_at(run) + pass_at(run, k=_samples(run))) / 2


def learning_curve(run):
    return {each["step"]: pass_at(run, evaluation=place) for place, each in enumerate(run["evaluations"])}


def mean_while_learning(run):
    return fmean(score for step, score in learning_curve(run).items() if step) if run["logs"] else None


def collapsed(run):
    return pass_at(run) < COLLAPSE * max(learning_curve(run).values()) if run["logs"] else None


def effective_share(run):
    return 100 * run["logs"][-1]["effective_steps"] / len(run["logs"]) if run["logs"] else None


def generated_tokens(run):
    return sum(log["tokens/generated"] for log in run["logs"]) if run["logs"] else None


def pass_column(k, kind=None, is_compared=False):
    return Column(f"pass@{k}{_of(kind)}", partial(pass_at, k=k, kind=kind), is_compared=is_compared)


def last_logged(title, metric):
    return Column(
        title, lambda run: fmean(log[metric] for log in run["logs"][-WINDOW:]) if run["logs"] else None, ".2f"
    )


def pass_panel(kind=None):
    def curve(run):
        return {k: pass_at(run, k, kind) for k in range(1, _samples(run) + 1) if k.bit_count() == 1}

    return Panel("k", f"Held-out pass@k{_of(kind)} (%)", curve)


def logged_panel(title, metric):
    def curve(run):
        values, width = [log[metric] for log in run["logs"]], WINDOW // 2
        return {end: fmean(values[end - width : end]) for end in range(width, len(values) + 1, width)}

    return Panel("Step", title, curve)


def _samples(run):
    return len(next(iter(run["evaluations"][-1]["pass"].values())))


def _of(kind):
    return f", {kind}" if kind else ""
