"""RePO through `train()`."""

import itertools

import pytest
import torch
import trl
from formula import assert_follows_objective, groups_of, logps_under, newest
from harness import (
    LOSS_TYPES,
    PROMPTS,
    build,
    checksum_reward,
    encode,
    fixed_rollouts,
    lora_config,
    problems,
    relative_error,
    replace_forward_pass,
    train,
    vectors,
)
from peft import get_peft_model
from tiny_models import EOS, TEXT, load_model

from trl_ext import ExternalTraces, InputError, Plugin, Replay, RePOConfig, RePOTrainer, Source
from trl_ext.models.scoring import Scorer

PRESET = {"trainer_class": RePOTrainer, "config_class": RePOConfig}
ONE_MICRO_BATCH = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, "max_tokens_per_pass": 50}
STOCK_GENERATION = {"repetition_penalty": 1.1}


class Watcher(Plugin):
    """Keeps each step's replayed rollouts."""

    def setup(self):
        self.steps = []

    def shape(self, groups):
        self.steps.append([r for group in groups for r in group.rollouts if r.source is Source.REPLAY])
        return groups


@pytest.mark.parametrize("case", vectors("repo")["cases"], ids=lambda case: case["name"])
def test_matches_the_authors_vectors(tiny, case, monkeypatch):
    config, rows, history = case["config"], case["rows"], case["history_rewards"]
    size, visits = config["G"], len(history[0]) // config["G"]
    place = {key: index for index, key in enumerate(zip(rows["prompt"], rows["id"], strict=True))}
    logps = torch.tensor(rows["logp"], requires_grad=True)
    counter, watcher = itertools.count(), Watcher()

    def rollout(prompts, trainer):  # every token names its prompt and its completion
        first = next(counter) * size
        keys = [(int(prompt), first + row % size) for row, prompt in enumerate(prompts)]
        ids = [[10 + 40 * p + i] * (sum(rows["mask"][place[p, i]]) if (p, i) in place else 1) for p, i in keys]
        return {"prompt_ids": [encode(trainer, p) for p in prompts], "completion_ids": ids, "logprobs": None}

    def key(ids):
        return divmod(int(ids[0]) - 10, 40)

    def score(ids, _):
        prompt, number = key(ids)
        return history[prompt][number] if number < visits * size else rows["reward"][place[prompt, number]]

    def logps_of(rollout):
        index = place.get(key(rollout.completion_ids))
        if len(watcher.steps) > visits and torch.is_grad_enabled():
            return logps[index]
        return torch.zeros(1) if index is None else torch.tensor(rows["behaviour_logp"][index])

    replace_forward_pass(monkeypatch, logps_of)
    result = train(
        tiny(alphabet=TEXT),
        **PRESET,
        dataset=problems(prompt=list("0123")).take(2),
        score=score,
        rollout_func=rollout,
        plugins=[watcher],
        num_generations=size,
        per_device_train_batch_size=2 * size,
        gradient_accumulation_steps=1,
        num_iterations=2,  # makes the trainer ask for the fresh rows' old log-probs
        max_steps=2 * visits + 1,
        replay_strategy=config["strategy"],
        num_replay_samples=None if config["strategy"] == "full" else config["K"],
        replay_capacity=config["capacity"],
        replay_min_size=config["min_size"],
        replay_weight=config["lambda"],
        replay_advantages=config["advantage_mode"],
        scale_rewards="group" if config["scale_by_std"] else "none",
        loss_type=config["loss_type"],
        epsilon=config["eps_low"],
        epsilon_high=config["eps_high"],
        max_completion_length=config["max_completion_length"],
    )
    selected = {(prompt, number) for prompt, numbers in enumerate(case["selected"]) for number in numbers}
    assert {key(r.completion_ids) for r in watcher.steps[-1]} == selected
    for replayed in watcher.steps[-1]:
        assert replayed.advantage == pytest.approx(case["advantages"][place[key(replayed.completion_ids)]], abs=1e-5)
    assert result.logs[-1]["loss"] == pytest.approx(case["paper"]["loss"], abs=1e-5)
    torch.testing.assert_close(logps.grad, torch.tensor(case["paper"]["grad"]), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("options", [{}, {"beta": 0.2, "num_iterations": 2, "max_steps": 4}], ids=str)
@pytest.mark.grid
def test_gradient_of_each_loss_type(tiny, loss_type, options):
    options = {"max_steps": 3, "learning_rate": 0.002 if loss_type == "luspo" else 0.02, **options}
    options |= ONE_MICRO_BATCH if loss_type == "bnpo" else {}
    result = train(tiny(), **PRESET, loss_type=loss_type, num_replay_samples=3, replay_weight=0.7, **options)
    assert_follows_objective(
        result, load_model(tiny()), reference=load_model(tiny()), replay=newest(3), replay_weight=0.7
    )


@pytest.mark.parametrize(
    ("options", "replay"),
    [
        ({"replay_strategy": "reward"}, lambda rows: sorted(rows[-8:], key=lambda row: -row.reward)[:4]),
        ({"replay_strategy": "full", "replay_capacity": 6}, newest(6)),
        ({"replay_advantages": "mixed"}, newest(4)),
        ({"replay_min_size": 8}, lambda rows: rows[-4:] if len(rows) >= 8 else []),
        ({"importance_sampling_level": "sequence"}, newest(4)),
        ({"top_k": 6}, newest(4)),
        (STOCK_GENERATION, newest(4)),
        (STOCK_GENERATION | {"num_iterations": 2}, newest(4)),
    ],
    ids=lambda value: ",".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_gradient_under_other_settings(tiny, options, replay):
    result = train(tiny(), **PRESET, max_steps=4, **options)
    assert_follows_objective(result, load_model(tiny()), replay=replay, mixed="replay_advantages" in options)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_ragged_batches(tiny, loss_type):
    """The second batch has one new problem, and three with 8, 4 and 4 stored rows."""
    prompts = ["1+1=", "1+1=", "7", "2+2=", "1+1=", "7", "2+2=", "99"]
    dataset = problems().select([0] * 8).remove_columns("prompt").add_column("prompt", prompts)
    result = train(tiny(), **PRESET, dataset=dataset, replay_strategy="full", loss_type=loss_type, max_steps=2)
    assert [log["replay/hit_rate"] for log in result.logs] == [0, 0.75]
    assert_follows_objective(result, load_model(tiny()), replay=newest(8))


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_no_weight_is_stock_grpo(tiny, loss_type):
    options = {"loss_type": loss_type, "rollout_func": fixed_rollouts(), "max_steps": 3, "learning_rate": 0.01}
    stock = train(tiny(), trainer_class=trl.GRPOTrainer, **options)
    ours = train(tiny(), plugins=[Replay(weight=0)], **options)
    assert [log["loss"] for log in ours.logs] == pytest.approx([log["loss"] for log in stock.logs], abs=1e-5)
    assert relative_error(ours.gradients[-1], stock.gradients[-1]) < 1e-4


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_a_replayed_copy_with_its_observations_masked_adds_its_weight(tiny, loss_type):
    def rollout(prompts, trainer):  # 20 tokens of tool output in each
        ids = [[4 + row % 13] * (row % 3 + 1) + [9] * 20 + [5, EOS] for row in range(len(prompts))]
        masks = [[1] * (len(row) - 22) + [0] * 20 + [1, 1] for row in ids]
        prompt_ids = [encode(trainer, prompt) for prompt in prompts]
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None, "env_mask": masks}

    options = {"rollout_func": rollout, "loss_type": loss_type, "learning_rate": 0.0, "max_steps": 2}
    first, second = train(tiny(), plugins=[Replay(weight=0.5)], **options).gradients
    assert relative_error(second, {name: 1.5 * value for name, value in first.items()}) < 1e-4


def test_replay_teaches_when_fresh_rewards_are_equal(tiny):
    calls = itertools.count()
    score = lambda ids, flat: checksum_reward(ids, flat or next(calls) >= 12)  # noqa: E731
    replaying = train(tiny(), **PRESET, score=score, max_steps=3)
    assert [any(g.any() for g in step.values()) for step in replaying.gradients] == [True, True, False]
    assert [log["effective_steps"] for log in replaying.logs] == [1, 2, 2]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("llama", STOCK_GENERATION), ("softcapped", {}), ("llama", STOCK_GENERATION | {"lora": True})],
    ids=str,
)
def test_every_row_replays_with_its_own_prompt_reward_and_logps(tiny, architecture, options):
    watcher, model = Watcher(), load_model(tiny(architecture))
    if "lora" in options:
        noisy = lora_config(architecture)
        noisy.lora_dropout = 0.5
        options, model = STOCK_GENERATION | {"peft_config": noisy}, get_peft_model(model, lora_config(architecture))
    result = train(tiny(architecture), **PRESET, plugins=[watcher], max_steps=2, **options)
    assert watcher.steps[0] == []
    assert [len(batch) for batch in result.batches] == [16, 16], "rewards are asked for fresh rows only"
    rows = result.batches[0]
    for replayed, row, logps in zip(
        watcher.steps[1], rows, logps_under(model, result.weights[0], rows, 0.8), strict=True
    ):
        assert (list(replayed.prompt_ids), replayed.completion_ids.tolist()) == (row.prompt, row.completion)
        assert replayed.reward == pytest.approx(row.reward)
        torch.testing.assert_close(replayed.old_logps, logps, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("options", "scored_prompts"), [({}, set()), (STOCK_GENERATION, {PROMPTS[1]})], ids=str)
