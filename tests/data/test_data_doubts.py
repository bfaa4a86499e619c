"""Files that can be read in two ways, golds of unknown form, and limits."""

import json
import re
from fractions import Fraction
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_ext import InputError, evaluate
from trl_ext.cli import main
from trl_ext.data import load_problems
from trl_ext.data.loading import default_reward
from trl_ext.tools import BM25Search

pytestmark = pytest.mark.usefixtures("data_cache")

ASKED = [{"role": "user", "content": "Q"}]
COUNTDOWN = {"prompt": ASKED, "reward_model": {"ground_truth": {"target": 98, "numbers": [44, 19, 35]}}}
STORY = {"setup": "Tom has 3 apples.", "question": "How many?", "answer": 3}


def save(content, name="a.jsonl"):
    Path(name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    return name


def questions(problems):
    return [prompt[-1]["content"] for prompt in problems["prompt"]]


@pytest.mark.parametrize(
    "row",
    [
        COUNTDOWN,
        {"prompt": ASKED, "reward_model": {"ground_truth": '{"inputs": ["1"], "outputs": ["2"]}'}},
        {"question": "Q", "answer": [3, 5]},
        {"question": "Q", "answer": "def f(x):\n    return x"},
        {"question": "Q", "answer": "SELECT name FROM users WHERE age = 3"},
        {"question": "Q", "answer": "Light scatters in the air, and " * 4},
    ],
)
def test_no_grader_is_picked_for_a_gold_of_unknown_form(row):
    problems = load_problems(save([row]))
    with pytest.raises(InputError, match="no built-in reward"):
        default_reward("a.jsonl", problems)


def test_a_gold_of_unknown_form_is_kept_for_a_reward_of_ones_own():
    assert list(load_problems(save([COUNTDOWN]))) == [COUNTDOWN]
    assert list(load_problems(save([{"question": "Q", "answer": {"a": 1}}]))) == [
        {"prompt": ASKED, "source_answer": {"a": 1}}
    ]


@pytest.mark.parametrize("header", ["Problem,Question,Answer", "Problem,Sum,Answer"])
def test_the_numbers_of_problems_are_not_their_prompts(header):
    save(f"{header}\n1,2+2?,4\n2,3+3?,6\n3,4+4?,8\n", "a.csv")
    with pytest.raises(InputError, match="`prompt_column`"):
        load_problems("a.csv")
    assert questions(load_problems("a.csv", prompt_column=header.split(",")[1])) == ["2+2?", "3+3?", "4+4?"]


@pytest.mark.parametrize(
    "rows",
    [
        [STORY],
        [STORY | {"setup": ["Tom has 3 apples.", "He eats none."]}],
        [STORY | {"setup": "小明有三个苹果"}],
        [{"question": f"{n}+1?", "answer": n + 1} for n in range(600)] + [STORY],
        [{"question": "Simplify.", "expression": f"{n}+{n}", "answer": 2 * n} for n in range(3)],
        [{"question": "Which?", "option1": "7", "option2": "8", "answer": "B"}],
        [{"question": "Which?", "choices": "a) 7 b) 8", "answer": 8}],
        [STORY | {"setup": {"text": "Tom has 3 apples."}}],
        [{"question": "Which?", "A": "cat", "B": "dog", "answer": 1}],
        [{"question": "What is shown?", "image_path": "1.png", "answer": 1}],
    ],
)
def test_no_part_of_a_problem_is_dropped(rows):
    with pytest.raises(InputError, match=r"`prompt_template`.*`prompt_column`"):
        load_problems(save(rows))


def test_labels_and_repeats_of_the_question_raise_no_doubt():
    row = {"question": "Q", "problem": "Q", "answer": 1, "topic": "Sums of two numbers", "explanation": "It is so."}
    assert questions(load_problems(save([row]))) == ["Q"]


@pytest.mark.parametrize("column", ["question_concept", "metamap_phrases", "source_prompt", "contest", "chapter"])
def test_published_layouts_and_common_labels_raise_no_doubt(column):
    assert questions(load_problems(save([{"question": "Q", "answer": 1, column: "Some other words"}]))) == ["Q"]


def test_the_advised_template_drops_no_part():
    row = {"title": "Tom and his apples", "context": "Tom has 3.", "question": "How many?", "answer": 3}
    with pytest.raises(InputError) as stop:
        load_problems(save([row]))
    problems = load_problems("a.jsonl", prompt_template=re.search(r'as in "(.*?)"', str(stop.value))[1])
    assert questions(problems) == ["Tom and his apples Tom has 3. How many?"]


@pytest.mark.parametrize("code", ["n = 9\nmid = n // 2", "n = 9\ni = 0", "if n:\n\text = n"])
def test_a_line_of_code_is_not_damaged_latex(code):
    assert load_problems(save([{"question": "Q", "answer": code}]))[0]["answer"] == code


def test_a_template_joins_columns():
    row = STORY | {"Nums": [1, 2], "more": {"hints": ["{x}", "y"]}}
    problems = load_problems(save([row]), prompt_template=r"{setup} {question} {Nums} {more.hints} \boxed{{}}")
    assert questions(problems) == ["Tom has 3 apples. How many? [1, 2] {x}\ny \\boxed{}"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_template": r"{question} \boxed{}"}, "Double every other brace"),
        ({"prompt_template": "{question"}, "must name columns"),
        ({"prompt_template": "Solve it."}, "must name columns"),
        ({"prompt_template": "{setp}"}, "Did you mean `setup`"),
        ({"prompt_template": "{setup.part}"}, "Line 1 .* has no `setup.part`"),
        ({"prompt_template": r"{question} \boxed{answer}"}, "`answer` cannot be the prompt"),
        ({"prompt_template": "{setup}", "prompt_column": "question"}, "Remove one"),
        ({"prompt_column": "question", "answer_format": "index_from_0"}, "has no options"),
        ({"prompt_column": "question", "answer_format": "comma"}, "must be one of"),
    ],
)
def test_unusable_settings(options, message):
    with pytest.raises(InputError, match=message):
        load_problems(save([STORY]), **options)


