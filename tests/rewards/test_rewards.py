import json

import pytest
import trl
from datasets import Dataset
from harness import SETTINGS
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import TEXT

from trl_ext import GRPOTrainer
from trl_ext.rewards import math_reward


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (r"So $\boxed{3\sqrt{13}}$.", r"3\sqrt{13}", 1.0),
        (r"So $\boxed{3}$.", r"3\sqrt{13}", 0.0),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1.0),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}", 0.0),
        (r"\boxed{17} or \boxed{18}", "18", 0.0),
        (r"\boxed{18}, that is \boxed{18.0}", "18", 1.0),
        ("9 * 2 = 18\n#### 18", "18", 1.0),
        ("#### 1800", "1,800", 1.0),
        ("#### 18 eggs", "18", 1.0),
        ("#### 1. Add 18\nThe total is 20.", "20", 1.0),
        ("It takes 18 days.\nA: 19", "18", 0.0),
        ("<answer> $18 </answer> after 3 steps", 18, 1.0),
        ("She had 20. She now has 18 eggs. Hope that helps!", "18", 1.0),
        ("She had 18. She now has 20 eggs.", "18", 0.0),
        ("So 20 - 2 = 18.", "18", 1.0),
        ("The answer is 17 or 18.", "18", 0.0),
        (r"<think>\boxed{18}</think>It is 19.", "18", 0.0),
        (r"<think>\boxed{18}", "18", 0.0),
        ("We need to add: 11 + 2", "13", 0.0),
        ("We need to add: 11 + 2 =", "13", 0.0),
        ("We need to add: 11 + 2 =", "2", 0.0),
        ("The answer is 11 + 2.", "13", 0.0),
        ("The answer is 11 + 2 = 13.", "13", 1.0),
        ("#### 11 + 2", "13", 0.0),
        (r"\boxed{6 \times 3}", "18", 0.0),
        (r"\boxed{1.8 \times 10^{1}}", "18", 1.0),
        ("So she has 48/2", "24", 0.0),
        ("So she has 3/4 of it.", "0.75", 1.0),
        (r"So she has $\frac{1}{2}$.", "2", 0.0),
        (r"So she has $\frac{1}{2}$.", "0.5", 1.0),
        ("It falls to -5 degrees.", "-5", 1.0),
        ("She earns $1,250.50 a week.", "1250.5", 1.0),
        ("#### **18**", "18", 1.0),
        ("The answer is:\n$$\n18\n$$", "18", 1.0),
        (r"Put the answer in \boxed{}. So \boxed{18}.", "18", 1.0),
        ("The answer is 18 (9 x 2).", "18", 1.0),
        ("Final answer: 18\nStep 3 checks it.", "18", 1.0),
        ("1, 2, 3, 4, 17, 18", "18", 0.0),
        ("The answer is 18 million.", "18", 0.0),
        (r"\boxed{0.00001}", 1e-05, 1.0),
        (r"\boxed{3e4}", "2e6", 0.0),
        (r"\boxed{2} and \boxed{1}", "1, 2", 1.0),
        (r"\boxed{33}", "32 / 96 = 33%\n#### 33", 1.0),
        (r"\boxed{seat}", r"\text{east}", 0.0),
        (r"\boxed{52_6}", "52_8", 0.0),
        (r"\boxed{x^2+2xy+y^2}", "x^2 + 2xy + y^2", 1.0),
        (r"\boxed{2ab + 1}", "2ab+1", 1.0),
        (r"\boxed{3xy}", "3", 0.0),
        (r"\boxed{12 - xy}", "12", 0.0),
        (r"\boxed{2 sqrt 3}", "2", 0.0),
        (r"\boxed{3:4}", "3", 0.0),
        (r"\boxed{48/2}", "24", 0.0),
        (r"\boxed{\$20 - \$2}", "18", 0.0),
        (r"\boxed{11 + \frac{4}{2}}", "13", 0.0),
        (r"\boxed{2^{10}-1}", "1023", 0.0),
        (r"\boxed{18 \text{ million}}", "18", 0.0),
        (r"\boxed{18 \text{ eggs}}", "18", 1.0),
        (r"\boxed{2 \text{ hours } 30 \text{ minutes}}", "32", 0.0),
        (r"\boxed{\frac{0}{0}}", r"\frac{1}{2}", 0.0),
        ("Janet makes **$126** in 7 days.", "126", 1.0),
        ("Janet makes **$126** in 7 days.", "7", 0.0),
        ("**Answer:** After 3 weeks, she has 18 eggs.", "18", 1.0),
        ("So 52 * 2 = 104 games after 3 years.", "104", 1.0),
        ("The total is $1{,}250$.", "1250", 1.0),
        (r"The answer is $10\,000$.", "10000", 1.0),
        ("The answer is \u22125.", "-5", 1.0),
        ("The answer is 2 1/2 hours.", "2.5", 1.0),
        ("The answer is $2x$.", "2", 0.0),
        (r"The answer is $\log 2$.", "2", 0.0),
        ("#### 5 times", "5", 1.0),
        ("Since 2 < 3, the answer is yes.", "Yes", 1.0),
        ("Since 2 < 3, the answer is no.", "Yes", 0.0),
        ("", "18", 0.0),
        ("18", None, None),
        ("18", " ", None),
    ],
)
def test_grades(completion, gold, expected):
    as_messages = [{"role": "assistant", "content": completion}]
    as_parts = [{"role": "assistant", "content": [{"type": "text", "text": completion}]}]
    assert math_reward([completion, as_messages, as_parts], [gold] * 3, prompts=[""] * 3) == [expected] * 3