def test_only_rows_that_no_pass_covers_are_scored_apart(tiny, monkeypatch, options, scored_prompts):
    scored, score = [], Scorer.score

    def noting(self, model, rollouts, **kwargs):
        scored.extend(rollouts if not torch.is_grad_enabled() else [])
        return score(self, model, rollouts, **kwargs)

    monkeypatch.setattr(Scorer, "score", noting)
    tokenizer = train(tiny(), **PRESET, max_steps=2, **options).trainer.processing_class
    assert {tokenizer.decode(r.prompt_ids) for r in scored} == scored_prompts


def test_metrics(tiny):
    result = train(tiny(), **PRESET, replay_strategy="full", max_steps=3, epsilon=0.05)
    assert [log["replay/hit_rate"] for log in result.logs] == [0, 1, 1]
    assert [log.get("replay/staleness") for log in result.logs] == [None, 1, 1.5]
    assert result.logs[1]["replay/informative"] == 0.75

    model, clipped = load_model(tiny()), []
    for group in groups_of(result.batches[0], 4):
        mean = sum(row.reward for row in group) / 4
        old, new = (logps_under(model, weights, group, 0.8) for weights in result.weights[:2])
        for row, ratio in zip(group, ((b - a).exp() for a, b in zip(old, new, strict=True)), strict=True):
            clipped += [] if row.reward == mean else (ratio > 1.05 if row.reward > mean else ratio < 0.95).tolist()
    assert 0 < result.logs[1]["replay/clip_fraction"] == pytest.approx(sum(clipped) / len(clipped))