def test_two_columns_of_answers_must_agree():
    row = {"question": "Q", "answer": "So 4.\n#### 4", "ground_truth": 4}
    assert load_problems(save([row]))[0]["answer"] == "4"
    with pytest.raises(InputError, match=r"`answer` and `ground_truth` .* `answer_column`"):
        load_problems(save([row, row | {"answer": "5"}]))


def test_a_number_may_be_an_options_text_or_its_index():
    row = {"id": 0, "question": "Q", "subject": "sums", "choices": ["1", "2", "3", "4"], "answer": 1}
    with pytest.raises(InputError, match=r"Line 1 .* `answer_format`"):
        load_problems(save([row]))
    for answer_format, letter in {"index_from_0": "B", "index_from_1": "A", "text": "A"}.items():
        assert load_problems("a.jsonl", answer_format=answer_format)[0]["answer"] == letter
    no_index = row | {"choices": ["5", "9"], "answer": 9}
    assert list(load_problems(save([row, no_index]))["answer"]) == ["A", "B"]


@pytest.mark.parametrize("golds", [["2,5"], ["1,125"], ["1.125"], ["-2,5 kg"], ["0.5", "0,25"], ["0.5", "1.234,5"]])
def test_a_comma_in_a_semicolon_table_may_be_a_decimal_mark(golds):
    save("question;answer\n" + "".join(f"Q;{gold}\n" for gold in golds), "a.csv")
    with pytest.raises(InputError, match=f"Row {len(golds) + 1} .*{golds[-1]}.*`answer_format`"):
        load_problems("a.csv")
    assert list(load_problems("a.csv", answer_format="text")["answer"]) == golds


@settings(max_examples=15)
@given(st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=8), st.integers(0, 4), st.sampled_from(["", "."]))
def test_decimal_commas_keep_their_value(numbers, places, thousands):
    golds = [f"{n / 10**places:_.{places}f}".replace(".", ",").replace("_", thousands) for n in numbers]
    save("question;answer\n" + "".join(f"Q;{gold}\n" for gold in golds), "a.csv")
    read = load_problems("a.csv", answer_format="decimal_comma")["answer"]
    assert list(map(Fraction, read)) == [Fraction(n, 10**places) for n in numbers]


@pytest.mark.parametrize("gold", [r"\tan x", r"\beta", r"x \neq 1", r"\frac12", r"\rho", r"\nu", r"#### \theta"])
def test_latex_that_json_damaged_in_a_gold_names_its_row(gold):
    save(f'{{"question": "Q", "answer": "1"}}\n{{"question": "Q", "answer": "{gold}"}}')
    with pytest.raises(InputError, match=r"Line 2 .* one backslash"):
        load_problems("a.jsonl")


