"""The studies at a few steps each: that every arm runs, and that results are kept, paired and held out."""

import importlib
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from paths import ROOT


@pytest.fixture
def studies(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    command, cipher, small_model = (
        importlib.import_module(f"studies.{m}") for m in ("__main__", "cipher", "small_model")
    )
    stand_in = str(tmp_path / "stand-in for SmolLM2")
    for each in small_model.untrained([*cipher.Cipher.tokens, "Code", *(f" {word}" for word in cipher.SPELT)]):
        each.save_pretrained(stand_in)
    for name, study in command.STUDIES.items():
        plan = study.budget.task.pretraining
        monkeypatch.setattr(study.budget.task, "pretraining", replace(plan, steps=2, model=plan.model and stand_in))
        small = {"training_problems": 2, "problems_per_step": 2, "held_out_problems": 1, "steps": 2, "evaluations": 1}
        monkeypatch.setitem(
            command.STUDIES, name, replace(study, budget=replace(study.budget, **small), rates=study.rates[:1])
        )
    return command


def test_every_arm_of_every_study_runs(studies, tmp_path, capsys):
    # The others have these studies' arms.
    names = ["repo", "rl_plus", "ei", "starpo_long", "rapo", "combined", "smollm2_repo"]
    studies.main([*names, "--seeds", "1", "--output_dir", str(tmp_path)])
    tables = dict(section.split("\n", 1) for section in capsys.readouterr().out.split("## ")[1:])
    for name in names:
        study = studies.STUDIES[name]
        assert all(f"| {arm} | {study.rates[0]:g} |" in tables[name] for arm in study.arms)
        assert (tmp_path / f"study_{name}.png").read_bytes().startswith(b"\x89PNG")


def test_computed_pass_at_k_is_what_sampling_finds(studies):
    from studies.small_model import teach, untrained
    from studies.watch import Watch

    model, tokenizer = untrained(["a", "b", "1", "2"])
    # After `a`, the answer 1 is right two times in four, since 11 is not. After `b`, it is right one time in four.
    replies = {"a": ["1", "1", "11", "2"], "b": ["1", "2", "2", "2"]}
    teach(model, tokenizer, [[[p, f"{reply}<eos>"] for p in replies for reply in replies[p]]] * 150, 1e-2)
    rows = {"words": [{"prompt": prompt, "answer": "1"} for prompt in replies]}
    budget = replace(studies.STUDIES["smollm2_ei"].budget, samples=2000)
    watch = Watch(budget, rows, tokenizer, seed=0, max_completion_length=4)
    expected = [1 - ((1 / 2) ** k + (3 / 4) ** k) / 2 for k in (1, 2, 3)]
    assert watch.computed(model)["words"][:3] == pytest.approx(expected, abs=0.005)
    assert watch.sampled(model)["words"][:3] == pytest.approx(expected, abs=0.03)


def test_a_run_has_collapsed_if_it_ends_a_quarter_below_its_best(studies):
    def run(*scores):
        return {"evaluations": [{"step": i, "pass": {"lakes": [p]}} for i, p in enumerate(scores)], "logs": [{}]}

    study = studies.STUDIES["starpo"]
    runs = [run(0.2, 0.4, 0.29), run(0.2, 0.14, 0.14), run(0.2, 0.4, 0.31), run(0.4, 0.1, 0.4), run(0.2, 0.3, 0.4)]
    assert studies.report.table(replace(study, columns=study.columns[:1]), {}, {"StarPO": runs}).endswith("| 2 of 5 |")


def test_an_arm_with_more_updates_is_watched_by_its_generations(studies, tmp_path):
    study = studies.STUDIES["starpo_long"]
    budget = replace(study.budget, steps=4, evaluations=2, problems_per_step=4, training_problems=16)
    run = studies.Runs(tmp_path).result(budget, study.arms["Four updates a step"], 1e-3, 1, "test")
    assert [log["step"] for log in run["logs"]] == [4, 8, 12, 16]
    assert [each["step"] for each in run["evaluations"]] == [2, 4]


def test_only_an_unchanged_run_is_reused(studies, tmp_path):
    study, runs = studies.STUDIES["repo"], studies.Runs(tmp_path)
    run = {"budget": study.budget, "arm": study.arms["RePO, recency"], "rate": 1e-3, "seed": 1, "part": "test"}
    first = runs.result(**run)
    assert first["logs"][-1]["learning_rate"] == pytest.approx(1e-3)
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
