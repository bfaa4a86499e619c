"""The held-out scores with which `trl-ext train` ends."""

from collections.abc import Mapping
from typing import Any


def held_out_lines(before: Mapping[str, Any] | None, after: Mapping[str, Any], shows_reward: bool) -> list[str]:
    """A line for each score in the log `after`, beside the same score from before training, if there is one."""
    logs = {" before": before, " after": after} if before else {"": after}
    has_env = "eval_episodes/failed" in after
    scores = {"return" if has_env else "reward": "eval_reward"} if has_env or shows_reward else {}
    name, rate = ("success", "eval_episodes/success") if has_env else ("accuracy", "eval_pass@1")
    if rate in after or not scores:
        scores[name] = rate
    lines = [
        f"Held-out {name}: " + ", ".join(_figure(log, metric) + when for when, log in logs.items())
        for name, metric in scores.items()
    ]
    if any(log.get("eval_failed_episodes") for log in logs.values()):
        counts = (f"{log.get('eval_failed_episodes', 0):,.0f}{when}" for when, log in logs.items())
        lines.append(
            f"Held-out episodes that failed, of {after['eval_total_episodes']:,}: {', '.join(counts)}. They count as "
            "unsuccessful, and have no return."
        )
    if unscored := after.get("eval_unscored_samples"):
        lines.append(
            f"{unscored:,} held-out samples got no score. They count as wrong, but a problem with no scored sample is "
            "left out."
        )
    return lines


def _figure(log: Mapping[str, Any], metric: str) -> str:
    value = log.get(metric)
    return "unscored" if value is None else format(value, ".3g" if metric == "eval_reward" else ".1%")
