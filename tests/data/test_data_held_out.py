"""No held-out problem is trained on."""

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_ext import InputError
from trl_ext.cli.datasets import load_datasets
from trl_ext.data import load_problems
from trl_ext.data.config import DataConfig

pytestmark = pytest.mark.usefixtures("data_cache")


def save(numbers, name="a.jsonl"):
    Dataset.from_list([{"id": i, "question": f"{n} + 1?", "answer": n + 1} for i, n in enumerate(numbers)]).to_json(
        name
    )
    return name


def test_no_copy_of_a_held_out_problem_is_trained_on(caplog):
    train, held_out = load_datasets(DataConfig(save([*range(100)] * 5), eval_size=32))
    assert (len(held_out), len(set(held_out["answer"])), len(train)) == (32, 32, 68 * 5)
    assert not set(train["answer"]) & set(held_out["answer"])
    assert "Left out 128 training rows" in caplog.text


@settings(max_examples=10)
@given(size=st.integers(2, 60), data=st.data())
def test_a_file_without_repeats_is_split_as_datasets_splits_it(size, data):
    count = data.draw(st.integers(1, size - 1))
    expected = load_problems(save(range(size))).train_test_split(test_size=count, seed=0)
    train, held_out = load_datasets(DataConfig("a.jsonl", eval_size=count))
    assert (list(train), list(held_out)) == (list(expected["train"]), list(expected["test"]))


def test_training_rows_that_an_evaluation_file_holds_are_dropped(caplog):
    data = DataConfig(save(range(10)), eval_dataset_name=save(range(7, 20), "b.jsonl"), eval_size=2)
    train, held_out = load_datasets(data)
    assert (list(train["id"]), list(held_out["answer"])) == ([*range(7)], ["8", "9"])
    assert "Left out 3 training rows" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"eval_dataset_name": "a.jsonl"}, "none is left"), ({"eval_size": 3}, "only 3 distinct problems")],
)
def test_a_split_that_leaves_nothing_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_datasets(DataConfig(save([1, 2, 3] * 4), **settings))


def test_an_environments_rows_differ_by_any_column():
    Dataset.from_list([{"prompt": "Play.", "level": n % 5} for n in range(10)]).to_json("a.jsonl")
    train, held_out = load_datasets(DataConfig("a.jsonl", env="bandit", eval_size=2))
    assert sorted([*train["level"], *held_out["level"], *held_out["level"]]) == sorted([*range(5)] * 2)


@pytest.mark.parametrize("form", [Dataset.from_list, list, lambda rows: Dataset.from_list(rows).to_iterable_dataset()])
def test_datasets_from_python_are_kept_apart_whatever_their_system_prompt(form):
    from trl_ext.data.held_out import without_held_out

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a  b\n"}]
    held_out = {"chats": Dataset.from_list([{"prompt": chat}]), "texts": [{"prompt": "c"}]}
    assert list(without_held_out(form([{"prompt": p} for p in ("a b", "c", "d")]), held_out)) == [{"prompt": "d"}]
