import json
import re

import pytest
from datasets import ClassLabel, Dataset

from trl_ext import InputError
from trl_ext.data import load_problems, word_problems
from trl_ext.rewards import math_reward
from trl_ext.streams import STREAMED_ROWS_READ, rows_of

pytestmark = pytest.mark.usefixtures("data_cache")


@pytest.fixture
def write(tmp_path):
    def write(*rows, name="problems [v2].jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


def test_gsm8k_layout(write):
    [row] = load_problems(write({"question": "Q?", "answer": "So 2*9 = <<2*9=18>>18.\n#### 1,800", "id": 7}))
    prompt = [{"role": "user", "content": "Q?"}]
    assert row == {"prompt": prompt, "answer": "1,800", "trace": "So 2*9 = 18.\n#### 1,800", "id": 7}


def test_math_layout_reads_the_boxes(write, capsys):
    solutions = [r"$\boxed{1}$ and $\boxed{\left\{\frac{1}{2}\right.}$.", r"It is $\boxed 2$.", "No box."]
    loaded = load_problems(write(*({"problem": "Q", "solution": text} for text in solutions)))
    assert list(loaded["answer"]) == [r"1, \left\{\frac{1}{2}\right.", "2", None]
    assert list(loaded["trace"]) == solutions
    assert "with no answer, so never scored: 1 (first: line 3)" in capsys.readouterr().out


def test_luffy_layout(tmp_path):
    prompt = [{"role": "system", "content": "Think."}, {"role": "user", "content": "Q"}]
    targets = [[{"role": "assistant", "content": "<think>\nhm</think>4"}], None]
    rows = [{"prompt": prompt, "target": target, "reward_model": {"ground_truth": "4"}} for target in targets]
    Dataset.from_list(rows).to_parquet(tmp_path / "luffy.parquet")
    loaded = load_problems(tmp_path / "luffy.parquet")
    assert [(row["prompt"], row["answer"], row["trace"]) for row in loaded] == [
        (prompt, "4", "<think>\nhm</think>4"),
        (prompt, "4", None),
    ]


def test_answers_stay_as_written_and_no_trace_is_invented(write):
    answers = ["007", "1,3", "1/2"]
    loaded = load_problems(write(*({"problem": "Q", "answer": a} for a in answers)), system_prompt="Be brief.")
    assert list(loaded["answer"]) == answers
    assert "trace" not in loaded.column_names
    assert loaded[0]["prompt"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "Q", "answer": "1"}], "No column holds the problems.*found text, answer"),
        ([{"question": "Q", "answer": "1"}, {"question": " ", "answer": "1"}], "Line 2 of .* it is empty"),
        ([{"question": "Q", "answer": "1"}, {"answer": "1"}], "Line 2 of .* has no problem in `question`"),
        ([], "has no rows"),
    ],
)
def test_refusals(write, rows, message):
    with pytest.raises(InputError, match=message):
        load_problems(write(*rows))


def test_a_missing_file():
    with pytest.raises(InputError, match="There is no file"):
        load_problems("absent.jsonl")


@pytest.mark.parametrize(("name", "size"), [("gsm8k_train.jsonl", 7473), ("math500.jsonl", 500)])
def test_published_solutions_earn_their_own_answers(samples, name, size):
    loaded = load_problems(samples / name)
    assert len(loaded) == size
    rewards = math_reward(loaded["trace"], loaded["answer"])
    assert rewards == [1.0] * size
    assert not any("<<" in trace for trace in loaded["trace"])


def test_word_problems_are_right_seeded_and_held_out():
    train, test = word_problems(3000, seed=1), word_problems(500, split="test", seed=2)
    assert list(word_problems(20)) == list(word_problems(20)) != list(word_problems(20, seed=1))
    assert set(math_reward(train["trace"], train["answer"])) == {1.0}

    def numbers(row):
        return tuple(map(int, re.findall(r"\d+", row["prompt"][0]["content"])))

    for row in train:
        a, b = numbers(row)
        adds = re.search("added|in total", row["prompt"][0]["content"])
        assert int(row["answer"]) == (a + b if adds else a - b)
    assert len({row["prompt"][0]["content"] for row in train}) == 3000
    assert not set(map(numbers, train)) & set(map(numbers, test))


def test_rows_come_as_the_dataset_gives_them():
    rows = [{"prompt": [{"role": "user", "content": str(n)}], "label": n % 2, "note": None} for n in range(1100)]
    plain = Dataset.from_list(rows).cast_column("label", ClassLabel(names=["a", "b"]))
    some = plain.shuffle(seed=0).take(300)
    for dataset in (plain, some, some.with_format(columns=["label"]), some.with_transform(lambda b: {"x": b["label"]})):
        assert list(rows_of(dataset)) == list(dataset)
    assert list(rows_of(plain.to_iterable_dataset())) == rows[:STREAMED_ROWS_READ]
