"""Replies, mixes, reasoning rewards, and environments named in recipes."""

import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext import InputError
from trl_ext.envs import (
    Bandit,
    FrozenLake,
    Mix,
    ReasoningReward,
    Sokoban,
    TextGame,
    distinct_words_reward,
    env_factory,
    reasoning_of,
)
from trl_ext.envs.factory import GAMES

HALL = "################\n#@           $.#\n################"  # twelve steps right win


def hall(**settings):
    env = TextGame(Sokoban.from_text(HALL), **settings)
    env.reset()
    return env


def steps_taken(text):
    return len(re.search(r"#(_*)P", text)[1])


@pytest.mark.parametrize(
    ("think", "reply", "moved", "invalid"),
    [
        (True, "go\non</think><answer>Right || Right</answer>", 2, False),
        (True, "</think>\n <answer> rIGHT||\n|| right ||</answer> and more", 2, False),
        (True, "a</think><answer>Right</answer><think>b</think><answer>Right||Right</answer>", 1, False),
        (True, "<answer>Left</answer>?</think><answer>Right</answer>", 1, False),
        (True, "a</think><answer>Right || Jump || Right</answer>", 2, True),
        (True, "a</think>so<answer>Right</answer>", 0, True),
        (True, "a<answer>Right</answer>", 0, True),
        (True, "a</think><answer>Right", 0, True),
        (False, "Right</answer>", 1, False),
        (False, "Right||" * 7 + "Jump</answer>", 5, False),
        (False, "Jump||" * 5 + "Right</answer>", 0, True),
        (False, "Right, Right</answer>", 0, True),
        (False, " || </answer>", 0, True),
        (False, "", 0, True),
    ],
)
def test_parsing(think, reply, moved, invalid):
    text, reward, terminated, truncated, info = hall(think=think, format_penalty=0.25).step(reply)
    assert steps_taken(text) == moved
    assert reward == pytest.approx(-0.1 * moved - 0.25 * invalid)
    assert text.startswith(f"Reward: {-moved / 10:g}. Moves left: {10 - moved}.")
    assert info == {"success": False, "invalid_action": invalid, "prefill": "<think>" if think else "<answer>"}
    assert (terminated, truncated) == (False, False)


@given(st.lists(st.integers(0, 7), min_size=1, max_size=12), st.integers(1, 6), st.integers(1, 14))
def test_limits_on_actions(turns, per_turn, budget):
    env, done = hall(think=False, max_actions_per_turn=per_turn, max_actions=budget), 0
    for count in turns:
        text, _, terminated, truncated, info = env.step("Right||" * count + "</answer>")
        done = min(done + min(count, per_turn), budget, 12)
        assert steps_taken(text) == done
        assert terminated == info["success"] == (done == 12)
        assert truncated == (done == budget != 12)
        if terminated or truncated:
            break


@pytest.mark.parametrize(("answer", "reward"), [("Phoenix || Dragon", 0.15), ("Griffin", -0.1)])
def test_a_bandit_has_one_turn_of_one_action(answer, reward):
    env = TextGame(Bandit(), think=False)
    assert "||" not in env.reset(seed=0)[0]
    _, paid, terminated, truncated, info = env.step(f"{answer}</answer>")
    assert (paid, terminated, truncated, info["success"]) == (reward, True, False, False)


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("name", GAMES)
def test_the_examples_in_a_prompt_are_valid_replies(name, think):
    make = env_factory({"name": name, "think": think})
    text, info = make().reset(seed=1)
    assert (info["name"], info["stop"]) == (name, ["</answer>"])
    assert ("<think>" in text) == think
    first, second = re.findall(f"{info['prefill']}(.*?</answer>)", text)
    for reply in first, second:
        env = make()
        env.reset(seed=1)
        assert not env.step(reply)[4]["invalid_action"]


class Echo:
    """Prefills its first turn only."""

    def reset(self, *, seed=None, options=None):
        return f"{seed} {options}", {"prefill": "<think>Well, "}

    def step(self, reply):
        return reply, 1.0, False, False, {}


def test_a_mix_follows_its_weights_and_a_group_shares_the_choice():
    def names(noise_seed):
        mix = Mix([Bandit, partial(Mix, [Sokoban, Echo]), FrozenLake], [1, 1, 0])
        return [mix.reset(seed=seed, options={"noise_seed": noise_seed})[1]["name"] for seed in range(800)]

    assert names(0) == names(1)
    assert Counter(names(0)) == pytest.approx({"bandit": 400, "sokoban": 200, "Echo": 200}, abs=45)


def test_a_mix_passes_everything_on_and_does_not_bias_layouts():
    mix = Mix([Echo])
    assert mix.reset(seed=4, options={"a": 1})[0] == "4 {'a': 1}"
    assert mix.step("hi") == ("hi", 1.0, False, False, {})
    mix = Mix([partial(Bandit, [["A", "B"], ["C", "D"]]), partial(Bandit, [["E", "F"], ["G", "H"]])])
    assert len({mix.reset(seed=seed)[0] for seed in range(100)}) == 8


def test_a_mix_closes_each_environment_that_it_started_once():
    closed = []

    class Closing(Echo):
        def close(self):
            closed.append(self)

    mix = Mix([Closing])
    mix.close()
    for seed in range(2):
        mix.reset(seed=seed)
    mix.close()
    mix.close()
    assert len(closed) == len(set(closed)) == 2

    broken = Mix([partial(Sokoban, size=1)])
    with pytest.raises(InputError, match="`size`"):
        broken.reset(seed=0)
    broken.close()


