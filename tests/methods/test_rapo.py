"""RAPO, through `train()` and the command line."""

import json
import math
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from formula import gradient, with_weights
from harness import relative_error, replace_forward_pass, train, vectors
from hypothesis import given
from hypothesis import strategies as st
from small_envs import STEP_QUESTIONS, Digits, action_logps, build, digit_steps, play, rollouts_of
from tiny_models import TEXT, load_model

from trl_ext import Critic, InputError, Plugin, RAPOConfig, RAPOTrainer, Replay, StepRetrieval, training_states
from trl_ext.cli import main
from trl_ext.envs import GuidedToolEnv
from trl_ext.functional import RETRIEVAL_REWARDS, retrieval_reward
from trl_ext.methods.rapo.buffer import StepBuffer, write_buffer
from trl_ext.samplers.logits_processor import LogitsProcessor
from trl_ext.tools.trajectory import Trajectory

VECTORS = vectors("rapo")


def rapo(**options):
    settings = {"config_class": RAPOConfig, "trainer_class": RAPOTrainer, "max_completion_length": 400}
    return settings | {"step_buffer": digit_steps()} | options


def inserted(run, rollout):
    return run.trainer.processing_class.decode(rollout.completion_ids[rollout.inserted_mask])


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({}, "loss_token_mean"),
        ({"loss_type": "grpo"}, "loss_sequence_mean"),
        ({"delta": 3.0}, "loss_token_mean_dual_clip"),
    ],
)
def test_the_vectors(tiny, monkeypatch, case, options, loss):
    """The case's rollouts take the place of those played, and its log-probs that of the forward pass."""
    rows, expected = case["rollouts"], case["expected"]
    logps = [torch.tensor(row["logp"], requires_grad=True) for row in rows]

    def as_rollout(index, played):
        row = rows[index]
        kinds, steps = row["token_kind"], iter(step["entropy"] for step in row["steps"] if "entropy" in step)
        entropies = []
        for previous, kind in zip("o" + kinds, kinds, strict=False):
            entropies.append(0.0 if kind != "p" else entropies[-1] if previous == "p" else next(steps))
        fields = {"action_mask": [k == "p" for k in kinds], "inserted_mask": [k == "r" for k in kinds]}
        fields |= {"entropies": entropies, "old_logps": row["old_logp"], "completion_ids": [index] * len(kinds)}
        fields = {name: torch.tensor(values) for name, values in fields.items()}
        return replace(played, **fields, turn_rewards=None, advantage=expected["outcome_advantage"][index])

    class Given(Plugin):
        def estimate(self, groups):
            return [
                replace(group, rollouts=tuple(as_rollout(4 * g + i, r) for i, r in enumerate(group.rollouts)))
                for g, group in enumerate(groups)
            ]

    replace_forward_pass(monkeypatch, lambda rollout: logps[rollout.completion_ids[0]])
    schedule = {"gradient_accumulation_steps": len(rows) // 4, "num_iterations": 2}
    run = play(tiny(), **rapo(plugins=[Given()], **schedule, **options))
    assert [r.advantage for r in rollouts_of(run.spy.trained[0])] == pytest.approx(expected["advantage"], abs=1e-5)
    shares = [(r.ratio_scale - 1) / 0.05 for r in rollouts_of(run.spy.trained[0])]
    if all(expected["advantage"]):
        assert shares == pytest.approx(expected["retrieved_fraction"], abs=1e-5)
    assert run.logs[0]["loss"] == pytest.approx(expected[loss], abs=1e-4)
    for values, wanted in zip(logps, expected["grad_token_mean"], strict=True) if not options else ():
        actual = torch.zeros(len(values)) if values.grad is None else values.grad
        torch.testing.assert_close(actual, torch.tensor(wanted, dtype=torch.float32), atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", VECTORS["entropy_cases"])
def test_entropy_is_the_papers(case):
    assert LogitsProcessor()(torch.tensor(case["logits"]))[2].mean() == pytest.approx(case["paper"], abs=1e-5)


@given(before=st.floats(0.001, 9), after=st.floats(0, 9))
def test_the_retrieval_reward(before, after):
    entropies = torch.tensor([before, after], dtype=torch.float64)
    fall = math.tanh(2 * (before - after) / (before + 1e-6))
    z = float(retrieval_reward(*entropies))
    assert (z > 0) == (after < before)
    assert abs(z) <= before
    expected = [before * fall, -before * fall, fall / before, -fall / before, fall, before]
    assert [float(retrieval_reward(*entropies, name)) for name in RETRIEVAL_REWARDS] == pytest.approx(
        expected, rel=2e-3
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.0001, "num_iterations": 2, "importance_shaping": 0.25},
        {"retrieval_combination": "additive", "retrieval_advantage_weight": 0.5},
        {"retrieval_advantage_weight": 2.0},
    ],
    ids=str,
)
def test_the_gradient_is_the_formulas(tiny, options):
    run = play(tiny(), **rapo(max_steps=2, retrieval_probability=0.8, **options))
    args, model = run.trainer.args, load_model(tiny())

    def standardised(values, epsilon):
        return [(value - statistics.mean(values)) / (statistics.stdev(values) + epsilon) for value in values]

    def mean_z(rollout, entropies):
        kinds = "".join("r" if r else "op"[a] for a, r in zip(rollout.action_mask, rollout.inserted_mask, strict=True))
        steps = [step for step in kinds.replace("r", "o").split("o") if step]
        means = [float(values.mean()) for values in entropies.split(list(map(len, steps)))]
        gaps = [gap for gap in kinds.split("p") if gap]
        pairs = [pair for gap, *pair in zip(gaps, means, means[1:], strict=False) if "r" in gap]
        return statistics.mean([b * math.tanh(2 * (b - a) / (b + 1e-6)) for b, a in pairs] or [0])

    for step, actual in enumerate(run.gradients):
        generation, losses = step // args.num_iterations, []
        for group in run.spy.generated[generation]:
            with torch.no_grad():
                with_weights(model, run.weights[generation * args.num_iterations])
                old = [action_logps(model, rollout) for rollout in group.rollouts]
            outcomes = standardised([r.reward for r in group.rollouts], 1e-4)
            gains = standardised([mean_z(r, h) for r, (_, h) in zip(group.rollouts, old, strict=True)], 1e-6)
            losses += zip(group.rollouts, old, outcomes, gains, strict=True)

        def loss(rollout, old, outcome, gain):
            term = args.retrieval_advantage_weight * gain
            advantage = outcome + term if args.retrieval_combination == "additive" else max(1 + term, 0) * outcome
            share = rollout.inserted_mask.sum() / len(rollout.completion_ids)
            ratio = (1 + args.importance_shaping * share) * (action_logps(model, rollout)[0] - old[0]).exp()
            return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)

        with_weights(model, run.weights[step])
        assert relative_error(actual, gradient(model, torch.cat([loss(*row) for row in losses]).mean())) < 1e-3
    assert 0 < run.logs[0]["retrieval/rate"] <= 0.5
    if args.retrieval_advantage_weight == 2:
        assert run.logs[0]["retrieval/floored"] > 0


