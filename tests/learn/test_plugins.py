"""The public protocol, through plugins that a user might write."""

from dataclasses import replace

import formula
import pytest
import torch
from formula import expected_gradient
from harness import LOSS_TYPES, build, fixed_rollouts, problems, relative_error, train
from tiny_models import load_model

from trl_ext import ExternalTraces, Group, InputError, Plugin, Rollout, Source, Term

ONE_MICRO_BATCH = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, "max_tokens_per_pass": 50}


class BestOfGroup(Plugin):
    def estimate(self, groups):
        return [group.with_advantages(group.rewards - group.rewards.max()) for group in groups]


class Double(Plugin):
    def shape(self, groups):
        return [group.with_advantages(2 * r.advantage for r in group.rollouts) for group in groups]


class ShortPrompts(Plugin):
    def select(self, groups):
        return [group for group in groups if len(group.problem.prompt_ids) < 5]


class Echo(Plugin):
    """Trains on a copy of each group, as a second term."""

    def extend(self, groups):
        term = Term("echo", weight=0.5)
        return groups + [Group(g.problem, tuple(replace(r, term=term) for r in g.rollouts)) for g in groups]


def test_estimate_then_shape_in_any_order(tiny):
    def advantages_of(group, args):
        return [2 * (row.reward - max(mate.reward for mate in group)) for row in group]

    for plugins in ([BestOfGroup(), Double()], [Double(), BestOfGroup()]):
        result = train(tiny(), plugins=plugins)
        expected = expected_gradient(load_model(tiny()), result, 0, advantages_of=advantages_of)
        assert relative_error(result.gradients[0], expected) < 1e-4


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_selection_recounts_the_denominator(tiny, loss_type):
    layout = ONE_MICRO_BATCH if loss_type == "bnpo" else {}
    result = train(tiny(), plugins=[ShortPrompts()], loss_type=loss_type, beta=0.2, max_steps=2, **layout)
    options = {"reference": load_model(tiny()), "keep": lambda group: len(group[0].prompt) < 5}
    assert relative_error(result.gradients[1], expected_gradient(load_model(tiny()), result, 1, **options)) < 1e-4


def test_selecting_nothing_gives_a_zero_gradient(tiny):
    result = train(tiny(), plugins=[ShortPrompts()], dataset=problems(prompt=["1+2+3+4="] * 4))
    assert not any(gradient.any() for gradient in result.gradients[0].values())


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_a_second_term_has_its_own_denominator_and_no_kl(tiny, loss_type):
    result = train(tiny(), plugins=[Echo()], loss_type=loss_type, beta=0.2, max_steps=2, **ONE_MICRO_BATCH)

    def advantages_of(group, args):
        return [1.5 * value for value in formula.group_advantages(group, args)]

    options = {"reference": load_model(tiny()), "advantages_of": advantages_of}
    assert relative_error(result.gradients[1], expected_gradient(load_model(tiny()), result, 1, **options)) < 1e-4


class Ramp(Plugin):
    def estimate(self, groups):
        return [g.with_advantages(r.reward * torch.arange(len(r.completion_ids)) for r in g.rollouts) for g in groups]


def test_per_token_advantages(tiny):
    result = train(tiny(), plugins=[Ramp()])
    model, rows = load_model(tiny()), result.batches[0]
    losses = [-row.reward * torch.arange(len(row.completion)) * formula.token_logps(model, row, 0.8) for row in rows]
    assert (
        relative_error(result.gradients[0], formula.gradient(model, formula.average(losses, result.trainer.args)))
        < 1e-4
    )


def test_per_token_advantages_refuse_sequence_ratios(tiny):
    with pytest.raises(InputError, match="Per-token advantages"):
        train(tiny(), plugins=[Ramp()], importance_sampling_level="sequence")


class Witness(Plugin):
    def setup(self):
        self.seen = []

    def record(self, groups):
        self.seen.append(groups)
        self.run.log("witness/groups", len(groups))


def test_record_sees_the_generated_groups_in_training_only(tiny):
    witness = Witness()
    result = train(tiny(), plugins=[witness, ShortPrompts(), Echo(), ExternalTraces()], eval_dataset=problems())
    result.trainer.evaluate()
    [groups] = witness.seen
    assert [group.problem.row for group in groups] == list(problems())
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    assert [r.completion_ids.tolist() for r in rollouts] == [row.completion for row in result.batches[0]]
    assert [index for index, r in enumerate(rollouts) if r.source is Source.EXTERNAL] == [0, 4, 12]
    expected = formula.token_logps(load_model(tiny()), result.batches[0][1], 0.8)
    torch.testing.assert_close(rollouts[1].old_logps, expected.detach(), atol=1e-4, rtol=0)
    assert result.logs[0]["witness/groups"] == 4


def test_observations_are_masked_in_rollouts(tiny):
    witness = Witness()
    result = train(tiny(), plugins=[witness], rollout_func=fixed_rollouts(observations=True))
    rollouts = [rollout for group in witness.seen[0] for rollout in group.rollouts]
    assert sum(r.num_actions for r in rollouts) == result.logs[0]["tokens/generated"]
    assert sum(r.num_actions for r in rollouts) < sum(len(r.completion_ids) for r in rollouts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plugins": [BestOfGroup(), Ramp()]}, "Only one plugin may `estimate`, but BestOfGroup and Ramp do"),
        ({"plugins": [Double]}, "takes instances"),
        ({"plugins": [ShortPrompts()], "top_entropy_quantile": 0.5}, "ShortPrompts cannot be combined with `top_"),
        ({"plugins": [Echo()], "multi_objective_aggregation": "normalize_then_sum"}, "Echo cannot be combined"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), **options)


def test_a_rollout_checks_its_lengths():
    with pytest.raises(ValueError, match="`old_logps` has shape"):
        Rollout((1,), torch.tensor([2, 3]), torch.tensor([True, True]), 1.0, old_logps=torch.zeros(3))