def test_the_same_prompt_with_another_answer_is_another_problem(tiny):
    dataset = problems().select([0] * 8).add_column("answer", [0, 1, 2, 3, 0, 5, 6, 7])
    assert train(tiny(), **PRESET, dataset=dataset, max_steps=2).logs[1]["replay/hit_rate"] == 0.25


def test_ranks_by_the_weighted_total_and_stores_no_unscored_row(tiny):
    watcher, rewards = Watcher(), ([1, 0, None, 0.5], [0, 0.3, None, None])
    config = build(tiny(), **PRESET, gradient_accumulation_steps=1, max_steps=2, replay_strategy="reward").trainer.args
    config.reward_weights, config.num_replay_samples = [1.0, 10.0], 4
    functions = [lambda values=values, **_: values for values in rewards]
    RePOTrainer(tiny(), functions, config, problems().take(1), plugins=[watcher]).train()
    assert [r.reward for r in watcher.steps[1]] == pytest.approx([1, 3, 0.5])


def test_mixed_groups_are_scaled_by_all_their_rewards(tiny):
    rewards, watcher = iter([1.0] + [0.0] * 7), Watcher()
    options = {"dataset": problems().take(1), "gradient_accumulation_steps": 1, "score": lambda *_: next(rewards)}
    train(tiny(), **PRESET, replay_advantages="mixed", scale_rewards="batch", plugins=[watcher], max_steps=2, **options)
    assert watcher.steps[1][0].advantage == pytest.approx(7 / 8 / (0.125**0.5 + 1e-4))


