import math
import statistics
from functools import partial
from itertools import product

import pytest
import torch
from formula import assert_follows_objective, best_of_advantages
from harness import build, train, vectors
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import load_model

from trl_ext import EIConfig, EITrainer, ExpectedImprovement, InputError
from trl_ext.functional import expected_improvement
from trl_ext.functional import expected_improvement_advantages as advantages

CASES = {case["name"]: case for case in vectors("remax")["cases"]}
PRESET = {"trainer_class": EITrainer, "config_class": EIConfig}
tensor = partial(torch.tensor, dtype=torch.float64)
assert_close = partial(torch.testing.assert_close, atol=1e-9, rtol=0)


def test_the_kernel_matches_the_authors():
    case = CASES["expected_improvement"]
    for result in case["results"]:
        actual = expected_improvement(tensor(case["R"]), tensor(case["pi"]), tensor(case["q"]), result["m"])
        assert_close(actual, tensor(result["ei"]))


def test_the_kernel_gives_the_gradient_of_the_expected_best():
    case = CASES["expected_max"]
    probs, values = tensor(case["pi"]), tensor(case["q"])
    for result in case["results"]:
        gains = expected_improvement(values, probs, values, result["m"])
        assert_close(
            result["m"] * probs * (gains - (probs * gains).sum(1, keepdim=True)), tensor(result["grad_logits"])
        )


@pytest.mark.parametrize("name", ["group_real_rewards", "group_binary_rewards"])
def test_advantages_match_the_vectors(name):
    for result in CASES[name]["results"]:
        assert_close(advantages(tensor(CASES[name]["rewards"]), result["m"]), tensor(result["advantage"]))
        single = advantages(torch.tensor(CASES[name]["rewards"]), result["m"])
        assert_close(single, torch.tensor(result["advantage"]), atol=1e-5)


def mean_gradient(probs, arm_rewards, size, retries):
    """Of the estimator, over every ordered group, with respect to a softmax policy's logits."""
    arms = torch.tensor(list(product(range(len(probs)), repeat=size)))
    scores = torch.eye(len(probs))[arms] - probs
    estimates = (advantages(arm_rewards[arms], retries)[..., None] * scores).mean(1)
    return (probs[arms].prod(1, keepdim=True) * estimates).sum(0)


def test_the_mean_gradient_matches_the_vectors():
    case = CASES["group_expected_gradient"]
    for result in case["results"]:
        actual = mean_gradient(tensor(case["pi"]), tensor(case["arm_rewards"]), case["G"], result["m"])
        assert_close(actual, tensor(result["mean_gradient"]))


@given(arms=st.lists(st.tuples(st.floats(-2, 2), st.floats(-3, 3)), min_size=2, max_size=3), data=st.data())
def test_unbiased_at_every_whole_number_of_retries(arms, data):
    size = data.draw(st.integers(2, 6))
    retries = data.draw(st.integers(1, size))
    logits, rewards = tensor(arms).T
    logits = logits.clone().requires_grad_()
    draws = torch.tensor(list(product(range(len(arms)), repeat=retries)))
    (logits.softmax(0)[draws].prod(1) * rewards[draws].amax(1)).sum().backward()
    assert_close(mean_gradient(logits.detach().softmax(0), rewards, size, retries), logits.grad / retries)


@st.composite
def groups(draw):
    rewards = draw(st.lists(st.sampled_from([0.0, 0.1, 1.0]) | st.floats(-5, 5), min_size=2, max_size=10))
    return tensor([rewards]), draw(st.floats(0.05, len(rewards)))


@given(group=groups(), shift=st.floats(-5, 5), scale=st.floats(0.1, 5))
def test_properties_of_the_advantages(group, shift, scale):
    rewards, retries = group
    size, result = rewards.size(1), advantages(rewards, retries)
    assert_close(advantages(rewards * scale + shift, retries), result * scale)
    assert_close(advantages(rewards.roll(1, 1), retries), result.roll(1, 1))
    assert_close(advantages(rewards, 1), (rewards - rewards.mean()) * size / (size - 1))
    ordered, order = rewards[0].sort()
    steps = result[0, order].diff()
    assert (steps >= -1e-12).all()
    assert not steps[ordered.diff() == 0].any()
    assert retries > size - 1 or abs(result.sum()) < 1e-9
    assert retries < 1 or result.abs().max() <= rewards.max() - rewards.min() + 1e-9
    assert not advantages(torch.full((1, size), shift), retries).any()


@given(group=groups(), unscored=st.integers(1, 3))
def test_unscored_rows_shrink_the_group(group, unscored):
    rewards, retries = group
    padded = advantages(torch.cat([torch.full((1, unscored), math.nan), rewards], dim=1), retries + unscored)
    assert not padded[:, :unscored].any()
    assert_close(padded[:, unscored:], advantages(rewards, min(retries + unscored, rewards.size(1))))


@given(values=st.lists(st.floats(-5, 5), min_size=1, max_size=6), retries=st.floats(0.2, 5), excess=st.floats(0, 3))
def test_the_kernel_is_flat_below_and_has_slope_one_above(values, retries, excess):
    returns = tensor([[min(values) - excess, max(values), max(values) + excess]])
    below, top, above = expected_improvement(returns, tensor([values]).softmax(1), tensor([values]), retries)[0]
    assert below == 0
    assert float(above - top) == pytest.approx(excess, abs=1e-6)


def test_known_groups():
    rewards = torch.tensor([[0, 1, 3, 7]])
    for retries, expected in {2: [-2, -2, -2 / 3, 14 / 3], 3: [-4 / 3] * 3 + [4], 4: [0, 0, 0, 4]}.items():
        assert advantages(rewards, retries)[0].tolist() == pytest.approx(expected)
    assert not advantages(tensor([[math.nan, 1, math.nan], [math.nan] * 3]), 2).any()


@pytest.mark.parametrize("retries", [0, -1, 4.01, math.nan])
def test_retries_outside_the_range(tiny, retries):
    with pytest.raises(ValueError, match="`retries` is"):
        advantages(torch.zeros(1, 4), retries)
    with pytest.raises(InputError, match="`retries` is"):
        build(tiny(), **PRESET, retries=retries)


@pytest.mark.parametrize("retries", [1, 2, 3, 4])
def test_gradient(tiny, retries, caplog):
    result = train(tiny(), **PRESET, retries=retries, max_steps=2)
    assert_follows_objective(result, load_model(tiny()), advantages_of=partial(best_of_advantages, retries=retries))
    assert ("unique best sample" in caplog.text) == (retries == 4)
    assert "overrides" not in caplog.text


def test_group_scaling_is_overridden_and_logged_once(tiny, caplog):
    result = train(tiny(), plugins=[ExpectedImprovement()], max_steps=2)
    assert_follows_objective(result, load_model(tiny()), advantages_of=partial(best_of_advantages, retries=2))
    assert caplog.text.count("overrides `scale_rewards='group'`") == 1
    with pytest.raises(InputError, match="would undo"):
        build(tiny(), **PRESET, scale_rewards="group")


def test_batch_scaling(tiny):
    result = train(tiny(), **PRESET, scale_rewards="batch")
    divisor = statistics.stdev(row.reward for row in result.batches[0]) + 1e-4

    def scaled(rows, args):
        return [value / divisor for value in best_of_advantages(rows, args, 2)]

    assert_follows_objective(result, load_model(tiny()), advantages_of=scaled)
