import itertools
import math
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from formula import assert_follows_objective, group_advantages, groups_of, leads_with_trace, logps_under
from harness import LOSS_TYPES, PROMPTS, TRACES, build, problems, replace_forward_pass, train, vectors
from hypothesis import given
from hypothesis import strategies as st
from scripted import scripted_trainer
from tiny_models import EOS, TEXT, load_model

from trl_ext import ExternalTraces, InputError, Plugin, RLPlusConfig, RLPlusTrainer
from trl_ext.data import load_problems
from trl_ext.functional import TRACE_ESTIMATORS, trace_weights
from trl_ext.rewards import math_reward

CASES = vectors("rl-plus")["cases"]
PRESET = {"trainer_class": RLPlusTrainer, "config_class": RLPlusConfig}


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_weights_match_the_authors_vectors(case):
    rows = case["rows"]
    external = torch.tensor(rows["is_external"]).bool()
    logp, old, mask = (tensor(rows[name])[external] for name in ("logp", "old_logp", "mask"))
    advantages = tensor(case["official"]["advantages"])[external, None]
    official = {**case["config"], "external_per_token_loss": tensor(case["official"]["per_token_loss"])[external]}
    for variant in [official, *case.get("variants", [])]:
        losses = -advantages * trace_weights(logp, old, variant["estimator"], variant["gamma"]) * mask
        expected = torch.as_tensor(variant["external_per_token_loss"], dtype=torch.float64)
        torch.testing.assert_close(losses, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_train_matches_the_authors_loss_and_gradient(tiny, case, monkeypatch):
    rows, config = case["rows"], case["config"]
    lengths = [sum(mask) for mask in rows["mask"]]
    logps = torch.tensor(rows["logp"], requires_grad=True)
    completions = [[row + 4] * (length - 1) + [EOS] for row, length in enumerate(lengths)]

    class Numbered(Plugin):
        """Writes each rollout's row number into its prompt, for the table to read."""

        def shape(self, groups):
            numbers = itertools.count()
            return [
                replace(group, rollouts=tuple(replace(r, prompt_ids=(next(numbers),)) for r in group.rollouts))
                for group in groups
            ]

    old_logps = torch.tensor(rows["old_logp"])
    replace_forward_pass(monkeypatch, lambda r: (logps if torch.is_grad_enabled() else old_logps)[r.prompt_ids[0]])
    traces = ["1" * (lengths[row] - 1) if rows["is_external"][row] else None for row in range(0, len(lengths), 4)]
    rewards = iter(rows["reward"])
    result = train(
        tiny(),
        config_class=RLPlusConfig,
        dataset=problems().take(len(traces)).remove_columns("trace").add_column("trace", traces),
        score=lambda *_: next(rewards),
        plugins=[Numbered()],
        trainer_class=scripted_trainer(lambda trainer, row, request: completions[row]),
        num_iterations=2,  # makes the trainer ask for old log-probs
        gradient_accumulation_steps=len(traces),
        max_completion_length=config["max_completion_length"],
        trace_estimator=config["estimator"],
        exploration_gamma=config["gamma"],
        scale_rewards="group" if config["scale_by_std"] else "none",
        epsilon=config["clip_fresh"] or math.inf,
        loss_type="dapo" if config["reduction"] == "token_mean" else "dr_grpo",
    )
    expected = case.get("dr_grpo", case["official"])
    tolerance = 1e-3 if config["scale_by_std"] else 1e-5  # TRL adds 1e-4 to the std, the authors 1e-6
    assert result.logs[0]["loss"] == pytest.approx(expected["loss"], rel=tolerance)
    torch.testing.assert_close(logps.grad, torch.tensor(expected["grad"]), rtol=tolerance, atol=1e-7)


def assert_matches_formula(folder, result, **trace_options):
    options = {"reference": load_model(folder), "is_trace": leads_with_trace, **trace_options}
    assert_follows_objective(result, load_model(folder), **options)


@pytest.mark.parametrize(("estimator", "gamma"), [*((name, 0.5) for name in TRACE_ESTIMATORS), ("mis", 0), ("mis", 2)])
def test_gradient_of_each_estimator(tiny, estimator, gamma):
    options = {"trace_estimator": estimator, "exploration_gamma": gamma, "learning_rate": 1.0}
    result = train(tiny(), **PRESET, num_iterations=2, max_steps=2, **options)
    assert_matches_formula(tiny(), result, estimator=estimator, gamma=gamma)
    assert result.logs[1]["clip_ratio/region_mean"] == 0


@pytest.mark.parametrize("architecture", ["llama", "softcapped"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_the_config_clips_samples_and_never_traces(tiny, architecture, loss_type):
    options = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, "max_tokens_per_pass": 40}
    options |= {"loss_type": loss_type, "epsilon": 0.02, "beta": 0.1, "num_iterations": 2, "max_steps": 2}
    folder = tiny(architecture)
    assert_matches_formula(folder, train(folder, plugins=[ExternalTraces()], learning_rate=0.01, **options))


def test_traces_are_exempt_from_the_off_policy_mask(tiny):
    is_trace = lambda ids: ids == [6, 16, 6, EOS]  # noqa: E731
    options = {"score": lambda ids, _: -float(is_trace(ids)), "num_iterations": 2, "max_steps": 2, "learning_rate": 5}
    result = train(tiny(), **PRESET, off_policy_mask_threshold=0.0, **options)
    assert_matches_formula(tiny(), result)


def test_a_right_trace_among_failures_is_learned(tiny):
    dataset = problems().take(1)
    options = {"score": lambda ids, _: float(ids == [6, 16, 6, EOS]), "gradient_accumulation_steps": 1}
    result = train(tiny(), **PRESET, dataset=dataset, max_steps=2, **options)
    group = result.batches[0]
    assert group_advantages(group, result.trainer.args) == [0.75, -0.25, -0.25, -0.25]
    before, after = (logps_under(load_model(tiny()), weights, group[:1], 0.8)[0].sum() for weights in result.weights)
    assert after > before
    assert (result.logs[0]["reward"], result.logs[0]["traces/reward"]) == (0.0, 1.0)


def test_equal_rewards_give_no_gradient(tiny):
    result = train(tiny(), **PRESET, score=lambda *_: 1.0)
    assert not any(gradient.any() for gradient in result.gradients[0].values())


def test_rewards_see_each_row_once_and_logs_count_samples_only(tiny):
    result = train(tiny(), **PRESET)
    [rows], log = result.batches, result.logs[0]
    assert len(rows) == 16
    for group, trace in zip(groups_of(rows, 4), TRACES, strict=True):
        if trace:
            assert group[0].columns["completions"] == trace
            assert group[0].completion == [*result.trainer.processing_class(trace)["input_ids"], EOS]
    own = [row for index, row in enumerate(rows) if not leads_with_trace(index, row)]
    assert len(own) == 13
    rewards = torch.tensor([row.reward for row in own])
    assert log["reward"] == log["rewards/reward/mean"] == pytest.approx(float(rewards.mean()))
    assert log["reward_std"] == pytest.approx(float(rewards.std()))
    assert log["tokens/generated"] == sum(len(row.completion) for row in own)
    assert log["completions/mean_length"] == pytest.approx(log["tokens/generated"] / 13)
    assert log["traces/reward"] == pytest.approx(sum(rows[index].reward for index in (0, 4, 12)) / 3)


def test_only_the_other_rows_are_sampled(tiny):
    result, sizes = build(tiny(), **PRESET), []
    result.trainer.model.lm_head.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].size(1)))
    result.trainer.train()
    own = [row for index, row in enumerate(result.batches[0]) if not leads_with_trace(index, row)]
    assert sum(sizes) == len(PROMPTS) + sum(len(row.completion) - 1 for row in own)


