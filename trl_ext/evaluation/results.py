"""What an evaluation found, how it is shown and stored, and the comparison of two."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from trl_ext.errors import InputError, printable
from trl_ext.evaluation.folder import HEADER, RESULTS, file_for, read_stored, write_whole
from trl_ext.evaluation.identity import without_settings
from trl_ext.measures import Estimate, Tally, paired_differences

_OF_THE_MODEL = ("weights", "model_settings")


@dataclass
class DatasetScores:
    """On one dataset."""

    metrics: dict[str, Estimate]
    facts: dict[str, Any]
    """Counts of problems and samples, and of what was left out."""
    tallies: dict[str, Tally] = field(default_factory=dict, repr=False)
    """By each problem's key."""


@dataclass(repr=False)
class Evaluation:
    model: str
    settings: dict[str, Any]
    datasets: dict[str, DatasetScores]

    def __getitem__(self, metric: str) -> Estimate:
        """Where there is one dataset."""
        if len(self.datasets) > 1:
            raise KeyError(f"There are several datasets: use `.datasets[{next(iter(self.datasets))!r}].metrics`.")
        return next(iter(self.datasets.values())).metrics[metric]

    def __repr__(self) -> str:
        lines = [self.model, *self._remarks()]
        for name, scores in self.datasets.items():
            lines.append(f"{name}: {_describe(scores.facts)}")
            shown = {metric: each for metric, each in scores.metrics.items() if _is_shown(metric, scores.facts)}
            lines += [f"  {metric:<10}{self._figures(metric, each)}" for metric, each in shown.items()]
        return "\n".join(map(printable, lines))

    def _remarks(self) -> list[str]:
        return []

    def _figures(self, metric: str, estimate: Estimate, sign: str = "") -> str:
        style = sign + (".3g" if metric == "reward" else ".1%")
        interval = (
            "" if estimate.low is None else f"   (95% interval {estimate.low:{style}} to {estimate.high:{style}})"
        )
        return f"{estimate.value:{style}}".rjust(8) + interval

    def save(self, path: Path, header: dict[str, Any] = HEADER) -> None:
        datasets = {
            name: scores.facts | {"metrics": {metric: asdict(each) for metric, each in scores.metrics.items()}}
            for name, scores in self.datasets.items()
        }
        stored = header | {"model": self.model, "settings": self.settings, "datasets": datasets}
        write_whole(path, [json.dumps(stored, indent=2, default=str)])

    @classmethod
    def load(cls, output_dir: str | os.PathLike[str]) -> Self:
        folder = Path(output_dir).expanduser()
        folder = folder.parent if folder.name == RESULTS else folder
        stored, datasets = read_stored(folder / RESULTS), {}
        try:
            for name, facts in stored["datasets"].items():
                metrics = {metric: Estimate(**each) for metric, each in facts.pop("metrics").items()}
                facts["grader"] = without_settings(facts["grader"])
                with file_for(folder, "problems", name).open("rb") as file:
                    rows = (json.loads(line) for line in file if line.strip())
                    tallies = {row["problem"]: Tally(**row["tally"]) for row in rows if row["tally"]}
                datasets[name] = DatasetScores(metrics, facts, tallies)
            return cls(stored["model"], stored["settings"], datasets)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"The results in {folder} are damaged ({error!r}). Run that evaluation again.") from error


class Comparison(Evaluation):
    """Its metrics are the second model's less the first's. `settings` holds those on which the two differ."""

    def _remarks(self) -> list[str]:
        return [
            f"They differ in `{name}`: {first!r}, then {second!r}." for name, (first, second) in self.settings.items()
        ]

    def _figures(self, metric: str, estimate: Estimate, sign: str = "+") -> str:
        return super()._figures(metric, estimate, sign)


def compare(first: Evaluation | str | os.PathLike[str], second: Evaluation | str | os.PathLike[str]) -> Comparison:
    """By how much `second` beats `first` on the problems that they share, with paired 95% intervals.

    Each is what `evaluate` returned, or its `output_dir`.
    """
    a, b = (each if isinstance(each, Evaluation) else Evaluation.load(each) for each in (first, second))
    settings = {name: (value, b.settings.get(name)) for name, value in a.settings.items()}
    datasets = {}
    for name, after in b.datasets.items():
        # By the problems, since the same file may go by two names.
        before = a.datasets.get(name) or max(a.datasets.values(), key=lambda s: len(s.tallies.keys() & after.tallies))
        shared = [key for key in after.tallies if key in before.tallies]
        if shared:
            metrics = paired_differences(*([scores.tallies[key] for key in shared] for scores in (before, after)))
            facts = {"problems": len(shared), "unpaired_problems": len(before.tallies.keys() ^ after.tallies)}
            facts["num_samples"] = min(before.facts["num_samples"], after.facts["num_samples"])
            for fact in ("unscored_samples", "failed_episodes"):  # an outage would pass for a worse model
                facts[fact] = before.facts.get(fact, 0) + after.facts.get(fact, 0)
            datasets[name] = DatasetScores(metrics, facts)
            for fact in ("grader", "pass_threshold", "num_samples"):
                settings[f"{fact} of {name}"] = before.facts[fact], after.facts[fact]
    if not datasets:
        raise InputError(f"The evaluations of {a.model} and {b.model} share no problem, so they cannot be paired.")
    settings["datasets"] = (None, None) if len(datasets) == len(a.datasets) == len(b.datasets) else _names(a, b)
    differing = {name: pair for name, pair in settings.items() if pair[0] != pair[1] and name not in _OF_THE_MODEL}
    return Comparison(f"{b.model}, less {a.model}", differing, datasets)


def _names(first: Evaluation, second: Evaluation) -> tuple[list[str], list[str]]:
    return list(first.datasets), list(second.datasets)


def _is_shown(metric: str, facts: dict[str, Any]) -> bool:
    if not metric.startswith("pass@"):
        return True
    k = int(metric.removeprefix("pass@"))
    return k == facts["num_samples"] or k.bit_count() == 1


def _describe(facts: dict[str, Any]) -> str:
    parts = [f"{facts['problems']:,} problems with {facts['num_samples']:,} samples each"]
    remarks = {
        "repeated_rows": "{:,} rows repeat a problem",
        "unscored_problems": "{:,} more problems could not be scored and are left out",
        "unscored_samples": "{:,} unscored samples count as wrong",
        "failed_episodes": "{:,} episodes failed and count as wrong until a further run plays them again",
        "unpaired_problems": "{:,} that only one model has are left out",
        "cut_off": "{:.1%} of the samples were cut off by the length limit",
    }
    return "; ".join(parts + [text.format(facts[name]) for name, text in remarks.items() if facts.get(name)])
