"""From a dataset's saved samples to its scores."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trl_ext.errors import InputError
from trl_ext.evaluation.config import EvalConfig
from trl_ext.evaluation.folder import Record, SampleFile, file_for, write_whole
from trl_ext.evaluation.problems import ProblemSet
from trl_ext.evaluation.results import DatasetScores
from trl_ext.measures import Tally, estimates, is_correct, tally
from trl_ext.rewards import vote_labels


def summarise(
    problems: ProblemSet, samples: SampleFile, config: EvalConfig, grader: str, folder: Path
) -> DatasetScores:
    """Also writes each problem with its tally."""
    n, threshold, keys = config.num_samples, config.pass_threshold, problems.places
    # Many environments report success only as an episode ends by it.
    played = samples.by_problem(keys if problems.reward is None else (), n)
    reporting = {record.env for records in played for record in records if record.success is not None}

    tallies: dict[str, Tally] = {}
    totals: Counter[str] = Counter()

    def line(key: str, records: list[Record]) -> str:
        row, rewards = problems.row(key), [record.reward for record in records]
        correct = [is_correct(r.reward, bool(r.success) if r.env in reporting else None, threshold) for r in records]
        failed = sum(record.failure is not None for record in records)
        found = tally(rewards, correct, _votes(problems, row, records), has_failures=failed > 0)
        if found is not None:
            tallies[key] = found
            totals.update(failed=failed, unscored=rewards.count(None) - failed)
            totals.update(cut_off=sum(record.cut_off for record in records))
            totals.update(tokens=sum(record.tokens for record in records))
        shown = {name: row[name] for name in ("prompt", "answer", "seed") if name in row}
        return json.dumps({"problem": key, "rows": keys[key], **shown, "tally": found and asdict(found)}, default=str)

    write_whole(file_for(folder, "problems", problems.name), map(line, keys, samples.by_problem(keys, n), strict=True))
    if all(each.reward is None for each in tallies.values()):
        raise InputError(
            f"`{grader}` scored no sample of {problems.name}. Check its answers, or choose another reward."
        )
    facts = {
        "problems": len(tallies),
        "num_samples": n,
        "grader": grader,
        "pass_threshold": threshold,
        "repeated_rows": sum(map(len, keys.values())) - len(keys),
        "unscored_problems": len(keys) - len(tallies),
        "unscored_samples": totals["unscored"],
        "failed_episodes": totals["failed"],
        "cut_off": totals["cut_off"] / (n * len(tallies)),
        "mean_tokens": totals["tokens"] / (n * len(tallies)),
    }
    return DatasetScores(estimates(list(tallies.values())), facts, tallies)


def _votes(problems: ProblemSet, row: dict[str, Any], records: list[Record]) -> list[str | None] | None:
    if problems.reward is None:
        return None
    texts = [record.completion for record in records]
    columns = {"options": [row.get("options")] * len(texts), "prompts": [row["prompt"]] * len(texts)}
    columns["still_thinking"] = [record.still_thinking for record in records]
    return vote_labels(problems.reward, texts, **columns)
