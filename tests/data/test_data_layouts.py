"""Published layouts, and columns of the user's own."""

import json
from pathlib import Path

import pytest
from datasets import ClassLabel, Dataset

from trl_ext import (
    InputError,
)
from trl_ext.data import load_problems
from trl_ext.data.loading import default_reward
from trl_ext.rewards import choice_reward

pytestmark = pytest.mark.usefixtures("data_cache")

WORKED = r"Two and two make four, as everybody knows: \boxed{4}."
LISTED = "Q\n\nA. x\nB. y"


def say(role, content):
    return {"role": role, "content": content}


def load(*rows, **options):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_problems("rows.jsonl", **options)


ASKED = [say("user", "Q")]
CHAT = [*ASKED, say("assistant", WORKED)]
OPENR1 = {
    "problem": "Q",
    "solution": "A human's.",
    "answer": "4",
    "generations": ["wrong", "cut off", "good"],
    "correctness_math_verify": [False, True, True],
    "correctness_llama": None,
    "is_reasoning_complete": [True, False, True],
    "messages": CHAT,
}
LAYOUTS = {
    "OpenR1": (OPENR1, {"answer": "4", "trace": "good"}),
    "MetaMath": ({"query": "Q", "response": "So 4.\n#### 4\nThe answer is: 4"}, {"answer": "4"}),
    "SVAMP": ({"Body": "B.", "Question": "Q", "Equation": "2 + 2", "Answer": 4}, {"prompt": [say("user", "B. Q")]}),
    "verl, a list as text": (
        {"prompt": ASKED, "reward_model": {"ground_truth": '["4", "four"]'}},
        {"answer": "4", "answer_aliases": ["four"]},
    ),
    "OpenR1, judged": (
        OPENR1 | {"correctness_math_verify": [False] * 3, "correctness_llama": [False, True, True]},
        {"trace": "good"},
    ),
    "DeepMath": (
        {"question": "Q", "final_answer": "Yes", "r1_solution_1": "Hm.</think>Yes", "r1_solution_2": "Other."},
        {"answer": "Yes", "trace": "<think>\nHm.</think>Yes", "r1_solution_2": "Other."},
    ),
    "TRL's DeepMath": ({"prompt": ASKED, "solution": "$x + 1$"}, {"answer": "$x + 1$", "trace": None}),
    "Search-R1": (
        {"prompt": ASKED, "reward_model": {"ground_truth": {"target": ["Paris", "City of Light"]}}},
        {"answer": "Paris", "answer_aliases": ["City of Light"]},
    ),
    "MuSiQue": ({"question": "Q", "answer": "a", "answer_aliases": ["b"]}, {"answer": "a", "answer_aliases": ["b"]}),
    "OlympiadBench": (
        {"question": "Q", "solution": [WORKED, "Another."], "final_answer": ["$1$", "3"], "is_multiple_answer": True},
        {"answer": "$1$, 3", "answer_aliases": None, "trace": WORKED},
    ),
    "OlympiadBench, with context": (
        {"context": "C", "question": "Q", "final_answer": ["1"], "is_multiple_answer": False},
        {"prompt": [say("user", "C\n\nQ")]},
    ),
    "Minerva": ({"problem": "Q", "solution": r"\boxed{3}, \boxed{4.5e33}", "type": "", "idx": 0}, {"answer": "4.5e33"}),
    "R1": (
        {"problem": "Q", "gtruth_answer": "4", "message_thinking": "Hm.\n", "message_content": WORKED},
        {"answer": "4", "trace": f"<think>\nHm.\n</think>\n\n{WORKED}"},
    ),
    "a chat": ({"messages": CHAT}, {"answer": "4", "trace": WORKED}),
    "a prompt that ends in its solution": ({"prompt": CHAT, "answer": 4}, {"answer": "4", "trace": WORKED}),
    "a prefill": ({"prompt": [*ASKED, say("assistant", "<think>")], "answer": 4}, {"trace": None}),
    "an agent's chat": (
        {"messages": [*ASKED, say("assistant", "Hm."), say("user", "Observation: 4"), CHAT[1]], "answer": 4},
        {"answer": "4", "trace": None},
    ),
    "worked examples": ({"prompt": [*CHAT, *ASKED], "answer": 5}, {"prompt": [*CHAT, *ASKED]}),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": WORKED}], "system": "S"},
        {"prompt": [say("system", "S"), *ASKED], "answer": "4"},
    ),
    "Alpaca": (
        {"instruction": "Solve.", "input": "Q", "output": WORKED},
        {"prompt": [say("user", "Solve.\n\nQ")], "answer": "4", "trace": WORKED},
    ),
    "numbers named a and b": ({"question": "Q", "a": 1, "b": 2, "answer": 3}, {"answer": "3", "options": None}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(name):
    row, expected = LAYOUTS[name]
    expected = {"prompt": ASKED} | expected
    [problem] = load(row)
    assert {column: problem.get(column) for column in expected} == expected


def test_a_row_with_no_verified_generation_stays_without_a_trace(capsys):
    loaded = load(OPENR1, OPENR1 | {"correctness_math_verify": [False, True, False]})
    assert list(loaded["trace"]) == ["good", None]
    assert "Left out traces that are not verified and complete: 1 (first: line 2)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row",
    [
        {"options": ["x", "y"], "answer": "B", "answer_index": 1},
        {"options": ["A) x", "B) y"], "answer": "(b)"},
        {"options": {"A": "x", "B": "y"}, "answer": "B. y"},
        {"choices": ["x", "y"], "answer": "y"},
        {"choices": ["x", "y"], "answer_index": 1},
        {"choices": ["x", "y"], "answer": 1, "subject": "MMLU's"},
        {"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"A": "x", "B": "y", "C": None, "answer": "B"},
        {"option_a": "x", "option_b": "y", "answer": "B"},
        {"option_a": "x", "option_b": "y", "answer": "y"},
        {"A": "x", "B": "y", "answer": "(B)"},
        {"A": "x", "B": "y", "answer": "B. y"},
        {"A": "x", "B": "y", "answer": "y"},
        {"A": "x", "B": "y", "answer_index": 1},
        {"question": LISTED, "options": ["x", "y"], "answer": "B"},
    ],
)
def test_multiple_choice(row):
    loaded = load({"question": "Q"} | row)
    assert [loaded[0][name] for name in ("prompt", "answer", "options")] == [[say("user", LISTED)], "B", ["x", "y"]]
    assert default_reward("rows.jsonl", loaded) == "choice"


def test_lettered_columns_of_numbers_are_options_only_among_others():
    greatest = {"question": "Q", "a": 1, "b": 2, "answer": 2}
    assert list(load(greatest)["answer"]) == ["2"]
    assert list(load(greatest, {"question": "Q", "a": "x", "b": "y", "answer": "x"})["answer"]) == ["B", "A"]


def test_each_acceptable_option_is_rewarded():
    [row] = load({"question": "Q", "A": "x", "B": "y", "C": "z", "answers": ["A", "C"]})
    assert choice_reward(["A", "B", "C"], **{name: [value] * 3 for name, value in row.items()}) == [1, 0, 1]


def test_a_class_label_is_its_name():
    rows = Dataset.from_list([{"question": "Q", "choices": ["1", "0"], "answer": 1}])
    rows.cast_column("answer", ClassLabel(names=["A", "B"])).to_parquet("mmlu.parquet")
    assert load_problems("mmlu.parquet")[0]["answer"] == "B"


def test_named_columns():
    row = {"Task": "Q", "meta": {"gold": "4"}, "why": WORKED, "prompt": "other", "answer": "wrong"}
    [problem] = load(row, prompt_column="task", answer_column="meta.gold", trace_column="why")
    others = {"meta": {"gold": "4"}, "why": WORKED, "source_prompt": "other", "source_answer": "wrong"}
    assert problem == {"prompt": ASKED, "answer": "4", "trace": WORKED} | others


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"question": "Q", "gold": 1}], {"answer_column": "glod"}, "are question, gold. Did you mean `gold`"),
        ([{"question": "Q", "answer": 1, "t": None}], {"trace_column": "t"}, "No row .* worked solution in `t`"),
        ([{"q": "Q"}], {"prompt_column": "q", "answer_column": "q"}, "cannot be the prompt"),
        ([{"question": "Q", "answer": {"a": 1}}], {"answer_column": "answer"}, "No row .* or a part of one"),
        ([{"question": f"Q {WORKED}", "solution": WORKED}], {}, "Line 1 .* worked solution within its prompt"),
        ([{"messages": [*CHAT, say("user", "Sure?"), CHAT[1]]}], {}, "Line 1 .* several questions"),
        ([{"prompt": json.dumps(CHAT)[:-3], "answer": 4}], {}, "Line 1 .* no readable list"),
        ([{"prompt": [say("user", [{"type": "image"}])], "answer": 4}], {}, "Line 1 .* text only"),
        ([{"prompt": "Solve.", "question": q, "answer": 1} for q in "PQ"], {}, "text in `question` .* `prompt_column`"),
        ([{"question": "Q", "options": ["x", "y"], "answer": 1}], {}, "Line 1 .* `answer_format`"),
        ([{"question": "Q", "options": ["x", "y"], "answer": "C"}], {}, "one of its 2 options"),
        ([{"question": "Q", "option_a": "x", "option_b": "y", "answer": 1}], {}, "Line 1 .* `answer_format`"),
        ([{"question": "Q", "options": "x or y", "answer": "B"}], {}, "options as one text"),
        ([{"question": "Q", "answer": 1}], {"split": "test"}, "has no splits"),
    ],
)
def test_refusals(rows, options, message):
    with pytest.raises(InputError, match=message):
        load(*rows, **options)


