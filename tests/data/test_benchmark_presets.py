"""`load_dataset` reads a local folder in place of the Hub dataset of its name, so each preset runs whole."""

import json
from pathlib import Path

import pytest
from paths import ROOT
from published_datasets import ASKED, CHOICE, PUBLISHED, SOLVED, publish

from trl_ext import InputError
from trl_ext.cli.datasets import load_datasets
from trl_ext.data import BENCHMARKS, load_held_out, load_problems
from trl_ext.data.config import DataConfig
from trl_ext.data.loading import default_reward

pytestmark = pytest.mark.usefixtures("data_cache")

# The Hub name, configuration, splits (the reported one last) and a row, as public loaders read them.


def question(problems):
    return problems[0]["prompt"][-1]["content"]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_preset_evaluates_on_its_test_set_and_never_trains_on_it(name):
    publish(name)
    splits, row = PUBLISHED[name][2:]
    held_out = load_held_out(name)
    found = (
        question(held_out),
        held_out[0]["answer"],
        held_out[0].get("answer_aliases"),
        default_reward(name, held_out),
    )
    if row is CHOICE:
        assert found == ("test\n\nA. 3\nB. 4", "B", None, "choice")
    else:
        assert found == (splits[-1], "4", *((["four"], "exact_match") if row is ASKED else (None, "math")))
    if "train" in splits[:-1]:
        assert question(load_problems(name)) == "train"
    else:
        with pytest.raises(InputError, match="only a test set"):
            load_problems(name)


def test_a_test_set_whose_split_is_named_train(caplog):
    publish("aime24")
    assert question(load_problems("aime24", split="train")) == question(load_held_out("HuggingFaceH4/aime_2024"))
    assert not caplog.messages
    load_problems("HuggingFaceH4/aime_2024")
    assert "is a test set" in caplog.text


def test_evaluation_never_falls_back_on_a_training_split():
    Path("mine").mkdir()
    Path("mine/train.jsonl").write_text(json.dumps(SOLVED))
    with pytest.raises(InputError, match='Unknown split "test"'):
        load_held_out("mine")


def test_recipes_take_presets():
    publish("gsm8k")
    publish("hotpotqa")
    assert list(map(question, load_datasets(DataConfig("gsm8k", eval_dataset_name="hotpotqa")))) == ["train", "dev"]
    with pytest.raises(InputError, match="only a test set"):
        load_datasets(DataConfig("aime24"))


def test_recipes_name_columns():
    Path("a.csv").write_text("task,gold,why,other\nQ,1,Because.,2\n")
    Path("b.csv").write_text("task,other\nP,2\n")
    columns = {"dataset_prompt_column": "task", "dataset_answer_column": "gold", "dataset_trace_column": "why"}
    others = {"eval_dataset_prompt_column": "task", "eval_dataset_answer_column": "other"}
    [trained], [held_out] = load_datasets(DataConfig("a.csv", eval_dataset_name="b.csv", **columns, **others))
    assert (trained["answer"], trained["trace"], held_out["answer"]) == ("1", "Because.", "2")
    for data, message in [
        (DataConfig("word_problems", **columns), "Remove `dataset_prompt_column`"),
        (DataConfig("a.csv", env="bandit", **columns), "Remove `dataset_prompt_column`"),
        (DataConfig("a.csv", **others), "needs `eval_dataset_name`"),
    ]:
        with pytest.raises(InputError, match=message):
            load_datasets(data)


def test_the_manual_lists_each_preset():
    page = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    for name, benchmark in BENCHMARKS.items():
        assert f"| `{name}` | `{benchmark.hub_name}`" in page
