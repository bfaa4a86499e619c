import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_ext.cli import main
from trl_ext.control.bandits import BanditConfig, TwoArms, run_bandits, two_armed_examples
from trl_ext.control.bandits.posteriors import Gaussian
from trl_ext.control.bandits.strategies import ReMax

# Final regret and its standard error, from a run of the authors' code.
AUTHORS = {
    "Beta bandit": {"Softmax": (58.6, 1.3), "UCB": (56.4, 0.7), "Thompson": (28.2, 0.9)},
    "Gaussian bandit": {"Softmax": (241, 23), "UCB": (47.4, 3.2), "Thompson": (68.6, 1.9)},
}


def test_the_examples_have_their_closed_form_optima():
    examples = two_armed_examples()
    for example in examples[:5]:
        m = example.retries
        p = 1 / (1 + 3 ** (-1 / (m - 1))) if m > 1 else 1
        assert example.best_policy() == pytest.approx(p, abs=1e-9)
        assert example.objective(p) == pytest.approx(0.75 * (1 - (1 - p) ** m) + 0.25 * (1 - p**m), abs=1e-12)
    for example, prize in zip(examples[5:10], (1, 2, 3, 5, 10), strict=True):
        assert example.best_policy() == pytest.approx((prize - 2) / (3 * prize - 4) if prize > 2 else 0, abs=1e-9)
        assert example.softmax_policy() == pytest.approx(1 / (1 + math.e))
    for example in examples[10:]:
        assert example.best_policy() == pytest.approx(1, abs=1e-7)
        assert example.objective(0.3) == pytest.approx(1 - 0.7**example.retries)


@settings(max_examples=10)
@given(st.floats(0.1, 0.9), st.floats(1.5, 6))
def test_the_optimum_at_any_odds_and_real_m(chance, m):
    odds = (chance / (1 - chance)) ** (1 / (m - 1))
    assert TwoArms("", ((0, 1), (1, 0)), (chance, 1 - chance), m).best_policy() == pytest.approx(odds / (1 + odds))


def test_the_baselines_regrets_agree_with_the_authors():
    results = run_bandits(BanditConfig(algorithms=["softmax", "ucb", "thompson"]))
    assert len(results) == 6
    for result in results:
        regret, error = AUTHORS[result["task"]][result["label"]]
        assert abs(result["regret"] - regret) < 3 * math.hypot(error, result["standard_error"])


def test_remax_finds_the_posteriors_best_mixture():
    # With a gap D ~ N(μ, σ²), J_2 peaks at p = E[D⁺] / E[|D|]. Here μ = 1/2 and σ² = 1 + 1/2.
    posterior = Gaussian(64, 2, np.random.default_rng(0))
    posterior.observe(np.ones(64, int), np.ones(64))
    z, sigma = 0.5 / math.sqrt(1.5), math.sqrt(1.5)
    lead = 0.5 * (1 + math.erf(z / math.sqrt(2))) / 2 + sigma * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    best = lead / (2 * lead - 0.5)
    remax = ReMax(2, (64, 2), torch.device("cpu"))
    pulls = np.concatenate([remax(posterior) for _ in range(6)])
    assert float(remax.logits.softmax(1)[:, 1].mean()) == pytest.approx(best, abs=0.015)
    assert pulls.mean() == pytest.approx(best, abs=0.07)


def test_the_command_prints_a_table_and_saves_repeatable_curves(capsys):
    flags = ["bandit", "--rounds", "3", "--instances", "6", "--remax_instances", "4", "--arms", "3", "--retries", "1.5"]
    main(flags)
    printed = capsys.readouterr().out
    assert "0.6340   0.8995" in printed
    [folder] = Path().glob("bandits-*")
    saved = {path.parent.name: json.loads(path.read_text()) for path in folder.glob("*/results.json")}
    assert len(saved) == 8
    remax = saved["gaussian-remax_1.5"]
    assert (remax["format"], remax["version"], remax["instances"]) == ("trl-ext-control", 1, 4)
    assert [log["step"] for log in remax["log_history"]] == [1, 2, 3]
    assert all(log["regret_low"] <= log["regret"] <= log["regret_high"] for log in remax["log_history"])
    assert f"Gaussian bandit ReMax (m = 1.5) {remax['regret']:.1f}" in " ".join(printed.split())

    main([*flags, "--priors", "gaussian", "--algorithms", "remax", "--output_dir", "alone"])
    assert json.loads(Path("alone/gaussian-remax_1.5/results.json").read_text())["log_history"] == remax["log_history"]
    with pytest.raises(SystemExit, match="alone is not empty"):
        main([*flags, "--output_dir", "alone"])


def test_numpys_numbers_are_saved():
    sweep = {"seed": np.int64(1), "retries": list(np.arange(2, 4))}
    run_bandits(BanditConfig(output_dir="sweep", priors=["beta"], rounds=1, instances=2, **sweep))
    saved = json.loads(Path("sweep/beta-remax_3/results.json").read_text())
    assert (saved["seed"], saved["config"]["retries"]) == (1, [2, 3])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--retries 0", "`retries` is 0.0, but must be a finite number above 0"),
        ("--retries 2 2", "different values"),
        ("--priors cauchy", "beta, gaussian"),
        ("--algorithms greedy", "softmax, ucb, thompson, remax"),
        ("--algorithms ucb --retries 2", "applies only to the algorithm `remax`"),
        ("--instances 1", "at least 2"),
        ("--instances 8 --remax_instances 9", "`instances` is only 8"),
        ("--device tpu", "this machine has: cpu"),
    ],
)
def test_bad_input(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["bandit", *flags.split()])
    assert not list(Path().iterdir())
