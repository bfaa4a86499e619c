"""Refilling a batch, and skipping problems, through `train()`."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import trl
from datasets import Dataset
from formula import assert_follows_objective, best_of_advantages, groups_of, leads_with_trace
from harness import SETTINGS, build, checksum_reward, problems, relative_error, train
from small_envs import Digits
from tiny_models import load_model

from trl_ext import (
    DynamicSampling,
    ExpectedImprovement,
    ExternalTraces,
    GRPOTrainer,
    InputError,
    Replay,
    VarianceFilter,
)
from trl_ext.cli import main


def numbered(flat):
    return Dataset.from_dict({"prompt": [f"{n}=" for n in range(len(flat))], "flat": flat, "n": list(range(len(flat)))})


def differ(group):
    return len({row.reward for row in group}) > 1


def generations(result, batch=4, cap=10):
    """Each generation's groups, over all of its rounds, as the reward function saw them."""
    found = [[]]
    for rows in result.batches:
        found[-1] += groups_of(rows, 4)
        if sum(map(differ, found[-1])) >= batch or len(found[-1]) >= cap * batch:
            found.append([])
    assert not found.pop()
    return found


def kept_only(result, **limits):
    """As if the groups to keep had been the whole batch."""
    kept = [
        [row for group in list(filter(differ, each))[:4] for row in group] for each in generations(result, **limits)
    ]
    return SimpleNamespace(**vars(result) | {"batches": kept})


MOSTLY_FLAT = numbered([n % 3 != 2 for n in range(30)])


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": numbered([n % 5 == 0 for n in range(30)])},
        {"loss_type": "grpo", "beta": 0.1, "num_iterations": 2, "max_steps": 4},
        {"loss_type": "dr_grpo", "plugins": [ExpectedImprovement()], "scale_rewards": "none"},
    ],
    ids=["dapo", "grpo", "ei"],
)
def test_the_gradient_is_that_of_the_first_groups_whose_rewards_differ(tiny, options):
    plugins = [DynamicSampling(), *options.get("plugins", [])]
    result = train(tiny(), **{"max_steps": 2, "dataset": MOSTLY_FLAT} | options | {"plugins": plugins})
    formula = {"advantages_of": lambda *both: best_of_advantages(*both, retries=2)} if len(plugins) > 1 else {}
    assert [len(batch) for batch in kept_only(result).batches] == [16, 16]
    assert_follows_objective(kept_only(result), load_model(tiny()), reference=load_model(tiny()), **formula)

    sampled = generations(result)
    order = [group[0].columns["n"] for each in sampled for group in each]
    assert order == [n % 30 for n in range(len(order))]
    for log, groups in zip((log for log in result.logs if "dynamic/batches" in log), sampled, strict=True):
        rows = [row for group in groups for row in group]
        assert log["reward"] == pytest.approx(fmean(row.reward for row in rows))
        assert log["tokens/generated"] == sum(len(row.completion) for row in rows)
        assert (log["dynamic/batches"], log["dynamic/filled"]) == (len(groups) / 4, 1)
    seen = sum(len(row.prompt) + len(row.completion) for rows in result.batches for row in rows)
    assert [log["num_tokens"] for log in result.logs if "num_tokens" in log][-1] == seen
    assert (min(map(len, result.batches)) < 16) == ("dataset" in options), "a refill is sized by what is lacking"


def test_batch_scaling_goes_by_the_kept_groups(tiny):
    result = train(tiny(), plugins=[DynamicSampling()], dataset=MOSTLY_FLAT, scale_rewards="batch")
    kept = kept_only(result)
    rewards = [row.reward for row in kept.batches[0]]
    spread = (sum((r - fmean(rewards)) ** 2 for r in rewards) / 15) ** 0.5 + 1e-4

    def advantages(rows, _):
        return [(row.reward - fmean(each.reward for each in rows)) / spread for row in rows]

    assert_follows_objective(kept, load_model(tiny()), advantages_of=advantages)


def test_a_refilled_generation_is_spread_over_its_optimizer_steps(tiny):
    options = {"steps_per_generation": 4, "gradient_accumulation_steps": 1, "max_steps": 4}
    result = train(tiny(), plugins=[DynamicSampling()], dataset=MOSTLY_FLAT, **options)
    assert Counter(
        place.step for places in result.trainer._rollout_batch.layout.values() for place in places
    ) == Counter(dict.fromkeys(range(4), 4))
    assert {group.problem for group in result.trainer._rollout_batch.groups} == set(
        result.trainer._rollout_batch.layout
    )
    assert result.logs[-1]["effective_steps"] == 4


def test_a_reward_that_is_always_zero_stops_at_the_cap_and_says_so(tiny, caplog):
    result = train(tiny(), plugins=[DynamicSampling(max_batches=3)], score=lambda *_: 0.0, weight_decay=0.1)
    assert sum(map(len, result.batches)) == 3 * 16
    assert "stopped at its cap of 3 batches" in caplog.text
    assert relative_error(dict(result.trainer.model.state_dict()), result.weights[0]) == 0