def test_evaluation_sees_no_trace(tiny):
    result = build(tiny(), **PRESET, eval_dataset=problems(trace=["98765"] * 4))
    metrics = result.trainer.evaluate()
    assert all(row.columns["completions"] != "98765" for batch in result.batches for row in batch)
    assert "eval_reward" in metrics
    assert not any("traces/" in name for name in metrics)


def test_missing_and_long_traces_fall_back_and_are_counted(tiny):
    result = train(tiny(), **PRESET, dataset=problems(trace=["1" * 9, "1" * 10, None, "  "]))
    log = result.logs[0]
    assert (log["traces/used"], log["traces/too_long"], log["traces/missing"]) == (0.25, 0.25, 0.5)
    assert_matches_formula(tiny(), result, is_trace=lambda index, _: index == 0)


def test_a_trace_must_fit_the_context(tiny):
    result = train(tiny("gpt2", context=16), **PRESET, dataset=problems(trace=["2 2", "4320", "7", "10=10"]))
    assert result.logs[0]["traces/too_long"] == 0.5
    with pytest.raises(InputError, match=r"2 of the 3 traces.*a context of 18 tokens, and has 16"):
        build(tiny("gpt2", context=16), **PRESET)


def test_if_most_traces_do_not_fit_the_error_gives_a_length_that_does(tiny):
    dataset = problems(trace=["1", "1" * 12, "1" * 20, None])
    with pytest.raises(InputError, match=r"2 of the 3 traces.* to 21 for all of them, or 13 for half"):
        build(tiny(), **PRESET, dataset=dataset)
    assert train(tiny(), **PRESET, dataset=dataset, max_completion_length=21).logs[0]["traces/used"] == 0.75


