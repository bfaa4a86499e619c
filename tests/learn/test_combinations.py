"""Every set of methods: its gradient, and what it makes of bad rewards."""

import itertools
import math
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset
from formula import assert_follows_objective, best_of_advantages, group_advantages, groups_of, leads_with_trace, newest
from harness import SETTINGS, build, checksum_reward, fixed_rollouts, problems, relative_error, train
from tiny_models import load_model

from trl_ext import ExpectedImprovement, ExternalTraces, GRPOTrainer, InputError, Plugin, Replay

METHODS = {
    "replay": (partial(Replay, num_samples=2, weight=0.5), {"replay": newest(2), "replay_weight": 0.5}),
    "traces": (ExternalTraces, {"is_trace": leads_with_trace}),
    # Three retries exceed a replayed group of two, so the cap is exercised.
    "ei": (partial(ExpectedImprovement, 3), {"advantages_of": partial(best_of_advantages, retries=3)}),
}
SETS = [names for count in range(4) for names in itertools.combinations(METHODS, count)]
every_set = pytest.mark.parametrize("names", SETS, ids=lambda names: "+".join(names) or "none")


def plugins(names):
    return [METHODS[name][0]() for name in names]


class Spy(Plugin):
    def shape(self, groups):
        self.groups = groups
        return groups


@every_set
@pytest.mark.parametrize(
    "options", [{"loss_type": "grpo"}, {"beta": 0.1, "num_iterations": 2, "max_steps": 4}], ids=str
)
@pytest.mark.grid
def test_gradient(tiny, names, options):
    result = train(tiny(), plugins=plugins(names), **{"max_steps": 3, **options})
    meaning = {key: value for name in names for key, value in METHODS[name][1].items()}
    assert_follows_objective(result, load_model(tiny()), reference=load_model(tiny()), **meaning)


def test_mixed_replay_is_one_group_for_ei(tiny):
    result = train(tiny(), plugins=[Replay(advantages="mixed"), *plugins(["traces", "ei"])], max_steps=2)
    meaning = METHODS["traces"][1] | METHODS["ei"][1]
    assert_follows_objective(result, load_model(tiny()), replay=newest(4), mixed=True, **meaning)


def test_the_order_of_the_list_does_not_matter(tiny):
    first, *others = (train(tiny(), plugins=plugins(order), max_steps=2) for order in itertools.permutations(METHODS))
    assert [relative_error(other.gradients[1], first.gradients[1]) for other in others] == [0] * 5


@every_set
@pytest.mark.parametrize("missing", [None, math.nan])
@pytest.mark.grid
def test_unscored_rows_stay_out_of_baseline_buffer_and_loss(tiny, names, missing):
    calls, spy = itertools.count(), Spy()
    score = lambda ids, _: missing if next(calls) % 4 == 2 else checksum_reward(ids, False)  # noqa: E731
    result = build(tiny(), plugins=[*plugins(names), spy], score=score, beta=0.1, max_steps=2, max_tokens_per_pass=1)
    result.trainer.train()
    fresh = [group for group in spy.groups if len(group.rollouts) == 4]
    assert all(r.is_scored for group in spy.groups if group not in fresh for r in group.rollouts)
    for group, rows in zip(fresh, zip(*[iter(result.batches[1])] * 4, strict=True), strict=True):
        scored = [rows[0], rows[1], rows[3]]
        expected = METHODS["ei"][1]["advantages_of"] if "ei" in names else group_advantages
        assert group.rollouts[2].advantage == 0
        actual = [group.rollouts[index].advantage for index in (0, 1, 3)]
        assert actual == pytest.approx(expected(scored, result.trainer.args), abs=1e-4)
    assert result.logs[0]["rows/skipped"] == 0.25, "with a KL penalty, only unscored rows skip the model"


@every_set
def test_an_infinite_reward_is_an_error(tiny, names):
    with pytest.raises(InputError, match="`reward` returned inf for row 4"):
        train(tiny(), plugins=plugins(names), score=lambda _, flat: math.inf if flat else 0)


