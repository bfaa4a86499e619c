"""Each fault is named, with its remedy, as the trainer is built."""

import math
import subprocess
import sys

import pytest
import trl
from harness import SETTINGS, build, problems, train
from tiny_models import make_tokenizer

from trl_ext import GRPOTrainer, InputError
from trl_ext.rewards import math_reward


def chats(*contents):
    return problems(prompt=[[{"role": "system", "content": "0"}, {"role": "user", "content": c}] for c in contents])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": problems(prompt=["1", "2", "", "4"])}, "Row 2 of the training set has an empty prompt"),
        ({"dataset": problems(prompt=[None, "2", "3", "4"])}, "Row 0 of the training set has an empty prompt"),
        ({"dataset": chats("1", " \n", "3", "4")}, "Row 1 of the training set has an empty prompt"),
        ({"dataset": problems(prompt=[1, 2, 3, 4])}, "Row 0 .* neither a string nor a list of messages"),
        ({"dataset": problems(prompt=["1", "2", "3", "4" * 2048])}, "Row 3 .* 2048 tokens.* context of 2048"),
        ({"dataset": chats("1", "2" * 2044, "3", "4")}, "Row 1 .* 2050 tokens"),
        ({"eval_dataset": {"hard": problems(prompt=["1", "", "3", "4"])}}, "Row 1 of the evaluation set hard"),
        ({"dataset": problems().rename_column("prompt", "question")}, "no `prompt` column, only question, flat"),
        ({"dataset": problems().rename_column("flat", "flats")}, "needs a column `flat`.*Did you mean `flats`"),
        ({"remove_unused_columns": True}, "needs a column `flat`"),
        ({"dataset": problems().select([])}, "training set has no rows"),
        ({"dataset": problems(image=["a.png"] * 4)}, "has images"),
        ({"loss_type": "ppo"}, "`loss_type` is 'ppo', but must be one of"),
        ({"temperature": 0.0}, "`temperature` is 0.0"),
        ({"max_tokens_per_pass": 0}, "`max_tokens_per_pass` is 0"),
        ({"max_tokens_per_pass": 10, "entropy_coef": 0.1}, "cannot be combined with an entropy bonus"),
    ],
)
def test_refused_before_training(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), **options)


def test_the_math_reward_needs_its_answers(tiny):
    with pytest.raises(InputError, match="`math_reward` needs a column `answer`"):
        GRPOTrainer(tiny(), math_reward, trl.GRPOConfig("out", **SETTINGS), problems())


def test_a_tokenizer_without_a_chat_template(tiny):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(InputError, match="has no chat template"):
        build(tiny(), dataset=chats(*"1234"), processing_class=tokenizer)


def test_an_unknown_model(tmp_path):
    with pytest.raises(InputError, match=r"Cannot load the model '.*'\. Give a Hub id"):
        build(str(tmp_path / "no" / "such" / "model"))


def test_a_bad_row_late_in_a_stream(tiny, monkeypatch):
    monkeypatch.setattr("trl_ext.streams.STREAMED_ROWS_READ", 2)
    with pytest.raises(InputError, match="A row has an empty prompt"):
        train(tiny(), dataset=problems(prompt=["1", "2", "3", ""]).to_iterable_dataset())


@pytest.mark.parametrize("value", [math.inf, -math.inf, 1e30])
def test_an_overflowing_reward(tiny, value):
    with pytest.raises(InputError, match=r"`reward` returned .* for row 4 of the batch, whose prompt is '20\+300"):
        train(tiny(), score=lambda ids, flat: value if flat else 0.0)


def test_an_unsupported_trl_version():
    code = "import trl; trl.__version__ = '1.22.0'; from trl_ext import GRPOTrainer"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs TRL 1.21, but 1.22.0 is installed. Run: pip install" in result.stderr