def test_the_lines_of_a_program_are_no_damaged_latex():
    program = "def double(numbers):\n\treturn [2 * number for number in numbers]\ni = double([1])"
    assert load_problems(save([{"question": "Q", "answer": program}]))[0]["answer"] == program


def test_a_damaged_gold_in_another_format_is_no_answer():
    Dataset.from_dict({"question": ["P", "Q"], "answer": ["1", "\frac12"]}).to_parquet("a.parquet")
    assert list(load_problems("a.parquet")["answer"]) == ["1", None]


def test_pictures_are_refused(tiny):
    rows = [{"prompt": "1", "answer": "1", "image": None}, {"prompt": "2", "answer": "2", "image": "cat.png"}]
    for source in (save(rows), rows):
        with pytest.raises(InputError, match="has an image"):
            evaluate(tiny(), source, num_samples=1, max_completion_length=1)


def pays_by_key(completions, key, **_):
    return [float(each) for each in key]


def test_data_without_answers_runs_with_a_reward_of_ones_own(tiny, capsys):
    save([{"key": 1, "prompt": f"{n}+1"} for n in range(6)])
    save("method: grpo\nmax_steps: 1\neval_size: 2\noutput_dir: out", "r.yaml")
    shared = ["--model_name_or_path", str(tiny()), "--dataset_name", "a.jsonl", "--max_completion_length", "1"]
    train, score = ["train", "r.yaml", *shared], ["eval", *shared, "--output_dir", "scores"]
    with pytest.raises(SystemExit, match=r"`reward_funcs`.*`dataset_answer_column`"):
        main(train)
    with pytest.raises(SystemExit, match=r"`--reward`.*`--answer_column`"):
        main(score)
    main([*train, "--reward_funcs", f"{__name__}:pays_by_key"])
    assert "Held-out reward: 1 before, 1 after" in capsys.readouterr().out
    main([*score, "--reward", f"{__name__}:pays_by_key"])
    assert re.search(r"avg@8\D+100", capsys.readouterr().out)


def test_mbpp_loads_with_its_tests(samples):
    row = load_problems(samples / "mbpp.jsonl")[0]
    assert row["prompt"][0]["content"] == row["text"] + "\n\n" + "\n".join(row["test_list"])
    assert "answer" not in row


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--dataset_name a.jsonl", "`dataset_prompt_column`"),
        ("--dataset_name word_problems --eval_dataset_name a.jsonl", "`eval_dataset_prompt_column`"),
        ("--dataset_name a.jsonl --prompt_template {setp}", "`prompt_template` names `setp`"),
        ("--dataset_name a.jsonl --dataset_answer_column gold", "`dataset_answer_column` names `gold`"),
    ],
)
def test_hints_name_the_fields_of_a_recipe(tiny, flags, hint):
    save([STORY])
    save(f"model_name_or_path: {tiny()}\nmax_steps: 1\noutput_dir: out", "r.yaml")
    with pytest.raises(SystemExit, match=hint):
        main(["train", "r.yaml", *flags.split()])


@pytest.mark.parametrize("depth", [70, 200_000])
@pytest.mark.parametrize(("name", "frame"), [("a.jsonl", "%s"), ("a.json", "[%s]"), ("a.json", '{"rows": [%s]}')])
def test_deep_nesting_names_the_limit(name, frame, depth):
    save(frame % f'{{"question": "Q", "text": "a passage", "tags": {"[" * depth}1{"]" * depth}}}', name)
    for read in (load_problems, BM25Search):
        with pytest.raises(InputError, match="limit of 32 levels"):
            read(name)


@pytest.mark.parametrize(
    ("name", "frame"),
    [("a.jsonl", '{"question": "%s"}'), ("a.json", '[{"question": "%s"}]'), ("a.csv", "question,answer\n%s,1")],
)
def test_a_huge_row_names_the_limit(name, frame):
    with pytest.raises(InputError, match="limit of 50,000,000 characters"):
        load_problems(save(frame % ("x" * 50_000_001), name))
    Path(name).unlink()


def test_a_huge_prompt_is_refused_before_it_is_tokenized(tiny):
    with pytest.raises(InputError, match="limit of 5,000,000 characters"):
        evaluate(tiny(), [{"prompt": "1" * 5_000_001, "answer": "1"}])