def test_columns_named_as_reward_arguments_do_not_break_training(tiny):
    from trl import GRPOConfig

    from trl_ext import GRPOTrainer

    names = ["prompts", "completions", "completion", "completion_ids", "trainer_state", "still_thinking", "messages"]
    problems = load(*[{"question": "1", "answer": 2, "level": 3} | dict.fromkeys(names, "mine")] * 2)
    seen = {}

    def reward(prompts, completions, **columns):
        seen.update(columns)
        return [0.0, 1.0]

    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 2, "max_steps": 1}
    GRPOTrainer(tiny(), reward, GRPOConfig("out", use_cpu=True, bf16=False, report_to=[], **sizes), problems).train()
    assert [seen[f"source_{name}"] for name in names] == [["mine"] * 2] * len(names)
    assert seen["level"] == [3, 3]


@pytest.mark.parametrize(
    ("name", "size", "traces", "answer", "reward"),
    [
        ("gsm8k_test.jsonl", 1319, True, "18", "math"),
        ("gsm8k_model_solutions.jsonl", 1319, True, "18", "math"),
        ("math500_verl.parquet", 500, False, r"\left( 3, \frac{\pi}{2} \right)", "math"),
        ("olympiadbench.jsonl", 100, True, "2", "math"),
        ("deepmath_subset.jsonl", 985, False, "112567", "math"),
        ("r1_traces_math.json", 5, True, "0", "math"),
        ("r1_8b_traces_math.json", 5, True, "0", "math"),
        ("r1_traces_olympiad.json", 4, True, "D", "math"),
        ("hotpotqa_train.json", 40, False, "a spirit", "exact_match"),
        ("musique_train.json", 20, False, "G. Stanley Hall", "exact_match"),
        ("search_trajectories_r1searcher.jsonl", 40, False, "comic", "exact_match"),
        ("search_trajectories_fireact.jsonl", 150, False, "Badr Hari", "exact_match"),
        ("python_trajectories_tora.jsonl", 30, True, "2", "math"),
    ],
)
def test_public_files_load_with_no_options(samples, name, size, traces, answer, reward):
    loaded = load_problems(samples / name)
    columns = loaded[:]
    assert (len(loaded), columns["answer"][0], default_reward(samples / name, loaded)) == (size, answer, reward)
    assert all(columns["answer"])
    assert all(columns.get("trace", [None])) == traces
    assert all(prompt[-1]["role"] == "user" for prompt in columns["prompt"])
    assert not any(message["role"] == "assistant" for prompt in columns["prompt"] for message in prompt)


