"""What an evaluation's folder keeps, and what a further run makes of it."""

import json
import shutil
from functools import partial
from pathlib import Path
from runpy import run_path

import pytest
from paths import FIXTURES
from unreliable import Flaky, even_length

from trl_ext import InputError, compare, evaluate
from trl_ext.cli import main
from trl_ext.evaluation.identity import identity
from trl_ext.tools import BM25Search, cached
from trl_ext.tools.crates import crate_passages

ROWS = [{"prompt": f"{n}+1=", "answer": str(n + 1)} for n in range(3)]
SMALL = {"num_samples": 2, "max_completion_length": 6, "dtype": "float32"}


def saved(folder, name="problems"):
    return [json.loads(line) for line in Path(folder, "samples", f"{name}.jsonl").read_bytes().splitlines()]


def all_text(folder):
    return "".join(path.read_text() for path in Path(folder).rglob("*") if path.is_file())


def play(model, key="k3y-0001"):
    flags = f"--model_name_or_path {model} --num_samples 3 --eval_size 6 --max_completion_length 6 --output_dir out"
    main(["eval", *flags.split(), "--env", f"{{name: 'unreliable:Flaky', api_key: {key}}}"])
    return json.loads(Path("out/results.json").read_text())["datasets"]["states"]


def test_failed_episodes_are_counted_and_played_again_after_the_outage(tiny, monkeypatch, capsys):
    monkeypatch.setattr(Flaky, "failures", failures := [])
    assert 1 > play(tiny())["metrics"]["pass@1"]["value"] == pytest.approx(1 - len(failures) / 18)
    kept, said = [record for record in saved("out", "states") if record["reward"]], capsys.readouterr().out
    Flaky.failures = None
    assert play(tiny())["metrics"]["pass@1"]["value"] == 1
    assert len(records := saved("out", "states")) == 18
    assert all(record in records for record in kept)
    assert f"{len(failures)} episodes failed" in said


def test_an_environments_key_reaches_no_file(tiny, monkeypatch):
    monkeypatch.setattr(Flaky, "failures", [])
    play(tiny())
    assert "ConnectionError" in all_text("out")
    assert "k3y" not in all_text("out")
    with pytest.raises(SystemExit, match="grader of states was") as refusal:
        play(tiny(), key="k3y-0002")
    assert "k3y" not in str(refusal.value)


@pytest.mark.parametrize("raises", [True, False])
def test_samples_outlive_a_rewards_outage_and_are_graded_later(tiny, raises):
    calls = []

    def judge(completions, completion_ids, **_):
        calls.append(completion_ids)
        if len(calls) == 2 and raises:
            raise TimeoutError
        return [None] * len(completions) if len(calls) == 2 else even_length(completions)

    run = partial(evaluate, tiny(), ROWS, batch_size=3, **SMALL)
    if raises:
        with pytest.raises(RuntimeError, match="`judge` raised TimeoutError"):
            run(reward=judge, output_dir="out")
    else:
        run(reward=judge, output_dir="out")
    assert [record["reward"] for record in saved("out")][3:] == [None] * 3
    run(reward=judge, output_dir="out")
    run(reward=even_length, output_dir="unbroken")
    assert calls[2:] == calls[1:2]
    assert saved("out") == saved("unbroken")


def test_a_reward_that_never_worked_can_be_mended(tiny):
    with pytest.raises(RuntimeError, match="raised ZeroDivisionError"):
        evaluate(tiny(), ROWS, reward=lambda **_: 1 / 0, output_dir="out", **SMALL)
    drawn = [record["completion"] for record in saved("out")]
    evaluate(tiny(), ROWS, reward=even_length, output_dir="out", **SMALL)
    assert [record["reward"] for record in saved("out")] == even_length(drawn) != []


def test_replies_with_no_marked_answer_have_no_vote(tiny):
    found = evaluate(tiny(alphabet="abc"), ROWS, reward=even_length, **SMALL).datasets["problems"]
    assert found.metrics["avg@2"].value > 0
    assert "maj@2" not in found.metrics


def test_samples_that_stopped_at_other_tokens_are_not_used(tiny):
    shutil.copytree(tiny(), "model")
    evaluate("model", ROWS, reward=even_length, output_dir="out", **SMALL)
    Path("model/generation_config.json").write_text('{"eos_token_id": [1, 5]}')
    with pytest.raises(InputError, match="model_settings was"):
        evaluate("model", ROWS, reward=even_length, output_dir="out", **SMALL)


def test_a_folder_of_the_first_release_opens_compares_and_resumes():
    """Written by trl-ext 0.1.0 on Python 3.11, with the calls below and `Flaky` in its outage."""
    shutil.copytree(FIXTURES / "evaluation_format_1", "out")
    shutil.copytree(FIXTURES / "format_1" / "checkpoint-3", "model")
    replies, env = saved("out"), {"name": "unreliable:Flaky", "api_key": "not-a-real-key"}
    again = evaluate("model", ROWS, reward=even_length, **SMALL)
    assert compare("out", again)["pass@1"].value == pytest.approx(
        again["pass@1"].value - sum(record["reward"] for record in replies) / 6
    )
    main(["eval", "--compare", "out", "out", "--output_dir", "compared"])
    with pytest.raises(InputError, match="grader of problems was"):
        evaluate("model", ROWS, reward=lambda **_: [], output_dir="out", **SMALL)

    evaluate("model", ROWS, reward=even_length, output_dir="out", **SMALL | {"num_samples": 3})
    assert (saved("out")[:6], len(saved("out"))) == (replies, 9)
    assert None in [record["reward"] for record in saved("out", "states")]
    assert evaluate("model", env=env, eval_size=4, output_dir="out", **SMALL)["pass@1"].value == 1
    assert "not-a-real-key" not in all_text("out") + all_text("compared")


def test_an_identity_follows_the_code_and_not_its_layout_or_the_version_of_python():
    def written(name, source):
        Path(name).write_text(source)
        return identity(run_path(name)["reward"])

    source = "def reward(completions, **_):\n    return [float(len(text) > 2) for text in completions]\n"
    # The same on Python 3.11, 3.14 and 3.15, whose bytecode for this differs.
    assert written("a.py", source) == "reward d2ca33794f92"
    assert written("b.py", "# moved\n" + source.replace(" > ", ">")) == written("a.py", source)
    assert written("c.py", source.replace(">", "<")) != written("a.py", source)
    first, second, third = (lambda: 1), (lambda: 2), (lambda: 1)
    assert identity(first) == identity(third) != identity(second)


def test_an_objects_identity_follows_its_settings_and_not_its_counters_or_keys():
    class Judge:
        def __init__(self, threshold, api_key="first"):
            self.threshold, self.api_key, self.calls = threshold, api_key, 0

        def __call__(self, score):
            self.calls += 1
            return score > self.threshold

    used = Judge(0.5, api_key="second")
    used(1.0)
    assert identity(Judge(0.5)) == identity(used) != identity(Judge(0.9))
    assert identity(Judge(0.5).__call__) != identity(Judge(0.9).__call__)


def test_an_identity_ignores_what_a_tool_remembers():
    search = cached(BM25Search(crate_passages()))
    unused = identity(lambda: search("crate"))
    search("crate")
    assert identity(lambda: search("crate")) == unused


def test_a_function_whose_variable_has_no_value_yet_has_an_identity():
    found = {identity(lambda: later + 1), identity(lambda: later + 2)}
    later = 0
    assert len(found) == 2
