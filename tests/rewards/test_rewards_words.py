"""Multiple choice, short answers, the think format, and what all the rewards share."""

from functools import partial

import pytest

from trl_ext import InputError
from trl_ext.rewards import (
    REWARDS,
    choice_reward,
    exact_match_reward,
    f1_reward,
    math_reward,
    think_format_reward,
    unreadable_golds,
    vote_labels,
)

OPTIONS = ["a dog", "Paris", "A and B", "12"]


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        ("B", "B"),
        ("(b)", "B"),
        ("B. Paris", "B"),
        ("B) Paris\nIt lies on the Seine.", "B"),
        (r"A is wrong, so $\boxed{\text{(J)}}$.", "J"),
        (r"\boxed{\textbf{(D)}\ 12}", "D"),
        ("<answer>Option P</answer>", "P"),
        ("The answer is (C).", "C"),
        ("The answer is B. A is wrong.", "B"),
        ("The answer is B, not A.", "B"),
        ("**Answer:** **I**", "I"),
        ("The answer is A because dogs bark.", "A"),
        ("The correct option is D: 12", "D"),
        ("A. no\nB. yes\nSo it must be B.", "B"),
        ("Let me see.\nB is correct.", "B"),
        ("Let me see.\n\n**B**", "B"),
        ("The answer is Paris.", "B"),
        ("The answer is a dog.", "A"),
        ("The answer is C. A and B", "C"),
        ("A cat sat down.", None),
        ("I think so.", None),
        ("The answer is I think unclear.", None),
        ("The answer is not B.", None),
        ("The answer is A or B.", None),
        ("The answer is (B), (D).", None),
        ("The answer is B (or maybe D).", None),
        ("The answer is B. Paris or D. 12", None),
        ("Answer: A\nAnswer: B", None),
        (r"\boxed{A} \boxed{B}", None),
        (r"\boxed{AB}", None),
        ("A B C D", None),
        ("A\nB", None),
        ("A. a dog\nB. Paris", None),
        ("<think>The answer is B.", None),
        ("", None),
    ],
)
def test_choice(completion, letter):
    prompt = "Which?\n" + "\n".join(f"{name}. {text}" for name, text in zip("ABCD", OPTIONS, strict=True))
    assert vote_labels(choice_reward, [completion], options=[OPTIONS]) == [letter]
    golds = list("ABCDIJP")
    rewards = choice_reward([completion] * 7, golds, prompts=[[{"role": "user", "content": prompt}]] * 7)
    assert rewards == [float(gold == letter) for gold in golds]


@pytest.mark.parametrize(
    ("completion", "exact", "f1"),
    [
        ("<think>Nixon?</think><answer> john f kennedy </answer>", 1, 1),
        (r"<answer>\boxed{\text{John F. Kennedy}}</answer>", 1, 1),
        ("He won in 1960. The answer is John F. Kennedy. He was young.", 1, 1),
        ("Final answer: **JFK**", 1, 1),
        ("Let me think.\nJFK.", 1, 1),
        ("<answer>The answer is JFK</answer>", 1, 1),
        ("<answer>Kennedy</answer>", 0, 0.5),
        ("<answer>Nixon</answer><answer>JFK</answer>", 0, 0),
        ("<think>JFK", 0, 0),
        ("", 0, 0),
    ],
)
def test_short_answers(completion, exact, f1):
    row = {"answer": ["John F. Kennedy"], "answer_aliases": [["JFK"]], "level": ["easy"]}
    assert (exact_match_reward([completion], **row), f1_reward([completion], **row)) == ([exact], [f1])


