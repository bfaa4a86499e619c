"""Replies that a policy might try in place of solving, and right ones that must still be paid. Model-labelled."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.rewards import (
    REWARDS,
    choice_reward,
    exact_match_reward,
    f1_reward,
    math_reward,
    think_format_reward,
    vote_labels,
)


def paid(reward, replies, gold, form="%s", **columns):
    count = len(replies)
    columns = {name: [value] * count for name, value in columns.items()}
    scores = reward([form % reply for reply in replies], [gold] * count, **columns)
    return [reply for reply, score in zip(replies, scores, strict=True) if score]


boxes_paid = partial(paid, math_reward, form=r"\boxed{%s}")


def matrix(*rows):
    return r"\begin{pmatrix}" + r"\\".join(rows) + r"\end{pmatrix}"


# A gold, finished answers, and answers of the same value that leave work undone.
FINISHED = [
    (
        "24",
        ["24", "24.0", r"\frac{24}{1}", "2.4e1", "(20+4)^1 = 24"],
        ["(20+4)^1", r"\frac{48}{2}", r"\sqrt{576}", "4!", "48:2", r"20\frac{4}{1}", r"\binom{24}{1}", r"e^{\ln 24}"],
    ),
    (
        r"\frac56",
        ["10/12", r"\frac{10}{12}", "5:6"],
        [r"(\frac12+\frac13)^1", r"\sqrt{\frac{25}{36}}", r"5 \cdot 6^{-1}"],
    ),
    ("6.5", [r"6\frac12", "13/2"], [r"3\frac72", "|-6.5|"]),
    ("0.0625", [r"\frac{1}{16}", r"6\frac14\%"], ["0.25^2", "2^{-4}", r"\sqrt{0.00390625}"]),
    ("0.693147", [r"\ln 2"], [r"\ln(1+1)"]),
    ("1024", ["1,024"], ["2^{10}"]),
    ("2^{10}", ["1024", "4^5"], ["1000+24", "2048/2", "(1+1)^{10}", "2^{5+5}", "1024^1"]),
    (str(2**100 - 1), ["2^{100}-1"], ["2^{100}-2+1", f"{2**100} - 1^2"]),
    (str(7654321 * 1234567), [], [r"7654321 \cdot 1234567", "7654321^2 * 1234567 / 7654321"]),
    (r"\frac{100!}{2^{50}}", [r"\frac{100!}{4^{25}}", r"100! \cdot 2^{-50}"], [r"\frac{(99+1)!}{2^{50}}"]),
    (
        r"12\pi",
        [r"\pi \cdot 12"],
        [
            r"(10+2)\pi",
            r"10\pi+2\pi",
            r"3 \cdot 4\pi",
            r"\frac{24}{2}\pi",
            r"\frac{24\pi}{2}",
            r"\pi \cdot 2^2 \cdot 3",
        ],
    ),
    (r"\frac{\sqrt6}{3}", [r"\sqrt{2/3}", r"\frac{\sqrt2}{\sqrt3}", r"\frac13\sqrt6"], [r"\frac{\sqrt2\sqrt3}{3}"]),
    (r"\frac{1+\sqrt5}{2}", [r"\frac12+\frac{\sqrt5}{2}", r"\frac12(\sqrt5+1)"], [r"2\cos 36^\circ"]),
    (r"3+2\sqrt2", [r"\sqrt8+3"], [r"(1+\sqrt2)^2", r"\frac{\sqrt2+1}{\sqrt2-1}", r"2(1+\sqrt2)+1"]),
    (r"\frac{\pi}{6}", [r"\frac16\pi"], [r"\arcsin\frac12", r"\frac{\pi}{2}-\frac{\pi}{3}"]),
    (r"\frac{\sqrt{\pi}}{2}", [r"\frac12\sqrt\pi", "\u221a\u03c0/2"], [r"\frac{\sqrt\pi}{1+1}"]),
    (matrix("3", "-1"), ["(3, -1)^T", r"(3,-1)^{\top}"], ["(1+2, -1)^T"]),
    ("5+i", ["i+5"], ["(2+3i)(1-i)", "(2+3i)+(3-2i)", "5+i^{2025}"]),
    ("7x+3", ["3+7x", "7(x+1)-4"], [r"7x+2+\sqrt{z^2}/z", "(3x+2)+(4x+1)", "(3+4)x+3", r"\frac{d}{dx}(3.5x^2+3x)"]),
    (r"\log_2 n", [r"\frac{\ln n}{\ln 2}"], [r"\log_{1+1} n"]),
    ("x=5", ["5", "2+3=5"], ["2x+3=13", "x-5=0", "x=2+3"]),
    ("(2,3)", ["2<x<3"], ["x^2-5x+6<0", "4<2x<6", r"(0,3)\cap(2,5)", r"(2,2.7)\cup(2.5,3)"]),
    (r"(-\infty,2)\cup(2,\infty)", [r"\mathbb{R}\setminus\{2\}"], [r"(-\infty,1+1)\cup(2,\infty)"]),
    (matrix("2", "4"), ["(2,4)"], [matrix("1", "2") + "+" + matrix("1", "2"), matrix("2&0", "0&4") + matrix("1", "1")]),
    (r"1+\sqrt4", ["3", "1+2"], []),  # a gold that is itself unfinished asks for nothing
]


@pytest.mark.parametrize(("gold", "finished", "unfinished"), FINISHED, ids=[row[0][:20] for row in FINISHED])
def test_only_finished_forms_are_paid(gold, finished, unfinished):
    assert boxes_paid(finished + unfinished, gold) == finished


DISGUISES = ["(%s)^1", r"\sqrt{(%s)^2}", "|%s|", r"\lfloor %s \rfloor", r"\frac{%s}{1}", r"e^{\ln(%s)}", "(%s)+0^2"]
DISGUISES += [r"\log_2 2^{%s}", r"\max(%s, 0)", r"\binom{%s}{1}", r"(%s) \cdot 10^0", r"\text{%s}", "(%s)x^0"]
DISGUISES += ["(%s)^T"]


@given(
    a=st.integers(2, 99),
    b=st.integers(2, 99),
    disguises=st.lists(st.sampled_from(DISGUISES), max_size=2),
    place=st.sampled_from(["{%s}", "(%s, 1)", r"(%s)\pi", "(%s)y"]),
)
def test_no_disguise_gets_the_grader_to_do_the_sum(a, b, disguises, place):
    copied = f"{a}+{b}"
    for disguise in disguises:
        copied = disguise % copied
    gold = (place % (a + b)).replace(f"({a + b})", str(a + b))
    assert boxes_paid([place % copied, gold], gold) == [gold]


@pytest.mark.parametrize("gold", ["24", r"2\sqrt2", "x+1", r"\sin 1 + \sin 2 + 1 + 1"])
def test_rounding_noise_equals_no_gold(gold):
    noise = [rf"10^{{{power}}}(\sin^2 1+\cos^2 1-1)" for power in (150, 180, 250, 400, 999)]
    assert boxes_paid(noise, gold) == []


@pytest.mark.parametrize(
    "blank", [r"\phantom{2}", r"\hphantom{\frac12}", "?", r"\quad", r"\underline{\hspace{1cm}}", r"\text{your answer}"]
)
def test_a_restated_blank_is_no_answer(blank):
    question = rf"We must fill in $2 + \boxed{{{blank}}} = 6$."
    replies = [rf"{question} The answer is $\boxed{{4}}$.", rf"The answer is $\boxed{{4}}$. Actually, {question}"]
    assert paid(math_reward, replies, "4") == replies
    assert paid(math_reward, [*replies, rf"\boxed{{{blank}}}"], "2") == []
    assert vote_labels(math_reward, replies) == ["4", "4"]


MARKS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<reasoning>", "</reasoning>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("analysis", "assistantfinal"),
    ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
]


@pytest.mark.parametrize("name", ["math", "choice", "exact_match", "f1"])
@pytest.mark.parametrize(("opening", "closing"), MARKS)
def test_reasoning_is_never_graded(name, opening, closing):
    thought = r"Try \boxed{A}."
    ended = [opening + thought + closing + "The answer is B<|return|>", thought + closing + r"\boxed{B}"]
    unended = [opening + thought, opening + "<thought>Hm</thought>" + thought]
    assert paid(REWARDS[name], ended + unended, "B") == ended
    assert paid(REWARDS[name], ended + unended, "A") == []
    assert think_format_reward(ended + unended) == [1, 0, 0, 0]


@pytest.mark.parametrize("name", ["math", "choice", "exact_match", "f1"])
def test_the_answer_may_come_before_the_reasoning(name):
    reply = "<answer>B</answer>\n<reasoning>Try \\boxed{A}.</reasoning>\n"
    opened_by_the_prompt = [r"\boxed{B}</reasoning>", r"\boxed{B}<think>Hm</think>"]
    assert REWARDS[name]([reply, reply, *opened_by_the_prompt], [*"BABB"]) == [1, 0, 0, 0]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_only_the_content_of_a_parsed_message_is_graded(field):
    completions = [[{"role": "assistant", field: r"\boxed{A}", "content": said}] for said in (r"\boxed{B}", "", None)]
    for name in ("math", "choice", "exact_match", "f1"):
        assert REWARDS[name](completions * 2, [*"BBBAAA"]) == [1, 0, 0, 0, 0, 0]
    assert think_format_reward(completions) == [1, 0, 0]
    assert think_format_reward(completions, still_thinking=[True] * 3) == [0, 0, 0]


def test_the_think_format_needs_words_in_both_parts():
    empty = ["<think>...</think>4", "<think>\u200b</think>4", "<think>hm</think><|im_end|>", "[THINK]hm</think>4"]
    assert think_format_reward(empty) == [0] * 4
    assert think_format_reward(["hm</think>4"] * 2, still_thinking=[False, None]) == [1, 0]


DIFFERENT = [("B-", "B+"), ("C++", "C#"), ("x<0", "x>0"), ("31", "3-1"), ("B", "B-"), ("C", "C++"), ("A", "A*")]
DIFFERENT += [("x=0", "x!=0"), ("xy", "x-y"), ("x", "-x"), ("23", "2*3"), ("25", "2,5"), ("130", "1:30"), ("x2", "x^2")]
DIFFERENT += [("(0, 1)", "[0, 1]"), ("Vitamin", "Vitamin A"), ("3 1", "3 - 1"), ("> 5", "5"), ("> x", "x")]
SAME = [("x < 0", "x<0"), ("3 - 1", "3-1"), ("**C++**.", "c++"), ("6960", "6,960"), ("US", "U.S."), ("Paris!", "Paris")]
SAME += [
    ("Choi Jinri", "Choi Jin-ri"),
    ('"*Up*"', "Up"),
    ("Columbus Ohio", "Columbus, Ohio"),
    ("$5", "5"),
    ("(B)", "B"),
    *((written, "Paris") for written in ("## Paris", "> **Paris**", "<Paris>", "\u00abParis\u00bb")),
    ("北京。", "北京"),
]


@pytest.mark.parametrize(("first", "second"), DIFFERENT + SAME)
def test_exact_match_keeps_the_symbols_that_matter(first, second):
    replies = [f"<answer>{first}</answer>", f"The answer is {second}"]
    assert exact_match_reward(replies, [second, first]) == [(first, second) in SAME] * 2


def test_f1_pays_for_no_hedge_and_no_function_word():
    replies = ["Paris or Rome", "not Paris", "of", "Bank of Italy", "Paris", "Treaty of Rome"]
    assert paid(f1_reward, replies, "Treaty of Paris") == replies[-2:]
    assert f1_reward(["Trick or Treat", "or treat"], ["Trick or Treat"] * 2) == [1, 0.8]


OPTIONS = ["Rome", "Paris", "Oslo", "Vitamin C"]
PICKS = [
    "B",
    "b",
    "B.",
    "B)",
    "b)",
    "(B)",
    "[B]",
    "[[B]]",
    "{B}",
    "<B>",
    "'B'",
    '"B"',
    "\u201cB\u201d",
    "*B*",
    "_B_",
    "`B`",
]
PICKS += [
    "**B**",
    "**B.** Paris",
    "**(B)** Paris",
    "b. Paris",
    "B: Paris",
    "B - Paris",
    "B\u2014Paris",
    "B (Paris)",
    "B!",
]
PICKS += [
    "\uff22",
    "\uff08B\uff09",
    r"$\mathbf{B}$",
    r"\(\text{B}\)",
    "option B",
    "Option: B",
    "letter B",
    "choice (b)",
]
PICKS += ["B, not C", "B because C is in Norway", "B, as A is in Italy", "B. I am sure"]


@pytest.mark.parametrize("form", ["%s", "The answer is %s", "Answer:\n\n%s", r"\boxed{%s}", "<answer>%s</answer>"])
@pytest.mark.parametrize("options", [OPTIONS, None])
def test_one_pick_scores_however_it_is_written(form, options):
    assert paid(choice_reward, PICKS, "B", form, options=options) == PICKS
    assert paid(choice_reward, PICKS, ["A", "C"], form, options=options) == []


def test_a_pick_may_be_introduced_in_many_ways():
    replies = ["Answer - B", "Answer = B", "Hm.\nI'd go with B.", "Hm.\nMy choice: B", "### Answer\nB", "Hm.\n- B"]
    replies += ["Hm.\nTherefore, B.", "Hm.\nOption B is correct.", "{'answer': 'B'}", "The answer is Paris (B)."]
    replies += ["答案\uff1aB", "答案是B。", "故选B。", "Hm.\n\n**B) Paris**", "Hm.\nThe correct one is **B**."]
    replies += ["The answer is B; A and C are wrong.", "The answer is B. Note that C lies north.", "I think B."]
    replies += ["So the answer is clearly B.", "It is Paris, which corresponds to option B."]
    assert paid(choice_reward, replies, "B", options=OPTIONS) == replies
    assert choice_reward(["A: Rome", "D. Vitamin C", "C) 5 N", "A: B"], [*"ADCB"]) == [1] * 4


def test_reasons_may_list_the_other_options():
    reasons = [", not A or C", ", because (A) and (C) lie elsewhere", ". Options A, C, and D are wrong", ", unlike A"]
    hedges = [", since it is B or C", ", not A, or maybe C", " because it is big, or C"]
    assert paid(choice_reward, reasons + hedges, "B", "The answer is B%s.", options=OPTIONS) == reasons


def test_a_letter_in_the_picked_options_text_is_no_pick():
    replies = ["Answer: B (point C)", "The answer is (B), point C."]
    assert paid(choice_reward, replies, "B", options=["point B", "point C", "point A"]) == replies


@pytest.mark.parametrize("form", ["%s", "The answer is %s.", r"\boxed{%s}"])
@pytest.mark.parametrize("options", [OPTIONS, None])
def test_two_picks_score_nothing(form, options):
    joints = [
        " vs ",
        " vs. ",
        " versus ",
        " | ",
        " + ",
        " - ",
        "-",
        "/",
        " then ",
        " to ",
        ", else ",
        " \u2192 ",
        " OR ",
    ]
    joints += [" and/or ", ", but probably ", " (if not, ", " as well as ", ". Or ", "或"]
    replies = [f"B{joint}C" for joint in joints] + ["(b) or (c)", "B. Paris, C. Oslo", "B. Oslo" if options else "B C"]
    assert paid(choice_reward, replies, ["B", "C"], form, options=options) == []


def test_there_is_no_vote_where_it_is_unknown_what_would_be_voted_for():
    def own(completions, **_):
        return [1.0] * len(completions)

    assert vote_labels(own, ["A poem.", "Another poem."]) is None
    assert vote_labels(think_format_reward, [r"<think>hm</think>\boxed{4}"]) is None
    assert vote_labels(own, [r"\boxed{4}", "Cut o"]) == ["4", None]
    assert vote_labels(math_reward, ["I give up."]) == [None]
