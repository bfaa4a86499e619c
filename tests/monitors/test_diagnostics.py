"""Measures of reasoning, and the warnings of collapse."""

import math
import statistics

import pytest
import torch
from formula import token_logps
from harness import Row, relative_error
from hypothesis import given
from hypothesis import strategies as st
from small_envs import Digits, build, play
from tiny_models import DIGITS, load_model, make_tokenizer, save_model

from trl_ext import StarPOConfig, training_states
from trl_ext.collect.episode import Turn
from trl_ext.functional import reasoning_information
from trl_ext.monitors.collapse import CollapseDetector
from trl_ext.monitors.reasoning_span import reasoning_span
from trl_ext.samplers.protocol import Sample


class Thinking(Digits):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"prefill": "<think>"}


def test_reasoning_is_measured_as_the_paper_defines_it(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["</think>"])
    folder = save_model(tmp_path / "model", "llama", alphabet=DIGITS + "a")
    options = {"max_turn_length": 30, "num_generations": 16, "gradient_accumulation_steps": 16, "max_turns": 1}
    run = play(folder, Thinking, processing_class=tokenizer, **options, max_steps=3, diagnostics_steps=2)

    model, closing = load_model(folder), tokenizer.convert_tokens_to_ids("</think>")
    contexts, reasonings, lengths = [], [], []
    for group in run.spy.generated[0]:
        for ids in (rollout.completion_ids.tolist() for rollout in group.rollouts):
            thought = ids[: ids.index(closing)] if closing in ids else []
            lengths.append(len(thought) if tokenizer.decode(thought).strip() else 0)
            reasonings += [(len(contexts), thought)] if lengths[-1] else []
        contexts.append(list(group.problem.prompt_ids))
    contexts = {own: contexts[own] for own, _ in reasonings}  # those that gave any reasoning
    assert len(contexts) > 2
    matched, marginal, hits = [], [], []
    for own, ids in reasonings:
        scores = {j: token_logps(model, Row(x, ids, 0, {}), 0.8).sum().item() for j, x in contexts.items()}
        matched.append(scores[own] / len(ids))
        marginal.append(math.log(statistics.mean(map(math.exp, scores.values()))) / len(ids))
        hits.append(max(scores, key=scores.get) == own)
    information = statistics.mean(matched) - statistics.mean(marginal)
    expected = {
        "reasoning/mutual_information": information,
        "reasoning/mutual_information_z": information / (statistics.pstdev(marginal) + 1e-3),
        "reasoning/conditional_entropy": -statistics.mean(matched),
        "reasoning/retrieval_accuracy": statistics.mean(hits),
        "reasoning/retrieval_chance": 1 / len(contexts),
        "episodes/reasoning_length": statistics.mean(lengths),
        "reward_group_std": statistics.mean(
            statistics.stdev(r.reward for r in group.rollouts) for group in run.spy.generated[0]
        ),
    }
    assert {name: run.logs[0][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert ["reasoning/mutual_information" in log for log in run.logs] == [True, False, True]


@given(seed=st.integers(0, 999), contexts=st.integers(2, 6), scale=st.sampled_from([0.0, 1.0, 1e3]))
def test_information_is_bounded_and_zero_when_the_input_is_ignored(seed, contexts, scale):
    generator = torch.Generator().manual_seed(seed)
    is_own = torch.eye(contexts, dtype=torch.bool).repeat(3, 1)
    logps = -9 * torch.rand(len(is_own), 1, generator=generator) - scale * ~is_own
    measures = reasoning_information(logps, is_own, torch.randint(1, 9, (len(is_own),), generator=generator))
    assert measures["sequence_mutual_information"] <= math.log(contexts) + 1e-9
    assert measures["retrieval_accuracy"] == pytest.approx(1 if scale else 1 / contexts)
    if scale != 1:
        assert measures["sequence_mutual_information"] == pytest.approx(math.log(contexts) if scale else 0, abs=1e-9)


@pytest.mark.parametrize(
    ("tokens", "inside"),
    [
        (["a", "b", "</", "think>", "c"], "ab"),
        (["<think>", "a", "b.</", "think>"], "a"),
        (["a", "b", "</think>"], "ab"),
        (["a", "b"], ""),
        ([" ", "</think>"], ""),
    ],
)
def test_reasoning_is_found_among_any_tokens(tokens, inside):
    tokenizer = type("Joining", (), {"decode": staticmethod("".join)})
    assert "".join(tokens[at - 5] for at in reasoning_span(tokenizer, Turn(5, Sample(tokens), "", ""))) == inside


def fading(steps):
    """An environment whose rewards stop differing after this many generations of 16 episodes."""
    episodes = iter(range(10_000))

    class Fading(Digits):
        def step(self, reply):
            text, reward, *_, info = super().step(reply)
            return text, reward * (next(episodes) < 16 * steps), True, False, info | {"success": False}

    return Fading


def test_a_collapsing_spread_warns_and_a_nan_gradient_stays_out(tiny, caplog):
    run = build(tiny(), fading(6), max_steps=13)
    weight = run.trainer.model.lm_head.weight
    weight.register_hook(lambda grad: grad * torch.nan if run.trainer.state.global_step == 11 else grad)
    run.trainer.train()
    assert caplog.text.count("Step 12: Training may be collapsing into an Echo Trap") == 1
    assert [log["reward_group_std"] > 0 for log in run.logs] == [True] * 6 + [False] * 7
    assert all(log.keys() >= {"entropy", "grad_norm", "episodes/invalid_actions"} for log in run.logs)
    assert "Step 12 was skipped" in caplog.text
    assert relative_error(run.weights[12], run.weights[11]) == 0


def test_a_healthy_run_gets_no_warning(tiny, caplog):
    assert play(tiny(), max_steps=16, stop_on_collapse=True).trainer.state.global_step == 16
    assert "collaps" not in caplog.text


@pytest.mark.parametrize(
    ("options", "last_step", "reason"),
    [
        ({}, 12, "hardly differed within groups for 10 generations"),
        ({"config_class": StarPOConfig, "filter_top_p": 0.9}, 7, "no group was kept in 5 generations"),
        ({"eval_strategy": "steps", "eval_steps": 1, "eval_dataset": training_states(2)}, 5, "success was under 1%"),
    ],
)
def test_the_optional_early_stop(tiny, caplog, options, last_step, reason):
    assert (
        play(tiny(), fading(2), max_steps=20, stop_on_collapse=True, **options).trainer.state.global_step == last_step
    )
    assert reason in caplog.text


def test_a_resumed_run_remembers_its_baseline(tiny):
    play(tiny(), fading(2), max_steps=6, save_strategy="steps", save_steps=6)
    assert play(tiny(), fading(0), resume=True, max_steps=20, stop_on_collapse=True).trainer.state.global_step == 12


@pytest.mark.parametrize(("groups", "success"), [(1, 0.05), (1, 0.1), (4, 0.02)])
def test_sparse_rewards_rarely_raise_a_false_alarm(groups, success):
    def alarmed(seed):
        rewards = torch.rand(200, groups, 8, generator=torch.Generator().manual_seed(seed)) < success
        watch, spreads = CollapseDetector(), rewards.double().std(2).mean(1).tolist()
        return any(watch.see_generation(spread, success, 1.0, kept=1) or watch.verdict for spread in spreads)

    assert sum(map(alarmed, range(100))) <= 5


def test_a_collapse_after_a_solved_spell_still_warns():
    watch, course = CollapseDetector(), [(0.5, 0.5)] * 20 + [(0.0, 1.0)] * 6 + [(0.0, 0.0)] * 6
    warnings = filter(None, [watch.see_generation(spread, success, 1.0, kept=1) for spread, success in course])
    assert ["Echo Trap" in warning for warning in warnings] == [False, True]


def test_the_collapse_warnings_advise_no_filter():
    watch = CollapseDetector()
    [echo] = filter(None, [watch.see_generation(spread, 0.0, 1.0, kept=4) for spread in [0.5] * 10 + [0.0] * 9])
    [template] = filter(None, [watch.see_reasoning(accuracy, 1 / 8, 2.0) for accuracy in (0.8, 0.2, 0.15)])
    assert "a lower learning rate or more groups" in echo
    assert "filter" not in echo + template


def test_a_solved_task_is_not_called_a_collapse():
    watch = CollapseDetector()
    warnings = [watch.see_generation(spread, 1.0, 0.1, kept=4) for spread in [0.5] * 10 + [0.0] * 9]
    [warning] = filter(None, warnings)
    assert warning.startswith("The model now succeeds in 100% of episodes")


@pytest.mark.parametrize(
    ("accuracies", "entropy", "warned_at"),
    [([0.8, 0.7, 0.2, 0.15, 0.1], 2.0, [3]), ([0.8, 0.7, 0.2, 0.15], 0.1, []), ([0.8, 0.1, 0.8, 0.1], 2.0, [])],
)
def test_template_collapse_is_varied_reasoning_that_ignores_its_input(accuracies, entropy, warned_at):
    watch = CollapseDetector()
    warnings = [watch.see_reasoning(a, 1 / 8, 2.0 if index == 0 else entropy) for index, a in enumerate(accuracies)]
    assert [index for index, warning in enumerate(warnings) if warning] == warned_at
