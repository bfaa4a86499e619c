"""pass@k, votes and intervals, against exact arithmetic and published formulas."""

import json
import math
import random
from fractions import Fraction
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.functional import pass_at_k
from trl_ext.measures import Tally, estimates, paired_differences, tally

Z = 1.959964


def estimate(n, c, k):
    return pass_at_k(torch.tensor([n]), torch.tensor([c]), k).item()


def counted(correct, n=1):
    return [Tally(n, c, c / n) for c in correct]


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(correct, data):
    k = data.draw(st.integers(1, len(correct)))
    subsets = list(combinations(correct, k))
    assert estimate(len(correct), sum(correct), k) == pytest.approx(sum(map(any, subsets)) / len(subsets), abs=1e-14)


@pytest.mark.parametrize("c", [0, 1, 2, 37, 2048, 4095, 4096])
@pytest.mark.parametrize("k", [1, 2, 100, 2048, 4095, 4096])
def test_pass_at_k_stays_exact_with_thousands_of_samples(c, k):
    exact = 1 - Fraction(math.comb(4096 - c, k), math.comb(4096, k))
    assert estimate(4096, c, k) == pytest.approx(float(exact), rel=1e-12, abs=0)


def test_problems_may_differ_in_their_samples():
    found = pass_at_k(torch.tensor([4, 2, 4, 8]), torch.tensor([1, 1, 1, 0]), 2)
    assert found.tolist() == pytest.approx([0.5, 1, 0.5, 0])
    assert pass_at_k(torch.tensor([], dtype=torch.long), torch.tensor([], dtype=torch.long), 2).shape == (0,)


@pytest.mark.parametrize(("n", "c", "k"), [(4, 1, 5), (4, 1, 0), (4, 1, 1.5), (4, 5, 1), (4, -1, 1), (4, 0.5, 1)])
def test_impossible_counts_are_refused(n, c, k):
    with pytest.raises(ValueError, match="must be"):
        estimate(n, c, k)


def test_the_gsm8k_solutions_labels(samples):
    rows = map(json.loads, (samples / "gsm8k_model_solutions.jsonl").read_text(encoding="utf-8").splitlines())
    correct = [sum(value["is_correct"] for value in row.values() if isinstance(value, dict)) for row in rows]
    found = estimates(counted(correct, 4))
    assert [round(found[f"pass@{k}"].value, 4) for k in (1, 2, 4)] == [0.3793, 0.5327, 0.6725]


@pytest.mark.parametrize(
    ("votes", "expected"),
    [("aab", 1), ("abb", 0), ("ab", 0.5), ("abc", 1 / 3), ("a--", 1), ("---", 0), ("aabbc", 0.5)],
)
def test_a_vote(votes, expected):
    correct = [vote == "a" for vote in votes]
    found = tally(list(map(float, correct)), correct, [None if vote == "-" else vote for vote in votes])
    assert found.majority == pytest.approx(expected)


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_on_single_samples_the_interval_is_agresti_and_coulls(correct):
    count = len(correct) + Z**2
    centre = (sum(correct) + Z**2 / 2) / count
    margin = Z * math.sqrt(centre * (1 - centre) / count)
    found = estimates(counted(correct))["pass@1"]
    assert (found.low, found.high) == pytest.approx((max(centre - margin, 0), min(centre + margin, 1)), abs=1e-6)
    assert found.low <= found.value <= found.high


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_on_single_samples_the_paired_interval_is_bonett_and_prices(pairs):
    gained, lost = ((pairs.count(kind) + 1) / (len(pairs) + 2) for kind in ((False, True), (True, False)))
    margin = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / (len(pairs) + 2))
    found = paired_differences(*map(counted, zip(*pairs, strict=True)))["pass@1"]
    expected = max(gained - lost - margin, -1), min(gained - lost + margin, 1)
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-6)


def test_the_mean_reward_has_students_interval():
    found = estimates([Tally(1, 0, reward) for reward in (1.0, 2.0, 6.0)])["reward"]
    assert (found.value, found.high - 3) == pytest.approx((3, 4.302653 * math.sqrt(7 / 3)))
    assert estimates([Tally(1, 0, 2.0)])["reward"].low is None


@pytest.mark.parametrize(("a", "b"), [(0.05, 1), (0.3, 0.3), (2, 5)])
def test_intervals_cover_the_truth_on_thirty_problems(a, b):
    """Each problem's chance is Beta(a, b), so the true pass@k has a closed form."""
    rng, covered = random.Random(0), {1: 0, 8: 0}
    for _ in range(200):
        chances = [rng.betavariate(a, b) for _ in range(30)]
        found = estimates(counted([sum(rng.random() < p for _ in range(8)) for p in chances], 8))
        for k in covered:
            truth = 1 - math.prod((b + i) / (a + b + i) for i in range(k))
            covered[k] += found[f"pass@{k}"].low <= truth <= found[f"pass@{k}"].high
    assert min(covered.values()) >= 184  # 95%, less two standard errors


@given(st.lists(st.lists(st.sampled_from([None, 0.0, 1.0]), min_size=3, max_size=3), min_size=1, max_size=20))
def test_every_failed_episode_counts_as_wrong_and_has_no_return(groups):
    found = estimates([tally(group, [each == 1 for each in group], has_failures=None in group) for group in groups])
    assert found["pass@1"].value == pytest.approx(sum(group.count(1) for group in groups) / (3 * len(groups)))
    means = [group.count(1) / (3 - group.count(None)) for group in groups if group.count(None) < 3]
    assert found["reward"].value == pytest.approx(sum(means) / len(means)) if means else "reward" not in found


def test_a_vote_is_reported_unless_a_solved_problem_has_no_answers():
    voted = Tally(2, 2, 1.0, majority=1.0)
    assert estimates([voted, Tally(2, 0, 0.0)])["maj@2"].value == 0.5
    assert "maj@2" not in estimates([voted, Tally(2, 1, 0.5)])
