"""RePO's strategies and storage."""

import random
import statistics
import tracemalloc
from collections import Counter
from fractions import Fraction
from itertools import combinations

import pytest
import torch
from harness import problems, train, vectors
from hypothesis import given
from hypothesis import strategies as st

from trl_ext import Replay
from trl_ext.methods.repo.buffer import Entry, ReplayBuffer
from trl_ext.methods.repo.reach import row_key
from trl_ext.methods.repo.strategies import STRATEGIES


@pytest.mark.parametrize("case", vectors("repo")["selection_cases"])
@pytest.mark.parametrize("strategy", ["recency", "reward", "variance", "full"])
def test_selection_matches_the_authors(case, strategy):
    rewards = case["buffer_rewards"]
    assert STRATEGIES[strategy](rewards, min(case["K"], len(rewards)), random.Random(0)) == sorted(case[strategy])


@given(
    rewards=st.lists(st.sampled_from([-1, 0, 0.1, 0.5, 1, 2]) | st.floats(-3, 3), min_size=1, max_size=9),
    data=st.data(),
)
def test_variance_selection_equals_brute_force(rewards, data):
    count = data.draw(st.integers(1, len(rewards)))

    def merit(positions):
        values = [Fraction(rewards[position]) for position in positions]
        return statistics.pvariance(values), sum(values)

    assert tuple(STRATEGIES["variance"](rewards, count, None)) == max(
        combinations(range(len(rewards)), count), key=merit
    )


def test_random_selection_is_uniform_without_replacement():
    rng = random.Random(0)
    counts = Counter(tuple(STRATEGIES["random"]([0, 1, 2, 3], 2, rng)) for _ in range(6000))
    assert set(counts) == set(combinations(range(4), 2))
    assert all(880 < count < 1120 for count in counts.values())


def entry(length, step=0):
    return Entry.pack(step, 1.0, torch.arange(length), torch.ones(length, dtype=torch.bool), torch.zeros(length))


@given(tokens=st.lists(st.tuples(st.integers(0, 2**31 - 1), st.booleans(), st.floats(-99, 0, width=32)), min_size=1))
def test_an_entry_survives_storage_and_a_checkpoint(tokens):
    original = [torch.tensor(column) for column in zip(*tokens, strict=True)]
    saved, loaded, key = ReplayBuffer(4, 10**6), ReplayBuffer(4, 10**6), row_key({})
    saved.append(key, [entry(3), Entry.pack(7, 0.25, *original)])
    loaded.load_state_dict(saved.state_dict())
    _, stored = loaded.read(key)
    assert (stored.step, stored.reward, loaded.tokens) == (7, 0.25, saved.tokens)
    assert all(map(torch.equal, stored.unpack(), original, strict=True))


@pytest.mark.parametrize("case", vectors("repo")["cases"], ids=lambda case: case["name"])
def test_queues_keep_the_newest(case):
    size, buffer = case["config"]["G"], ReplayBuffer(case["config"]["capacity"], 10**6)
    for first in range(0, len(case["history_rewards"][0]) + size, size):
        assert (
            first < len(case["history_rewards"][0]) or [e.step for e in buffer.read(b"k")] == case["buffer_before"][0]
        )
        buffer.append(b"k", [entry(2, step=number) for number in range(first, first + size)])
    assert [e.step for e in buffer.read(b"k")] == case["buffer_after"][0]


@pytest.mark.parametrize(
    ("length", "max_tokens", "max_bytes"), [(16, 10**8, 12 * 2000 * 8 * 16), (1, 20000, 12 * 20000)]
)
def test_at_most_twelve_bytes_a_token(length, max_tokens, max_bytes):
    group = [entry(length)] * 8
    tracemalloc.start()
    buffer = ReplayBuffer(16, max_tokens)
    for number in range(2000):
        buffer.append(row_key({"id": number}), group)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert max_bytes / 2 < used <= max_bytes


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_the_hit_rate_is_the_share_that_fits(share, shuffled):
    keys, group, rng = [row_key({"id": number}) for number in range(1000)], [entry(200)] * 4, random.Random(0)
    buffer = ReplayBuffer(4, int(share * 1000 * 800))
    for epoch in range(3):
        hits = 0
        for key in rng.sample(keys, len(keys)) if shuffled else keys:
            hits += bool(buffer.read(key))
            buffer.append(key, group)
            assert buffer.tokens <= share * 1000 * 800
        assert hits / 1000 == pytest.approx(share if epoch else 0, rel=0.05)


def test_a_full_buffer_says_so_and_keeps_hitting(tiny, caplog):
    result = train(tiny(), plugins=[Replay(max_tokens=150)], dataset=problems(), max_steps=4)
    assert caplog.text.count("reached its bound of 150 tokens") == 1
    assert all(0 < log["replay/hit_rate"] < 1 and log["replay/buffer_tokens"] <= 150 for log in result.logs[1:])
