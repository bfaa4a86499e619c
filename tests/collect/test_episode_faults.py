"""Episodes that overflow, fail or break the protocol."""

import random
import statistics
import threading
from pathlib import Path

import pytest
from datasets import Dataset
from small_envs import SAMPLERS, Digits, build, play, rollouts_of, scripted
from tiny_models import TEXT
from transformers import AutoModelForSequenceClassification

from trl_ext import ExternalTraces, InputError, training_states
from trl_ext.envs import Mix, ReasoningReward, Sokoban, TextGame


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("context", "budget"), [(40, 500), (2048, 30)])
def test_an_overflowing_episode_ends_is_counted_and_trains(tiny, caplog, sampler, context, budget):
    env = scripted(*["1234"] * 50)
    run = play(tiny("gpt2", context=context), env, max_completion_length=budget, max_turn_length=9, **SAMPLERS[sampler])
    assert (run.logs[0]["episodes/overflowed"], run.logs[0]["episodes/failed"]) == (1, 0)
    assert run.logs[0]["grad_norm"] > 0
    assert max(r.trained_length for r in rollouts_of(run.spy.generated[0])) == min(context - 7, budget)
    assert "Most episodes ran out of tokens" in caplog.text


def test_a_huge_observation_is_cut(tiny, caplog):
    run = play(tiny(alphabet=TEXT), scripted("a", "b" * 1_000_000), max_observation_length=20)
    text = run.trainer.processing_class.decode(run.spy.generated[0][0].rollouts[0].completion_ids)
    assert f"<turn>{'b' * 20} [cut]<eos>" in text
    assert (run.logs[0]["episodes/observation_cut"], run.logs[0]["episodes/turns"]) == (1, 2)
    assert "was cut at `max_observation_length`" in caplog.text


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("reset", "raise", "`reset` raised KeyError: 'lost'"),
        ("step", "raise", "`step` raised KeyError: 'lost'"),
        ("step", "exit", "`step` raised SystemExit"),
        ("step", "hang", "`step` gave no answer in 2 s"),
        ("step", "nan", "the reward is nan"),
    ],
)
def test_a_failing_environment_costs_its_own_episode(tiny, caplog, method, fault, cause):
    made, release = iter(range(99)), threading.Event()

    class Failing(Digits):
        def reset(self, **arguments):
            self.fails = next(made) == 0
            if self.fails and method == "reset":
                raise KeyError("lost")
            return super().reset(**arguments)

        def step(self, reply):
            if self.fails and fault in ("raise", "exit"):
                raise KeyError("lost") if fault == "raise" else SystemExit
            if self.fails and fault == "hang":
                release.wait()
            return ("", float("nan"), True, False, {}) if self.fails else super().step(reply)

    run = play(
        tiny(), Failing, env_timeout=2, reward_funcs=lambda episode_info, **_: [i["success"] for i in episode_info]
    )
    release.set()
    rollouts = rollouts_of(run.spy.generated[0])
    assert [(r.is_scored, r.num_actions > 0) for r in rollouts] == [(False, False)] + [(True, True)] * 15
    assert run.logs[0]["episodes/failed"] == 1 / 16
    assert run.logs[0]["reward"] == pytest.approx(statistics.mean(r.reward for r in rollouts[1:]))
    assert run.logs[0]["grad_norm"] > 0
    assert cause in caplog.text
    assert cause in Path("out/episodes/train-000000.txt").read_text()


def test_a_reward_model_runs_even_if_every_episode_failed(tiny):
    """Under ZeRO-3, a process that skipped it would leave the others waiting."""

    class FailsLater(Digits):
        def step(self, reply):
            return 1 / 0 if run.trainer.state.global_step == 3 else super().step(reply)

    judge, calls = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1), []
    judge.register_forward_pre_hook(lambda *_: calls.append(None))
    run = build(tiny(), FailsLater, reward_funcs=[judge], max_steps=4, gradient_accumulation_steps=1)
    run.trainer.train()
    assert ([log["episodes/failed"] for log in run.logs], len(calls)) == ([0, 0, 0, 1], 4)
    assert not any(rollout.is_scored for rollout in rollouts_of(run.spy.generated[-1]))


