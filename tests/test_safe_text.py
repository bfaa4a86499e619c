"""Text from environments and tools stays text in what we print and save, and loses the credentials of its URLs."""

import logging
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from small_envs import Digits, play
from tiny_models import TEXT

from trl_ext import InputError, ServiceDown, training_states
from trl_ext.envs import GuidedToolEnv, env_factory

HOSTILE = "\x1b[2J\x1b]0;title\x07\r"


def failing(seeds):
    class Failing(Digits):
        def reset(self, *, seed=None, options=None):
            if seed in seeds:
                raise RuntimeError(f"it said {HOSTILE}")
            return super().reset(seed=seed, options=options)

    return Failing


def test_an_environments_error_is_spelled_out(tiny, caplog):
    play(tiny(), failing({0}), train_dataset=training_states(4))
    with pytest.raises(InputError) as stop:
        play(tiny(), failing(range(4)), train_dataset=training_states(4))
    for text in ("".join(caplog.messages), str(stop.value)):
        assert r"it said \x1b[2J\x1b]0;title\x07\r" in text
        assert "\x1b" not in text


def test_a_tools_error_takes_no_key_to_the_log_or_the_saved_episodes(tiny, caplog):
    def search(query):
        raise OSError("401 for url: https://me:canary@search.invalid/v1?q=tea&api_key=canary&page=2")

    rows = Dataset.from_dict({"prompt": list("abcd"), "answer": ["tea"] * 4})
    env = lambda: GuidedToolEnv({"search": search}, guide=["search"], system="")  # noqa: E731
    play(tiny(alphabet=TEXT), env, train_dataset=rows, max_completion_length=300)
    for text in (caplog.text, Path("out/episodes/train-000000.txt").read_text()):
        assert "https://***@search.invalid/v1?q=tea&api_key=***&page=2" in text
        assert "canary" not in text


def test_a_logged_traceback_is_spelled_out(caplog):
    logging.getLogger("trl_ext").warning("%s failed", HOSTILE, exc_info=RuntimeError(HOSTILE))
    assert caplog.text.count(r"\x1b[2J") == 2


def test_an_environment_without_a_name_is_not_quoted():
    with pytest.raises(InputError, match="needs a name") as stop:
        env_factory({"nmae": "bandit", "api_key": "canary"})
    assert "canary" not in str(stop.value)


@given(st.text(), st.sampled_from([InputError, ServiceDown]))
def test_any_message_is_printable_and_quoting_it_again_changes_nothing(text, error):
    message = str(error(text))
    assert message.replace("\n", "").isprintable()
    assert str(error(message)) == message