def test_a_short_batch_is_averaged_over_the_groups_that_it_has(tiny):
    result = train(tiny(), plugins=[DynamicSampling(max_batches=2)], dataset=MOSTLY_FLAT, loss_type="grpo")
    assert result.logs[0]["dynamic/filled"] == 0.5
    assert_follows_objective(kept_only(result, cap=2), load_model(tiny()))


def test_a_trace_rescues_a_group_that_is_all_wrong(tiny):
    rows = numbered([False] * 8).add_column("trace", ["123456789", None] * 4)
    plugins = [DynamicSampling(revisit_probability=0.1), ExternalTraces()]
    result = train(tiny(), plugins=plugins, dataset=rows, score=lambda ids, _: float(ids[:9] == list(range(5, 14))))
    assert [row.columns["n"] for row in kept_only(result).batches[0][::4]] == [0, 2, 4, 6]
    assert_follows_objective(kept_only(result), load_model(tiny()), is_trace=leads_with_trace)


def test_replay_stores_every_round_and_the_filter_ranks_the_kept_groups(tiny):
    plugins = [VarianceFilter(0.5), Replay(), DynamicSampling()]
    result = train(tiny(), plugins=plugins, dataset=numbered([True, True, False] * 2), max_steps=3)
    assert [log["filter/kept"] for log in result.logs] == [0.5] * 3
    assert [log["replay/hit_rate"] for log in result.logs] == [0, 1, 1]
    assert {group.problem.row["n"] for group in result.trainer._rollout_batch.groups} <= {2, 5}


def test_problems_with_equal_groups_are_skipped_and_come_back(tiny):
    def score(ids, flat):
        return checksum_reward(ids, flat and result.trainer.state.global_step < 12)

    options = {"dataset": numbered([n % 4 > 0 for n in range(16)]), "max_steps": 40, "max_completion_length": 3}
    result = build(tiny(), plugins=[DynamicSampling(revisit_probability=0.5)], score=score, learning_rate=0, **options)
    result.trainer.train()
    steps = [fmean(group[0].columns["n"] % 4 > 0 for group in each) for each in generations(result)]
    assert steps[0] > 0.6 > 0.4 > fmean(steps[6:12])
    assert fmean(steps[-10:]) > 0.4
    assert result.logs[0]["dynamic/skipped"] == 0 < fmean(log["dynamic/skipped"] for log in result.logs[6:12]) - 0.5


def test_each_pass_over_the_data_is_a_new_shuffle(tiny):
    options = {"dataset": numbered([True] * 12), "shuffle_dataset": True, "max_completion_length": 1}
    result = train(tiny(), plugins=[DynamicSampling(max_batches=6)], **options)
    order = [row.columns["n"] for rows in result.batches for row in rows[::4]]
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(12)) != order[:12] != order[12:]


def test_refills_in_an_environment_get_new_states(tiny):
    seeds, returns = [], []

    class MostlyFlat(Digits):
        def reset(self, *, seed, options):
            seeds.append(seed)
            self.pays = seed % 3 == 0
            return super().reset(seed=seed, options=options)

        def step(self, reply):
            returns.append(self.noise.random() * self.pays)
            return "", returns[-1], True, False, {}

    config = trl.GRPOConfig("out", **SETTINGS | {"max_steps": 2, "logging_steps": 2})
    trainer = GRPOTrainer(tiny(), args=config, env=MostlyFlat, plugins=[DynamicSampling()])
    trainer.train()
    log = trainer.state.log_history[0]
    assert set(Counter(seeds).values()) == {4}
    assert log["dynamic/filled"] == 1 < log["dynamic/batches"] == len(seeds) / 32
    assert log["episodes/return"] == pytest.approx(fmean(returns))


def test_a_recipe_turns_it_on(tiny):
    flags = f"--model_name_or_path {tiny()} --max_steps 1 --eval_size 0 --max_completion_length 1 --output_dir out"
    main(["train", "cpu/grpo", *flags.split(), "--dynamic_sampling", "--max_batches", "2"])
    assert json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]["dynamic/batches"] == 2
    with pytest.raises(SystemExit, match="need `dynamic_sampling"):
        main(["train", "cpu/grpo", *flags.split(), "--max_batches", "2", "--output_dir", "other"])


class OwnSampler(GRPOTrainer):
    def _get_train_sampler(self, dataset=None):
        return super()._get_train_sampler(dataset)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": problems().to_iterable_dataset()}, "not a stream"),
        ({"trainer_class": OwnSampler}, "a sampler"),
        ({"multi_objective_aggregation": "normalize_then_sum"}, "normalize_then_sum"),
    ],
)
def test_what_is_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), plugins=[DynamicSampling()], **options)