@pytest.mark.parametrize("options", [{"retrieval_probability": 0.0}, {"num_hybrid_generations": 0}], ids=str)
def test_without_retrieval_it_is_grpo(tiny, options):
    plain = play(tiny(), max_completion_length=400, epsilon_high=0.28)
    assert relative_error(play(tiny(), **rapo(**options)).gradients[0], plain.gradients[0]) == 0


def test_equal_outcomes_teach_nothing_unless_the_terms_are_added(tiny):
    class Flat(Digits):
        def step(self, reply):
            text, _, *rest = super().step(reply)
            return text, 0.0, *rest

    options = rapo(retrieval_probability=1.0)
    assert play(tiny(), Flat, **options).logs[0]["grad_norm"] == 0
    assert play(tiny(), Flat, **options, retrieval_combination="additive").logs[0]["grad_norm"] > 0


def test_who_retrieves_and_who_sees_it(tiny):
    queries, seen = [], []

    def reward(completions, completion_ids, **_):
        seen.extend([str(completions), *map(run.trainer.processing_class.decode, completion_ids)])
        return [float(len(ids) % 3) for ids in completion_ids]

    rows = Dataset.from_dict({"prompt": STEP_QUESTIONS, "answer": ["x"] * 4})
    held_out = Dataset.from_dict({"prompt": ["9"], "answer": ["x"]})
    options = {"train_dataset": rows, "eval_dataset": held_out, "reward_funcs": reward, "max_completion_length": 900}
    env = lambda: GuidedToolEnv({"search": queries.append}, ["search"] * 2)  # noqa: E731
    run = build(tiny(alphabet=TEXT), env, **rapo(retrieval_probability=1.0, retrieval_same_question=True, **options))
    run.trainer.train()
    for question, group in zip(STEP_QUESTIONS, run.spy.generated[0], strict=True):
        assert [inserted(run, r).count(f"\n<retrieve>\n{question} ") for r in group.rollouts] == [2, 2, 0, 0]
        text = run.trainer.processing_class.decode(group.rollouts[0].completion_ids)
        assert text.count("</result>\nAnother agent's step") == text.count("</retrieve>\n<think>") == 2
        assert not any((r.inserted_mask & r.action_mask).any() for r in group.rollouts)
    assert len(queries) == 32
    rewards = [[r.reward for group in run.spy.generated[0] for r in group.rollouts[at : at + 2]] for at in (0, 2)]
    logged = [run.logs[0][f"retrieval/{name}"] for name in ("rate", "hybrid_reward", "on_policy_reward")]
    assert logged == pytest.approx([0.5, *map(statistics.mean, rewards)])

    [plugin] = [plugin for plugin in run.trainer.plugins if isinstance(plugin, StepRetrieval)]
    plugin.steps = None  # any use would raise
    assert run.trainer.evaluate()["eval_episodes/failed"] == 0
    assert len(seen) == 2 + 16 + 4
    assert not any("retrieve" in text for text in seen)


