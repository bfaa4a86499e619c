"""Compares our update with stock TRL's, on the same rollouts."""

import pytest
import trl
from harness import fixed_rollouts, relative_error, train
from scripted import FixedTrainer

STOCK = {"trainer_class": trl.GRPOTrainer, "rollout_func": fixed_rollouts()}


OURS = {"trainer_class": FixedTrainer}


SAME_METRICS = ("loss", "reward", "reward_std", "num_tokens", "frac_reward_zero_std", "rewards/", "completions/")


def assert_same_training(folder, observations=False, **options):
    """Only a `rollout_func` can put observations inside a single reply."""
    options = {"max_steps": 3, "learning_rate": 0.01, **options}
    theirs = {"rollout_func": fixed_rollouts(observations)}
    stock, ours = (
        train(folder, **STOCK | theirs, **options),
        train(folder, **theirs if observations else OURS, **options),
    )
    assert len(ours.gradients) == len(stock.gradients) > 0
    for actual, expected in zip(ours.gradients, stock.gradients, strict=True):
        assert relative_error(actual, expected) < 1e-4
    for actual, expected in zip(ours.logs, stock.logs, strict=True):
        assert set(expected) - {"step_time"} <= set(actual)
        for name in (name for name in expected if name.startswith(SAME_METRICS)):
            assert actual.get(name) == pytest.approx(expected.get(name), abs=1e-4)