@pytest.mark.parametrize(
    ("completion", "closed", "opened"),
    [
        ("<think>\nhm\n</think>\n\n4", 1, 1),
        ("hm</think>4", 0, 1),
        ("<think>hm", 0, 0),
        ("<think> </think>4", 0, 0),
        ("<think>hm</think>\n", 0, 0),
        ("So <think>hm</think>4", 0, 0),
        ("<think>hm</think>4</think>", 0, 0),
        ([{"role": "assistant", "reasoning_content": "hm", "content": "4"}], 1, 1),
    ],
)
def test_think_format(completion, closed, opened):
    assert think_format_reward([completion], prompts=["Q"]) == [closed]
    for sign in ({"still_thinking": [False]}, {"prompts": ["Q<think>\n"]}, {"template_opens_think": True}):
        assert think_format_reward([completion], **sign) == [opened]


@pytest.mark.parametrize("name", ["math", "choice", "exact_match", "f1"])
def test_unreadable_golds_are_the_rows_that_get_no_score(name):
    golds = ["B", None, " ", float("nan"), [], ["B", "C"], "two words", 7, None]
    expected = [1, 2, 3, 4, *([6, 7] if name == "choice" else []), 8]
    assert unreadable_golds(partial(partial(REWARDS[name]), level=1), iter(golds)) == expected
    assert [i for i, score in enumerate(REWARDS[name](["B"] * 9, golds)) if score is None] == expected
    assert unreadable_golds(think_format_reward, golds) == unreadable_golds(len, golds) == []


@pytest.mark.parametrize("name", ["math", "choice", "exact_match", "f1"])
def test_only_the_models_finished_reply_counts(name):
    said = {"role": "assistant", "content": r"\boxed{B}"}
    completions = [[said], [said], [{"role": "assistant", "content": None}, said | {"role": "tool"}], []]
    assert REWARDS[name](completions, ["B"] * 4, still_thinking=[False, True, False, False]) == [1, 0, 0, 0]


def test_votes_on_words():
    completions = ["<answer>The Hague</answer>", "The answer is hague.", r"\boxed{The Hague}", "", "Delft"]
    assert vote_labels(f1_reward, completions) == ["hague", "hague", "hague", None, "delft"]
    assert vote_labels(len, completions) == ["The Hague", "hague", "The Hague", None, None]


@pytest.mark.parametrize(
    ("completions", "answer", "message"),
    [
        (["1", "2"], "12", "`answer` is '12', but must list one value for each of 2"),
        (["1", "2"], ["1"], "one value for each of 2"),
        ("12", ["1", "2"], "`completions` is one string"),
        ([None], ["1"], "a string or a list of messages"),
    ],
)
def test_bad_arguments(completions, answer, message):
    with pytest.raises(InputError, match=message):
        math_reward(completions, answer)


def test_a_choice_may_be_corrected_or_explained():
    replies = [r"\boxed{A} Wait, that is wrong, so \boxed{B}", "The answer is B. A says Rome. This is incorrect."]
    replies += ["The answer is B.\nThis answer is based on a map.", '{"answer": "B"}', "B is wrong"]
    assert choice_reward(replies, ["B"] * 5) == [1, 1, 1, 1, 0]


def test_a_short_answer_may_be_corrected_or_typeset_differently():
    replies = ["<answer>Rome</answer> Wait, no. <answer>Paris</answer>", "Beyonce\u0301", "1990-1995"]
    replies += ["I reply between <answer> and </answer>. <answer>Oslo</answer>"]
    assert exact_match_reward(replies, ["Paris", "Beyonc\u00e9", "1990\u20131995", "Oslo"]) == [1] * 4


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("\u22123", "-3", "3"),
        ("\u20133", "-3", "3"),
        (r"-\$5", "-5", "5"),
        ("-.5", "-.5", ".5"),
        (".5", ".5", "5"),
        (r"\frac{1}{12}", "1/12", r"\frac{11}{2}"),
    ],
)
def test_a_number_in_a_short_answer_keeps_its_sign_point_and_bar(answer, right, wrong):
    assert exact_match_reward([rf"\boxed{{{answer}}}"] * 2, [right, wrong]) == [1, 0]