@pytest.mark.parametrize(
    ("answer", "reward"), [(["x+1"], "math"), ("18 dollars", "math"), (["Paris", "Lutetia"], "exact_match")]
)
def test_the_default_reward_goes_by_what_the_answers_say(answer, reward):
    assert default_reward("rows.jsonl", load({"question": "Q", "answer": answer})) == reward


def test_numina_marks_for_no_answer_are_not_golds():
    rows = [{"problem": "Q", "question_type": "any", "answer": answer} for answer in ("proof", "notfound", "4")]
    assert list(load(*rows)["answer"]) == [None, None, "4"]


def test_latex_that_json_damaged_in_a_question_is_counted(capsys):
    load({"question": "Q", "answer": r"\frac12"}, {"question": "Is it \frac12?", "answer": "1"})
    assert r"damaged LaTeX, since JSON needs \\frac for \frac: 1 (first: line 2)" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["olympiadbench.jsonl", "math500.jsonl"])
def test_no_evaluation_prompt_holds_its_solution(samples, data_cache, name):
    rows = map(json.loads, (samples / name).read_text(encoding="utf-8").splitlines())
    for row, problem in zip(rows, load_problems(samples / name, held_out=True), strict=True):
        prompt = problem["prompt"][-1]["content"]
        assert row.get("question", row.get("problem")).strip() in prompt
        solutions = row["solution"] if isinstance(row["solution"], list) else [row["solution"]]
        assert not any(solution.strip() in prompt for solution in solutions)
