"""Reads the three kinds of result file."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trl_ext.errors import InputError, printable
from trl_ext.plots.curves import Curve

_VERSION = 1
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


class ForeignFile(InputError):
    """Valid JSON that some other program wrote."""


@dataclass
class RunLog:
    path: Path
    label: str
    logs: list[dict[str, Any]]
    task: str | None = None
    """None for a language model's training run."""
    seed: Any = None

    def series(self, metric: str) -> Curve:
        """The finite values in order of step, with the interval logged beside them. A step's last value stands.

        Of evaluations the first does, since one after training may be of the best checkpoint, or on other data.
        """
        rows = {}
        for log in reversed(self.logs) if metric.startswith("eval_") else self.logs:
            if metric in log:
                row = [_number(self.path, log, name) for name in ("step", metric, f"{metric}_low", f"{metric}_high")]
                if math.isfinite(row[0]) and math.isfinite(row[1]):
                    rows[row[0]] = row
        return _curve(list(rows.values()))

    @property
    def metrics(self) -> set[str]:
        return {name for log in self.logs for name in log} - {"step"}


@dataclass
class PassAtKCurves:
    path: Path
    label: str
    pass_at_k: dict[str, Curve]
    """By data set."""


def read(path: Path) -> RunLog | PassAtKCurves:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is cut short, or is not JSON: {error}.") from error
    kind = content.get("format") if isinstance(content, dict) else ""
    if kind is None and "log_history" in content:
        return RunLog(path, "", _logs(path, content))
    if kind not in ("trl-ext-eval", "trl-ext-control"):
        raise ForeignFile(f"{path} is neither a trainer_state.json nor a results.json of trl-ext.")
    if (version := _number(path, content, "version")) != _VERSION:
        remedy = " Upgrade trl-ext." if version > _VERSION else ""
        raise InputError(f"{path} has format version {content.get('version')}, and this reads {_VERSION}.{remedy}")
    if kind == "trl-ext-control":
        label, task = (_field(path, content, name, str) for name in ("label", "task"))
        return RunLog(path, label, _logs(path, content), task, content.get("seed"))
    datasets = _field(path, content, "datasets", dict)
    curves = {name: _pass_at_k(path, _field(path, datasets, name, dict)) for name in datasets}
    return PassAtKCurves(path, _field(path, content, "model", str), curves)


def _logs(path: Path, content: dict[str, Any]) -> list[dict[str, Any]]:
    logs = _field(path, content, "log_history", list)
    for index, log in enumerate(logs, 1):
        if not isinstance(log, dict) or not math.isfinite(_number(path, log, "step")):
            raise InputError(f"{path}: entry {index} of `log_history` has no `step`.")
    return logs


def _pass_at_k(path: Path, dataset: dict[str, Any]) -> Curve:
    metrics, rows = _field(path, dataset, "metrics", dict), []
    for name in metrics:
        if match := re.fullmatch(r"pass@([1-9]\d*)", name):
            score = _field(path, metrics, name, dict)
            if "value" not in score:
                raise InputError(f"{path}: `{name}` has no `value`.")
            rows.append([float(match[1]), *(_number(path, score, part) for part in ("value", "low", "high"))])
    return _curve([row for row in rows if math.isfinite(row[1])])


def _curve(rows: list[list[float]]) -> Curve:
    x, y, low, high = np.array(sorted(rows)).reshape(-1, 4).T
    return Curve(x, y, low, high)


def _field(path: Path, parent: dict[str, Any], name: str, expected: type) -> Any:
    if not isinstance(parent.get(name), expected):
        raise InputError(f"{path}: `{printable(name)}` is missing, or is not {_JSON_NAMES[expected]}.")
    return parent[name]


def _number(path: Path, parent: dict[str, Any], name: str) -> float:
    value = parent.get(name)
    try:
        return math.nan if value is None else float(value)
    except TypeError, ValueError:
        raise InputError(f"{path}: `{name}` is {value!r:.60}, which is not a number.") from None