@every_set
@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
@pytest.mark.grid
def test_sums_that_differ_only_by_rounding_give_no_gradient(tiny, names, scale_rewards):
    parts = torch.tensor([[0.1, 0.7, 0.1], [0.3, 0.3, 0.3], [0.2, 0.2, 0.5], [0.9, 0.0, 0.0]] * 4)
    assert len(set(parts.sum(1).tolist())) > 1
    functions = [lambda values=values, **_: values for values in parts.T.tolist()]
    config = trl.GRPOConfig("out", **SETTINGS | {"max_steps": 2, "scale_rewards": scale_rewards})
    trainer = GRPOTrainer(tiny(), functions, config, problems(), plugins=plugins(names))
    trainer.train()
    assert [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log] == [0, 0]


def test_equal_sums_tie_across_visits(tiny):
    visits = [(0.2, 0.2, 0.5), (0.1, 0.7, 0.1), (0.3, 0.3, 0.3)]
    functions = [
        lambda trainer_state, part=part, **_: [visits[trainer_state.global_step][part]] * 16 for part in range(3)
    ]
    config = trl.GRPOConfig("out", **SETTINGS | {"max_steps": 3})
    trainer = GRPOTrainer(tiny(), functions, config, problems(), plugins=[Replay("full", advantages="mixed")])
    trainer.train()
    assert [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log] == [0, 0, 0]


def test_the_completions_table_shows_the_trained_advantages(tiny):
    result = train(tiny(), plugins=plugins(["ei"]), log_completions=True, num_completions_to_print=1)
    expected = [a for group in groups_of(result.batches[0], 4) for a in best_of_advantages(group, None, 3)]
    table = Dataset.from_parquet("out/completions/completions_00001.parquet")
    assert list(table["advantage"]) == pytest.approx(expected, abs=1e-5)


def test_an_equal_group_has_no_advantage_when_rewards_are_normalised_first(tiny):
    spy = Spy()
    train(tiny(), plugins=[spy], multi_objective_aggregation="normalize_then_sum", rollout_func=fixed_rollouts())
    assert [r.advantage for r in spy.groups[1].rollouts] == [0] * 4


@every_set
@pytest.mark.parametrize(("poison", "max_grad_norm"), [(math.nan, 1.0), (math.inf, 0.0)])
def test_a_non_finite_gradient_never_reaches_the_weights(tiny, names, poison, max_grad_norm, caplog):
    options = {"optim": "adamw_torch_fused", "weight_decay": 0.1, "max_grad_norm": max_grad_norm, "max_steps": 3}
    result = build(tiny(), plugins=plugins(names), **options)
    state = lambda: result.trainer.state  # noqa: E731
    result.trainer.model.model.norm.weight.register_hook(lambda g: g + poison if state().global_step == 1 else g)
    result.trainer.train()
    assert relative_error(result.weights[1], result.weights[0]) > 0
    assert relative_error(result.weights[2], result.weights[1]) == 0
    assert all(weight.isfinite().all() for weight in result.trainer.model.parameters())
    assert "Step 2 was skipped" in caplog.text
    assert result.logs[-1]["effective_steps"] == 2


@pytest.mark.parametrize(("value", "given"), [(0.0, "given 0 to"), (None, "given no score to")])
def test_a_flat_reward_brings_one_warning_with_a_sample(tiny, caplog, value, given):
    """The trace is always right, which must not hide that the samples never are."""
    score = lambda ids, _: 1.0 if ids[:3] == [6, 16, 6] else value  # noqa: E731
    options = {"dataset": problems().take(1), "gradient_accumulation_steps": 1, "learning_rate": 0.0}
    train(tiny(), plugins=[ExternalTraces()], score=score, max_steps=9, **options)
    assert "every sample" not in caplog.text
    result = train(tiny(), plugins=[ExternalTraces()], score=score, max_steps=21, **options)
    assert caplog.text.count(f"`reward` has {given} every sample") == 1
    assert caplog.text.count("All reward functions returned") == (2 if value is None else 0), "once for each trainer"
    assert repr(result.trainer.processing_class.decode(result.batches[9][1].completion)) in caplog.text


def test_a_varied_reward_brings_no_warning(tiny, caplog):
    train(tiny(), max_steps=11)
    assert "every sample" not in caplog.text
