"""The studies at a few steps each: that every arm runs, and that results are kept, paired and held out."""

import importlib
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def studies(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    command = importlib.import_module("studies.__main__")
    for name, study in command.STUDIES.items():
        monkeypatch.setattr(study.budget.task, "pretraining_steps", 2)
        small = {"training_problems": 2, "problems_per_step": 2, "held_out_problems": 1, "steps": 2, "evaluations": 1}
        monkeypatch.setitem(
            command.STUDIES, name, replace(study, budget=replace(study.budget, **small), rates=study.rates[:1])
        )
    return command


def test_every_arm_of_every_study_runs(studies, tmp_path, capsys):
    names = ["repo", "rl_plus", "ei", "starpo", "rapo", "combined"]  # the others differ only in their rates
    studies.main([*names, "--seeds", "1", "--output_dir", str(tmp_path)])
    tables = dict(section.split("\n", 1) for section in capsys.readouterr().out.split("## ")[1:])
    for name in names:
        study = studies.STUDIES[name]
        assert all(f"| {arm} | {study.rates[0]:g} |" in tables[name] for arm in study.arms)
        assert (tmp_path / f"study_{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_named_model_is_taught_the_task_and_only_an_unchanged_run_is_reused(studies, tiny, tmp_path):
    study, runs = studies.STUDIES["repo"], studies.Runs(tmp_path, str(tiny()))
    run = {"budget": study.budget, "arm": study.arms["RePO, recency"], "rate": 1e-3, "seed": 1, "part": "test"}
    first = runs.result(**run)
    assert first["logs"][-1]["learning_rate"] == pytest.approx(3e-5)
    assert first["logs"][-1]["replay/hit_rate"] == 1
    assert runs.result(**run) == first  # its timings too

    changes = {"budget": replace(study.budget, steps=1), "arm": study.arms["RePO, full"], "rate": 1e-4, "seed": 2}
    for count, change in enumerate([*changes.items(), ("part", "validation")], 2):
        runs.result(**run | dict([change]))
        assert len(list((tmp_path / "results").iterdir())) == count


def test_no_problem_is_in_two_parts(studies):
    task, rng = studies.STUDIES["rapo"].budget.task, random.Random(0)  # the task with the fewest problems
    parts = [{task.problem("parcels", p, rng)["prompt"] for _ in range(300)} for p in ("train", "validation", "test")]
    assert len(set.union(*parts)) == sum(map(len, parts))


def test_the_rate_is_chosen_on_validation_problems_with_the_tuning_seed(studies):
    scores = {(rate, 0, "validation"): score for rate, score in {1: 0.2, 2: 0.7, 3: 0.7, 4: 0.1}.items()}
    runs = SimpleNamespace(result=lambda budget, arm, *key: scores[key])
    assert studies.tuned_rate(replace(studies.STUDIES["ei"], rates=(4, 3, 2, 1), tuned_on=float), None, runs) == 2


def test_differences_are_paired_by_seed(studies):
    column = replace(studies.STUDIES["ei"].columns[-1], of_run=float)
    study = replace(studies.STUDIES["ei"], columns=(column,))
    table = studies.report.table(study, {}, {"GRPO": [10, 20, 30], "EI": [14, 25, 36]})
    assert table.endswith("| EI |  | 25.0 ± 27.3 | **+5.0 ± 2.5** |")  # t = 4.303, and the spreads are 11 and 1


@pytest.mark.parametrize("arguments", [["grpo"], ["--seeds", "0", "1"], ["--seeds", "1", "1"]])
def test_bad_arguments_are_refused(studies, arguments, capsys):
    with pytest.raises(SystemExit):
        studies.main(arguments)
    assert ("must differ" if "--seeds" in arguments else "no study named grpo") in capsys.readouterr().err