def test_a_step_that_does_not_fit_is_skipped_whole(tiny):
    run = play(tiny(), **rapo(retrieval_probability=1.0, max_completion_length=60))
    assert (run.logs[0]["retrieval/rate"], run.logs[0]["episodes/overflowed"]) == (0, 0)


def test_the_query_is_the_whole_history_with_earlier_insertions(tiny):
    @dataclass
    class Marking(Plugin):
        def insert(self, histories):
            seen.extend(histories)
            return ["==" for _ in histories]

    seen = []
    run = play(tiny(), plugins=[Marking()], train_dataset=training_states(4))
    assert {history.question for history in seen} == {"0+", "1+", "2+", "3+"}
    assert {history.steps[1:2] for history in seen} == {(), ("==",)}
    assert all(history.steps[0].startswith("=") and "\n1 " in history.steps[0] for history in seen)
    texts = [run.trainer.processing_class.decode(r.completion_ids) for r in rollouts_of(run.spy.generated[0])]
    assert sum(text.count("<eos><turn>==") for text in texts) == len(seen)


def test_random_retrieval_and_dropping_answers(tiny):
    def retrieved(**options):
        run = play(tiny(alphabet=TEXT), **rapo(retrieval_probability=1.0, **options))
        return "".join(inserted(run, rollout) for rollout in rollouts_of(run.spy.generated[0]))

    assert "<answer>" in retrieved(retrieval_selection="random")
    for selection in ("nearest", "random"):
        text = retrieved(retrieval_selection=selection, retrieval_final_steps=False)
        assert ("<retrieve>" in text, "<answer>" in text) == (True, False)


@pytest.mark.parametrize("selection", ["nearest", "random"])
def test_held_out_questions_are_never_retrieved(tiny, caplog, selection):
    options = {"eval_dataset": Dataset.from_dict({"prompt": STEP_QUESTIONS[1:]}), "retrieval_selection": selection}
    run = play(tiny(), **rapo(retrieval_probability=1.0, **options))
    text = "".join(inserted(run, rollout) for rollout in rollouts_of(run.spy.generated[0]))
    assert [f"?{question} " in text for question in STEP_QUESTIONS] == [True, False, False, False]
    assert "9 steps in the buffer belong to evaluation questions" in caplog.text


def test_a_run_that_never_retrieves_says_so(tiny, caplog):
    play(tiny(), **rapo(max_steps=5))
    assert "plain GRPO" not in caplog.text
    play(tiny(), **rapo(max_steps=5, retrieval_min_reward=2.0))
    assert "Nothing has been retrieved yet" in caplog.text


@pytest.mark.parametrize("final_steps", [True, False])
def test_winning_only_with_retrieval_warns_of_copied_answers(tiny, caplog, final_steps):
    rigged = lambda completions, **_: [50.0 * (row % 4 < 2) for row in range(len(completions))]  # noqa: E731
    options = rapo(max_steps=5, retrieval_probability=1.0, retrieval_final_steps=final_steps)
    play(tiny(), **options)
    assert "may be copying" not in caplog.text
    play(tiny(), **options, reward_funcs=rigged)
    assert ("may be copying" in caplog.text) == final_steps


def test_resuming_with_another_buffer_says_so(tiny, caplog):
    play(tiny(), **rapo(save_strategy="steps", save_steps=1))
    write_buffer([Trajectory("1", ("2",))], "other", StepBuffer(digit_steps()).encoder)
    play(tiny(), resume=True, **rapo(max_steps=2, step_buffer="other"))
    assert "not the one that the checkpoint was trained with" in caplog.text