def test_a_model_that_is_yet_to_be_sharded_cannot_play(tiny, monkeypatch):
    trainer = build(tiny()).trainer
    monkeypatch.setattr("trl_ext.trainer.distributed.is_sharded", lambda _: True)
    with pytest.raises(InputError, match="Launch with DDP"):
        next(trainer.play([{}]))


def returning(reset=("1", {}), step=("", 0, True, False, {})):
    return type("Env", (), {"reset": lambda *_, **__: reset, "step": lambda *_: step})


SHARED = Digits()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (lambda: 1 / 0, {}, "16 of 16 episodes failed.*ZeroDivisionError"),
        (returning(reset="1"), {}, r"`reset` returned '1', but must return \(text: str, info: dict\)"),
        (returning(reset=([0, 1], {})), {}, r"`reset` returned \(\[0, 1\], {}\)"),
        (returning(step=("", 0, True, {})), {}, r"must return \(text: str, reward: float, terminated: bool"),
        (returning(step=("", "1", True, False, {})), {}, r"`step` returned \('', '1'"),
        (returning(reset=("1", {"stop": [""]})), {}, "must be a list of strings"),
        (returning(step=("", 0, True, False, {"success": "yes"})), {}, "must be true or false"),
        (returning(reset=("1" * 3000, {})), {"max_observation_length": 3000}, "leaves no room for a reply"),
        (lambda: None, {}, "must return an object with `reset` and `step`"),
        (lambda: SHARED, {}, "the same object twice"),
        (lambda: ReasoningReward(SHARED, max), {}, "the same object twice"),
        (lambda: Mix([Digits, returning(reset="123")]), {}, "`reset` returned '123'"),
        (SHARED, {}, "must be a function that returns a fresh environment"),
        (None, {}, "episode settings such as `max_turns` need `env`"),
        (Digits, {"max_steps": -1}, "set `max_steps`"),
        (Digits, {"max_turns": 0}, "`max_turns` is 0"),
        (Digits, {"plugins": [ExternalTraces()]}, "ExternalTraces cannot be combined with `env`"),
        (Digits, {"rollout_func": print}, "`env` cannot be combined with `rollout_func`"),
        (Digits, {"generation_kwargs": {"max_new_tokens": 3}}, "use `max_turn_length`"),
        (Digits, {"train_dataset": Dataset.from_dict({"seed": list("abcd")})}, "must hold whole numbers"),
        (
            lambda: TextGame(Sokoban()),
            {"train_dataset": Dataset.from_dict({"level": ["#@#"] * 4})},
            "16 episodes failed",
        ),
    ],
)
def test_faults_end_in_a_message(tiny, env, options, message):
    with pytest.raises(InputError, match=message):
        play(tiny(), env, **options)


def test_one_bad_state_does_not_end_a_run_of_small_batches(tiny, caplog):
    def failing(*seeds):
        class Picky(Digits):
            def reset(self, *, seed=None, options=None):
                assert seed not in seeds
                return super().reset(seed=seed, options=options)

        options = {"gradient_accumulation_steps": 1, "train_dataset": training_states(9), "max_steps": 9}
        return play(
            tiny(), Picky, reward_funcs=lambda episode_info, **_: [i["success"] for i in episode_info], **options
        )

    assert [log["episodes/failed"] for log in failing(2, 7).logs] == [0, 0, 1, 0, 0, 0, 0, 1, 0]
    assert "With seed 2: `reset` raised AssertionError" in caplog.text
    with pytest.raises(InputError, match="12 of 16 episodes failed"):
        failing(4, 5, 6)


def test_resets_that_hang_one_by_one_are_not_all_waited_for(tiny):
    release, started = threading.Event(), []

    class Stuck(Digits):
        def reset(self, *, seed=None, options=None):
            started.append(random.random())
            release.wait()

    with pytest.raises(InputError, match=r"16 of 16 episodes failed.*gave no answer"):
        play(tiny(), Stuck, env_timeout=0.3)
    release.set()
    assert len(started) == 3
