"""Runs the studies of docs/studies.md: tunes each arm's learning rate, trains the reported seeds, and prints tables."""

import argparse
from pathlib import Path

from . import report
from .designs import STUDIES
from .runs import Runs

TUNING_SEED = 0


def tuned_rate(study, arm, runs):
    """The lowest of equally good rates."""

    def score(rate):
        return study.tuned_on(runs.result(study.budget, arm, rate, TUNING_SEED, "validation"))

    return max(sorted(study.rates), key=score) if len(study.rates) > 1 else study.rates[0]


def conduct(study, runs, seeds):
    """Each arm's rate, and its results on the test problems. Each result starts with the base model's evaluation."""
    rates = {name: tuned_rate(study, arm, runs) for name, arm in study.arms.items()}
    results = {report.BASE: [runs.untrained(study.budget, seed, "test") for seed in seeds]}
    for name, arm in study.arms.items():
        trained = [runs.result(study.budget, arm, rates[name], seed, "test") for seed in seeds]
        pairs = zip(results[report.BASE], trained, strict=True)
        results[name] = [run | {"evaluations": base["evaluations"] + run["evaluations"]} for base, run in pairs]
    return rates, results


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.studies", description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=f"of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default 1 to 5, or 1 to 3 on SmolLM2")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/studies"), help="finished runs are kept")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.studies if name not in STUDIES]:
        parser.error(f"There is no study named {unknown[0]}. Choose from {', '.join(STUDIES)}.")
    if (seeds := options.seeds) and (TUNING_SEED in seeds or len(set(seeds)) < len(seeds)):
        parser.error(f"The seeds must differ from each other and from {TUNING_SEED}, which tunes the rates.")

    runs = Runs(options.output_dir)
    for name in options.studies:
        rates, results = conduct(STUDIES[name], runs, seeds or STUDIES[name].seeds)
        report.draw(STUDIES[name], results, options.output_dir / f"study_{name}.png")
        print(f"\n## {name}\n\n{report.table(STUDIES[name], rates, results)}", flush=True)


if __name__ == "__main__":
    main()