def test_reasoning_that_the_prompt_opened_must_close(tiny):
    replies = ["It is 18", "hm</think>It is 18"] * 2

    def rollout(prompts, trainer):
        ids = [trainer.processing_class(texts)["input_ids"] for texts in (prompts, replies)]
        return {"prompt_ids": ids[0], "completion_ids": ids[1], "logprobs": None}

    def mean_reward(prompt):
        config = trl.GRPOConfig("out", **SETTINGS | {"gradient_accumulation_steps": 1})
        dataset = Dataset.from_list([{"prompt": prompt, "answer": "18"}])
        trainer = GRPOTrainer(tiny(alphabet=TEXT), math_reward, config, dataset, rollout_func=rollout)
        trainer.train()
        return trainer.state.log_history[0]["reward"]

    assert (mean_reward("Q"), mean_reward("Q<think>\n")) == (1.0, 0.5)


@given(a=st.integers(-(10**9), 10**9), offset=st.integers(-2, 2), form=st.sampled_from([r"\boxed{%s}", "#### %s"]))
def test_integers(a, offset, form):
    assert math_reward([form % f"{a:,}"], [str(a + offset)]) == [float(offset == 0)]


@given(text=st.text(alphabet=r"\boxed{}$#<>/answer12^ .", max_size=40))
def test_any_text_gets_a_grade(text):
    assert math_reward([text], ["98765"]) == [0.0]


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_math500_answers_match_themselves_and_not_their_neighbours(samples):
    answers = [row["answer"] for row in read(samples / "math500.jsonl")]
    boxed = [rf"The answer is $\boxed{{{answer}}}$." for answer in answers]
    assert math_reward(boxed, answers) == [1.0] * 500
    rewards = math_reward(boxed[1:], answers[:-1])
    accepted = [(a, b) for a, b, reward in zip(answers, answers[1:], rewards, strict=False) if reward and a != b]
    assert accepted == [("5", "x=5")]


def test_agrees_with_gsm8k_labels(samples):
    rows = read(samples / "gsm8k_model_solutions.jsonl")
    pairs = [(row[model], row["ground_truth"]) for row in rows for model in row if model[0].isdigit()]
    rewards = math_reward([p["solution"] for p, _ in pairs], [truth.rpartition("A:")[2] for _, truth in pairs])
    assert sum(reward == p["is_correct"] for reward, (p, _) in zip(rewards, pairs, strict=True)) >= 0.996 * len(pairs)


def test_olympiadbench_golds_match_themselves_however_they_are_typeset(samples):
    golds = [row["final_answer"] for row in read(samples / "olympiadbench.jsonl")]
    for style in ("", r"\displaystyle "):
        assert math_reward([rf"\boxed{{{style}{gold}}}" for [gold] in golds], golds) == [1.0] * 100


def test_olympiadbench_scoring_examples(samples):
    examples = json.loads((samples / "olympiadbench_scoring_examples.json").read_text(encoding="utf-8"))
    pairs = [(row["GT"], given) for row in examples for given in row["Ans"] if "precision" not in given]
    rewards = math_reward([rf"\boxed{{{given['answer']}}}" for _, given in pairs], [gold for gold, _ in pairs])
    assert rewards == [given["equal"] for _, given in pairs]


def test_grader_cases(samples):
    if not (samples / "grader_cases.jsonl").exists():
        pytest.skip("needs grader_cases.jsonl, which is not public")
    rows = read(samples / "grader_cases.jsonl")
    rewards = math_reward([row["completion"] for row in rows], [row["gold"] for row in rows])
    assert rewards == [row["expected"] for row in rows]
