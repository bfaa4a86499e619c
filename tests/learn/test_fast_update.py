"""What the update forwards, and what it spares."""

import pytest
import torch
from formula import groups_of, token_logps
from harness import build, fixed_rollouts, problems, train
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import load_model
from trl.trainer import utils as trl_utils

from trl_ext import ExternalTraces, Rollout
from trl_ext.learn.planning import Planner


def informative_groups(result):
    return [group for group in groups_of(result.batches[0], 4) if len({row.reward for row in group}) > 1]


def test_forwards_each_informative_prompt_once_and_no_padding(tiny):
    result = train(tiny())
    groups = informative_groups(result)
    needed = sum(len(group[0].prompt) + sum(len(row.completion) - 1 for row in group) for group in groups)
    assert len(groups) == 3
    assert sum(ids.numel() for ids in result.forwards) == needed == result.logs[0]["tokens/forwarded"]
    assert result.logs[0]["tokens/generated"] == sum(len(row.completion) for row in result.batches[0])
    assert result.logs[0]["rows/skipped"] == 0.25
    assert all(result.logs[0][f"time/{phase}"] > 0 for phase in ("generate", "reward", "update", "optimizer"))


@pytest.mark.parametrize("architecture", ["llama", "softcapped"])
def test_the_head_sees_trained_tokens_only(tiny, architecture, monkeypatch):
    seen, apply = [], trl_utils._ChunkedLogProbFunction.apply
    monkeypatch.setattr(trl_utils._ChunkedLogProbFunction, "apply", lambda *a: seen.append(len(a[0])) or apply(*a))
    result = train(tiny(architecture))
    assert sum(seen) == sum(len(row.completion) for group in informative_groups(result) for row in group)


def test_a_step_of_equal_rewards_forwards_one_token(tiny):
    result = train(tiny(), score=lambda ids, flat: 0.1)
    assert [ids.numel() for ids in result.forwards] == [1]
    assert not any(gradient.any() for gradient in result.gradients[0].values())


def test_entropy_covers_skipped_rows(tiny):
    result = train(tiny())
    model, entropies = load_model(tiny()), []
    for row in result.batches[0]:
        logits = model(torch.tensor([row.prompt + row.completion])).logits[0, len(row.prompt) - 1 : -1]
        entropies += torch.distributions.Categorical(logits=logits / 0.8).entropy().tolist()
    assert result.logs[0]["entropy"] == pytest.approx(sum(entropies) / len(entropies), abs=1e-4)


def test_no_entropy_is_logged_for_no_tokens(tiny):
    assert "entropy" not in train(tiny(), score=lambda ids, flat: 0.1, rollout_func=fixed_rollouts()).logs[0]


@pytest.mark.parametrize("architecture", ["llama", "softcapped"])
def test_a_long_trace_runs_alone(tiny, architecture):
    dataset = problems(trace=["12" * 600, "1", "2", "3"])
    options = {"max_completion_length": 1500, "generation_kwargs": {"max_new_tokens": 10}}
    result = train(tiny(architecture), dataset=dataset, plugins=[ExternalTraces()], **options)
    *others, longest = sorted(ids.numel() for ids in result.forwards)
    assert longest in (4 + 1200, 4 + 1201)
    assert max(others) <= 4 * (12 + 10)


def test_the_model_is_left_as_it_was_found(tiny):
    result = train(tiny())
    model, row = result.trainer.model, result.batches[0][0]
    assert model.config._attn_implementation == "sdpa"
    assert trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE > 512
    result.trainer.save_model("saved")
    torch.testing.assert_close(token_logps(model, row, 1.0), token_logps(load_model("saved"), row, 1.0))


def test_bfloat16_autocast_stays_near_float32(tiny):
    exact, rounded = (train(tiny(), bf16=bf16, rollout_func=fixed_rollouts()).gradients[0] for bf16 in (False, True))
    flat = [torch.cat([value.flatten() for value in gradient.values()]) for gradient in (exact, rounded)]
    assert 0.99 < torch.cosine_similarity(*flat, dim=0) < 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"neftune_noise_alpha": 5.0}, "padded path: `neftune_noise_alpha`"),
        ({"model_init_kwargs": {"attn_implementation": "eager"}}, "padded path: `attn_implementation`"),
        ({"entropy_coef": 0.1}, "skips no row: an entropy bonus"),
    ],
)
def test_the_log_says_why_a_path_is_slower(tiny, caplog, options, reason):
    build(tiny(), **options)
    assert reason in caplog.text


@given(
    shapes=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 60)), min_size=1, max_size=40),
    budget=st.integers(1, 300),
    packed=st.booleans(),
    processes=st.integers(1, 4),
)
def test_plans_hold_every_row_once_within_the_budget(shapes, budget, packed, processes):
    rollouts = [
        Rollout((1,) * 5 * prompt, torch.ones(length, dtype=torch.long), torch.ones(length, dtype=torch.bool), 0.0)
        for prompt, length in shapes
    ]
    planner = Planner(budget, packed, processes)
    rounds = planner.shard(planner.split(rollouts))
    passes = [rows for shares in rounds for rows in shares]
    assert all(len(shares) == processes for shares in rounds)
    assert sorted(id(row) for rows in passes for row in rows) == sorted(map(id, rollouts))
    assert all(planner.tokens(rows) <= budget or len(rows) == 1 for rows in passes)