def test_the_off_policy_mask_covers_replayed_rows_in_any_pass(tiny):
    def rollout(prompts, trainer):
        output = fixed_rollouts()(prompts, trainer)
        return output | {"logprobs": [[-9.0] * len(ids) for ids in output["completion_ids"]]}

    def gradient(**options):
        return train(tiny(), **PRESET, rollout_func=rollout, max_steps=2, **options).gradients[1]

    alone, shared = (gradient(off_policy_mask_threshold=0.01, max_tokens_per_pass=size) for size in (1, 1000))
    assert relative_error(shared, alone) < 1e-4
    assert relative_error(shared, gradient()) > 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "max_steps": 3},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 4, "max_steps": 2},
        {"mask_truncated_completions": True, "max_steps": 2},
    ],
    ids=str,
)
def test_stored_logps_in_other_layouts(tiny, options):
    watcher = Watcher()
    result = train(tiny(), **PRESET, **STOCK_GENERATION, plugins=[watcher], **options)
    replayed = [rollout for step in watcher.steps for rollout in step]
    rows = [row for batch in result.batches for row in batch][:16]
    for rollout, logps in zip(replayed, logps_under(load_model(tiny()), result.weights[0], rows, 0.8), strict=True):
        torch.testing.assert_close(
            rollout.old_logps[rollout.action_mask], logps[rollout.action_mask], atol=1e-4, rtol=0
        )


def test_one_replayed_row_has_no_advantage(tiny, caplog):
    watcher = Watcher()
    train(tiny(), **PRESET, num_replay_samples=1, plugins=[watcher], max_steps=2)
    assert [r.advantage for r in watcher.steps[1]] == [0.0] * 4
    assert "A lone replayed row" in caplog.text


def test_evaluation_neither_reads_nor_writes(tiny):
    options = {**PRESET, "rollout_func": fixed_rollouts(), "max_steps": 3}
    plain = train(tiny(), **options)
    evaluated = train(tiny(), eval_dataset=problems(), eval_strategy="steps", eval_steps=1, **options)
    assert relative_error(evaluated.gradients[-1], plain.gradients[-1]) < 1e-5
    assert not any(name.startswith("eval_replay") for log in evaluated.trainer.state.log_history for name in log)


def test_no_pass_outgrows_a_micro_batch(tiny):
    result = train(tiny(), **PRESET, replay_strategy="full", replay_capacity=16, max_steps=5)
    assert max(ids.numel() for ids in result.forwards) <= 4 * (12 + 10)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"max_steps": -1, "num_train_epochs": 1}, "Raise `num_train_epochs` to 2"),
        ({"max_steps": -1, "num_train_epochs": 2, "replay_min_size": 5}, "Raise `num_train_epochs` to 3"),
        ({"max_steps": -1, "num_train_epochs": 2}, None),
        ({"max_steps": 4, "gradient_accumulation_steps": 2, "num_iterations": 2}, "Raise `max_steps` above 4"),
        ({"max_steps": 5, "gradient_accumulation_steps": 2, "num_iterations": 2}, None),
        ({"max_steps": 2, "gradient_accumulation_steps": 2, "dataset": problems().select([0, 1, 0, 2])}, None),
        (
            {
                "max_steps": -1,
                "num_train_epochs": 3,
                "replay_min_size": 8,
                "plugins": [ExternalTraces()],
                "dataset": problems(trace=list("1234")),
            },
            "epochs` to 4",
        ),
        ({"max_steps": 2, "steps_per_generation": 1, "gradient_accumulation_steps": 3}, "Raise `max_steps` above 2"),
        ({"dataset": problems().select([0] * 41).add_column("id", [*range(40), 0])}, "can hardly replay"),
        ({"max_steps": 1, "dataset": problems().to_iterable_dataset()}, "Raise `max_steps` above 1"),
    ],
    ids=lambda value: None if isinstance(value, dict) else str(value),
)
def test_warns_exactly_when_a_run_cannot_replay(tiny, caplog, options, warning):
    result = build(tiny(), **PRESET, **options)
    assert warning in caplog.text if warning else "This run can" not in caplog.text
    result.trainer.train()
    assert any(log.get("replay/hit_rate") for log in result.logs) == (warning is None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_strategy": "recent_k"}, "must be one of: recency, reward"),
        ({"replay_advantages": "both"}, "must be one of: split, mixed"),
        ({"num_replay_samples": 0}, "`num_samples` is 0"),
        ({"num_replay_samples": 9}, "above its capacity of 8"),
        ({"replay_capacity": 8, "replay_min_size": 16}, "`min_size` is 16, above its capacity of 8"),
        ({"replay_strategy": "full", "num_replay_samples": 2}, "replays all that is stored"),
        ({"replay_weight": -1}, "0 or more"),
        ({"top_entropy_quantile": 0.2}, "Replay cannot be combined with `top_entropy_quantile`"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), **PRESET, **options)