@pytest.mark.parametrize(
    ("text", "reasoning"),
    [
        ("<think> a\nb </think><answer>c</answer>", "a\nb"),
        ("x<think>a</think><think>b</think>", "a"),
        ("a</think>b", "a"),
        ("<think></think>", ""),
        ("<think>cut off", None),
        ("<answer>c</answer>", None),
    ],
)
def test_reasoning_of(text, reasoning):
    assert reasoning_of(text) == reasoning


def test_a_reasoning_reward_sees_each_turn_with_its_own_prefill():
    seen = []
    env = ReasoningReward(Echo(), lambda *arguments: seen.append(arguments) or len(arguments[0]))
    env.reset(seed=3)
    assert [env.step(reply)[1] for reply in ("up</think>", "<think>on</think>", "none")] == [9, 3, 1]
    assert seen == [("Well, up", "3 None"), ("on", "up</think>"), ("", "<think>on</think>")]


@pytest.mark.parametrize("bonus", [None, float("nan"), [1.0]])
def test_a_reasoning_reward_must_be_a_number(bonus):
    env = ReasoningReward(Echo(), lambda *_: bonus)
    env.reset()
    with pytest.raises(InputError, match=r"reward_fn.*finite number"):
        env.step("")


def test_the_example_reward_ignores_repeats_and_copies_and_is_capped():
    assert distinct_words_reward("Push push PUSH the box", "The box") == pytest.approx(0.05 / 20)
    assert distinct_words_reward(" ".join(f"w{n}" for n in range(99)), "") == 0.05


def test_keywords_reach_the_game_and_the_wrapper_of_fresh_environments():
    spec = {"name": "sokoban_large", "boxes": 3, "max_actions": 20, "system": None}
    make = env_factory(spec)
    text, info = make().reset(seed=0)
    grid = text.split("\n")[1:-1]
    assert (len(grid), "".join(grid).count("X")) == (8, 3)
    assert "20 moves" in text
    assert "system" not in info
    assert make().game is not make().game
    assert len(spec) == 4


def test_a_recipe_can_ask_for_a_reasoning_reward():
    env = env_factory({"name": "bandit", "reasoning_reward": "trl_ext.envs:distinct_words_reward"})()
    env.reset(seed=0)
    assert env.step("fire birds</think><answer>Phoenix</answer>")[1] == pytest.approx(0.15 + 0.005)


@pytest.fixture
def own_module(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    Path("own_quiz.py").write_text(
        "LIMIT = 3\n"
        "class Quiz:\n"
        "    def __init__(self, topic): self.topic = topic\n"
        "    def reset(self, *, seed=None, options=None): return self.topic, {}\n"
        "    def step(self, reply): return reply, 0, True, False, {}\n"
        "def make(**settings): return Quiz(**settings)\n"
    )
    yield
    sys.modules.pop("own_quiz", None)


@pytest.mark.parametrize("path", ["own_quiz:Quiz", "own_quiz:make"])
def test_an_import_path_in_the_working_directory_is_not_wrapped(own_module, path):
    assert env_factory({"name": path, "topic": "owls"})().reset() == ("owls", {})


def test_a_list_is_a_weighted_mix(own_module):
    make = env_factory(["bandit", {"name": "own_quiz:Quiz", "topic": "owls", "weight": 3}])
    names = Counter(make().reset(seed=seed)[1]["name"] for seed in range(400))
    assert names == pytest.approx({"bandit": 100, "Quiz": 300}, abs=30)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("frozenlake", "Did you mean `frozen_lake`?"),
        ({"name": "sokoban", "box": 2}, "Did you mean `boxes`?"),
        ({"name": "bandit", "thinking": False}, "Did you mean `think`?"),
        ([{"name": "bandit", "weights": 2}], "Did you mean `weight`?"),
        ({"name": "bandit", "weight": 2}, "no setting `weight`"),
        ({"size": 8}, "needs a name"),
        ([], "A mix needs a list"),
        ([{"name": "bandit", "weight": -1}], "`weight` is -1"),
        ([{"name": "bandit", "weight": 0}], "not all zero"),
        ({"name": "bandit", "think": "no"}, "true or false"),
        ({"name": "bandit", "names": ["A", "a"]}, "two different names"),
        ({"name": "bandit", "test_names": "AB"}, "`test_names` is 'AB'"),
        ({"name": "bandit", "format_penalty": -0.1}, "`format_penalty` is -0.1"),
        ({"name": "frozen_lake", "slip_probability": "2/3"}, "from 0 to 1"),
        ({"name": "sokoban", "size": 4}, "at least 5"),
        ({"name": "sokoban", "max_actions": 2.5}, "whole number"),
        ({"name": "sokoban", "vocabulary": "#_OOXPS"}, "seven different"),
        ({"name": "sokoban", "size": 5, "boxes": 8}, "Use fewer boxes"),
        ("own_quiz.py:Quiz", "not an import path"),
        ("absent_quiz:Quiz", "No module named 'absent_quiz'"),
        ("own_quiz:Quizz", "Did you mean `Quiz`?"),
        ("own_quiz:LIMIT", "a class or a function"),
        ("own_quiz:Quiz", "missing a required argument: 'topic'"),
        ({"name": "own_quiz:Quiz", "topics": "owls"}, "Did you mean `topic`?"),
    ],
)
def test_a_bad_spec_is_refused_at_once(own_module, spec, message):
    with pytest.raises(InputError, match=re.escape(message)):
        env_factory(spec)


@pytest.mark.parametrize("build", [lambda: TextGame(Sokoban), lambda: Mix([Sokoban()]), lambda: Mix([Bandit], [1, 2])])
def test_wrappers_refuse_the_wrong_kind_of_argument(build):
    with pytest.raises(InputError):
        build()