def test_traces_are_measured_all_over_a_sorted_dataset(tiny):
    def rows(*traces):
        return Dataset.from_dict({"prompt": ["1"] * len(traces), "flat": [False] * len(traces), "trace": traces})

    with pytest.raises(InputError, match="too long"):
        build(tiny(), **PRESET, dataset=rows(*["1"] * 300, *["1" * 20] * 700))
    build(tiny(), **PRESET, dataset=rows(*["1" * 20] * 300, *["1"] * 700))
    build(tiny(), **PRESET, dataset=rows(None, "1", *[None] * 998))


def test_r1s_traces_are_refused_at_the_default_length(tiny, samples, data_cache):
    dataset = load_problems(samples / "r1_traces_math.json")
    with pytest.raises(InputError, match=r"max_completion_length=512.* to \d{4,} for all"):
        RLPlusTrainer(tiny(alphabet=TEXT), math_reward, RLPlusConfig("out", use_cpu=True, bf16=False), dataset)


@pytest.mark.parametrize(
    ("prompt", "trace", "expected"),
    [
        ("Q<think>\n", "<think>\nhm</think>4", "hm</think>4"),
        ("Q", "<think>\nhm</think>4", "<think>\nhm</think>4"),
        ("Q", "4<eos>\n", "4"),
        ("Q", "say <eos> then 4", "say <eos> then 4"),
    ],
)
def test_a_trace_opens_one_think_and_ends_in_one_eos(tiny, prompt, trace, expected):
    dataset = problems(prompt=[prompt] * 4, trace=[trace] * 4)
    row = train(tiny(alphabet=TEXT), **PRESET, dataset=dataset, max_completion_length=24).batches[0][0]
    assert row.columns["completions"] == expected
    assert row.completion.index(EOS) == len(row.completion) - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": problems(trace=[None, "", "1" * 10, None])}, "1 of the 1 traces measured are too long"),
        ({"dataset": problems(trace=[None, "", " ", None])}, "No row has a trace in `trace`"),
        ({"trace_column": "solution"}, "no `solution` column, only prompt, flat, trace"),
        ({"dataset": problems(trace=[["a"]] * 4)}, "A row has a list"),
        ({"importance_sampling_level": "sequence"}, "ExternalTraces cannot be combined with `importance_sampling"),
        ({"rollout_func": print}, "cannot be combined with `rollout_func`"),
        ({"trace_estimator": "best"}, "one of: mis"),
        ({"exploration_gamma": -1}, "0 or more"),
        ({"trace_estimator": "luffy", "exploration_gamma": 1}, "would do nothing"),
        ({"plugins": [ExternalTraces()]}, "given twice"),
        ({"config_class": None}, "takes `args=RLPlusConfig"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), **PRESET | options)


def test_the_base_trainer_honours_a_preset_config(tiny):
    assert build(tiny(), config_class=RLPlusConfig, exploration_gamma=1.0).trainer.plugins == [
        ExternalTraces(gamma=1.0)
    ]


LOGPS = st.floats(-80, 0)


@given(logp=LOGPS, old=LOGPS, gamma=st.floats(0, 3))
def test_the_mis_ratio_is_bounded(logp, old, gamma):
    logp, old = tensor([logp]), tensor([old])
    assert 0 <= trace_weights(logp, old, gamma=gamma) <= trace_weights(logp, old, gamma=0) <= 4
    assert trace_weights(logp, logp, gamma=0) <= 1 + 1e-12


def test_certain_tokens_have_no_weight_and_nearly_certain_ones_keep_theirs():
    logps = torch.tensor([0.0, 1e-6, -1e-3], dtype=torch.bfloat16, requires_grad=True)
    weights = trace_weights(logps, logps)
    assert weights.tolist() == pytest.approx([0, 0, 1e-3**0.5], rel=0.01)
    assert not weights.requires_grad


def test_weights_at_known_probabilities():
    logps = tensor([0.001, 0.01, 0.1, 0.5, 0.9, 0.99]).log()
    assert trace_weights(logps, logps).tolist() == pytest.approx(
        [0.004, 0.0386, 0.2919, 0.5657, 0.3077, 0.0997], abs=5e-5
    )
    luffy = trace_weights(logps, logps, "luffy", gamma=0)
    assert luffy.tolist() == pytest.approx([0.0098, 0.0826, 0.25, 0.1389, 0.09, 0.0833], abs=5e-5)