def test_a_bad_encoder_is_found_before_the_teacher_is_loaded():
    with pytest.raises(SystemExit, match="Cannot load the encoder"):
        main(
            [
                "buffer",
                "--teacher",
                "cpu/rapo",
                "--output_dir",
                "s",
                "--encoder",
                "/no/such",
                "--model_name_or_path",
                "/no",
            ]
        )


def test_it_combines_with_replay_and_the_critic(tiny):
    options = {"plugins": [Replay(), Critic()], "train_dataset": training_states(4), "max_steps": 2}
    run = play(tiny(), **rapo(retrieval_probability=1.0, **options))
    fresh, replayed = run.spy.trained[1][:2]
    assert max(r.ratio_scale for r in fresh.rollouts) > 1
    assert {r.ratio_scale for r in replayed.rollouts} == {1}
    assert [r.num_actions for r in replayed.rollouts] == [r.num_actions for r in run.spy.generated[0][0].rollouts]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_buffer": None}, "RAPO needs `step_buffer`"),
        ({"step_encoder": "another/encoder"}, "another/encoder"),
        ({"num_hybrid_generations": 5}, "above `num_generations`"),
        ({"retrieval_probability": 2}, "`retrieval_probability` is 2"),
        ({"retrieval_combination": "sum"}, "multiplicative, additive"),
        ({"off_policy_mask_threshold": 0.5}, "would take importance shaping for drift"),
        ({"eval_dataset": Dataset.from_dict({"prompt": STEP_QUESTIONS})}, "holds evaluation questions only"),
    ],
)
def test_bad_settings(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), **rapo(**options))


def test_it_needs_an_environment(tiny):
    with pytest.raises(InputError, match="StepRetrieval needs `env`"):
        train(tiny(), plugins=[StepRetrieval(digit_steps())])


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"num_generations": 28, "gradient_accumulation_steps": 7}, "could turn"),
        ({"importance_shaping": 0.3}, "clipped"),
    ],
)
def test_hazardous_settings_warn(tiny, caplog, options, warning):
    build(tiny(), **rapo())
    assert warning not in caplog.text
    build(tiny(), **rapo(**options))
    assert warning in caplog.text


def test_a_buffer_from_a_teacher(tiny, capsys):
    encoder = StepBuffer(digit_steps()).encoder
    flags = ["--model_name_or_path", tiny(alphabet=TEXT), "--train_size", "6", "--bf16", "false"]
    main(["buffer", "--teacher", "cpu/rapo", "--output_dir", "steps", "--encoder", encoder, "--keep", "2", *flags])
    assert "Wrote 24 steps of 12 trajectories to steps" in capsys.readouterr().out
    [step] = StepBuffer("steps").retrieve([("What does crate 100 say?", [])], final_steps=False)
    assert step.startswith("<think>I will use search.</think><search>")
    assert step.endswith("\n</result>")
    assert StepBuffer("steps").retrieve([("What does crate 100 say?", [step])])[0].endswith("</answer>")


def test_a_buffer_from_real_files_trains_on_hotpotqa(tiny, samples, capsys):
    encoder, corpus = StepBuffer(digit_steps()).encoder, str(samples / "hotpotqa_train.json")
    main(
        ["buffer", str(samples / "search_trajectories_r1searcher.jsonl"), "--output_dir", "steps", "--encoder", encoder]
    )
    assert "trajectories to steps" in capsys.readouterr().out
    env = json.dumps({"name": "tools", "search": {"corpus": corpus, "k": 1}, "guide": ["search"]})
    flags = ["--dataset_name", corpus, "--env", env, "--step_buffer", "steps", "--output_dir", "out", "--bf16", "false"]
    flags += ["--model_name_or_path", tiny(alphabet=TEXT, context=8192), "--max_completion_length", "7000"]
    main(["train", "cpu/rapo", *flags, "--max_steps", "1", "--eval_size", "0", "--gradient_accumulation_steps", "1"])
    log = json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]
    assert (log["episodes/tool_calls"], log["retrieval/rate"] > 0) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either trajectory files or"),
        (["a.jsonl", "--seed", "1"], "`--seed` is unknown"),
        (["a.jsonl"], "no file a.jsonl"),
    ],
)
def test_the_buffer_commands_faults(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["buffer", *flags, "--output_dir", "steps"])
