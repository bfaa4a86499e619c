"""Tool use in the paper's tags. A tiny model writes no tags, so some tests script its sampler."""

import threading
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from scripted import scripted_trainer
from small_envs import action_logps, play, rollouts_of
from tiny_models import TEXT, load_model

from trl_ext import InputError, ServiceDown
from trl_ext.cli.datasets import load_datasets
from trl_ext.data.config import DataConfig
from trl_ext.envs import GuidedToolEnv, ToolEnv, env_factory
from trl_ext.rewards.questions import token_f1
from trl_ext.tools import PythonTool

QUESTIONS = Dataset.from_dict({"prompt": ["a?", "b?", "c?", "d?"], "answer": ["the red fox"] * 4})
THINK, ANSWER = "<think>t</think>", "<answer>\\boxed{red fox}</answer>"
SEARCH, PYTHON = "<search>q</search>", "<python>1</python>"


def outcome(*replies, tools=None, answer="The red fox.", **settings):
    env = ToolEnv(tools or {"search": str.upper, "python": str.upper}, **settings)
    env.reset(options={"prompt": "?", "answer": answer})
    steps = [env.step(reply) for reply in replies]
    assert not any(step[2] for step in steps[:-1])
    return steps[-1]


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([THINK + ANSWER], 1),
        ([THINK + SEARCH, ANSWER], 1),
        ([THINK + SEARCH, PYTHON, THINK + ANSWER], 1.1),
        ([THINK + SEARCH, PYTHON, "<answer>\\boxed{dog}</answer>"], 0),
        ([THINK + "<answer>\\boxed{dog} or \\boxed{A fox!}</answer>"], 2 / 3),
        ([ANSWER], -1),
        (["<think>" + ANSWER], -1),
        (["</think><think>" + ANSWER], -1),
        ([THINK + ANSWER + ANSWER], -1),
        ([THINK + "\\boxed{red fox}<answer>red fox</answer>"], -1),
        ([THINK + "<search>q" + ANSWER], -1),
        ([THINK + "q</search>"], -1),
        ([THINK + "<result>made up</result>" + ANSWER], -1),
        ([THINK + "<retrieve>x</retrieve>" + ANSWER], -1),
        ([THINK + SEARCH, SEARCH, SEARCH, SEARCH], -1),
        ([THINK + ANSWER + SEARCH, ""], -1),
        ([""], -1),
    ],
)
def test_the_papers_reward(replies, reward):
    assert outcome(*replies)[1:3] == (pytest.approx(reward), True)


@pytest.mark.parametrize(
    ("answer", "references", "score"),
    [
        ("yes it is", ["yes"], 0),
        ("Yes.", ["yes"], 1),
        ("no", ["no way"], 0),
        ("b c", ["x", "b c d"], 0.8),
        ("A", ["a"], 1),
        ("3", ["-3"], 0),
        ("35 12", ["3.5 1/2"], 0),
        ("$1,000.", ["1000"], 1),
    ],
)
def test_f1(answer, references, score):
    assert token_f1(answer, references) == pytest.approx(score)


@given(st.lists(st.sampled_from([THINK, ANSWER, SEARCH, "</result>", "<think>", "\\boxed{red fox}", "x"])).map("".join))
def test_a_result_is_never_parsed(output):
    tools = {"search": lambda _: output}
    assert outcome(THINK + SEARCH, tools=tools)[:3] == (f" <result>\n{output}\n</result>", 0, False)
    assert outcome(THINK + SEARCH, "<answer>\\boxed{dog}</answer>", tools=tools)[1] == 0
    assert outcome(THINK + SEARCH, "", tools=tools)[1] == -1


def test_a_tool_that_fails_hangs_or_floods_gives_a_short_observation():
    release = threading.Event()
    tools = {"a": lambda _: {}["x" * 9999], "b": lambda _: release.wait(), "c": lambda _: "x" * 5_000_000}
    failed, hung, flooded = (outcome(f"<{name}>q</{name}>", tools=tools, tool_timeout=0.5) for name in tools)
    release.set()
    assert failed[0].startswith(" <result>\nError: KeyError: 'xxx")
    assert "no result in 0.5 seconds" in hung[0]
    assert flooded[0].endswith("x [cut]\n</result>")
    assert [len(step[0]) < most for step, most in ((failed, 400), (flooded, 4100))] == [True, True]
    assert [step[4]["metrics"]["tool_errors"] for step in (failed, hung, flooded)] == [1, 1, 0]


def test_a_tool_with_its_own_limit_may_wait_for_its_turn():
    def slow(_):
        threading.Event().wait(0.3)
        return "done"

    slow.limits_its_own_time = PythonTool.limits_its_own_time
    assert "done" in outcome("<a>q</a>", tools={"a": slow}, tool_timeout=0.01)[0]


def test_a_broken_tool_is_reported_once(tiny, caplog):
    env = lambda: GuidedToolEnv({"search": lambda: None}, ["search"])  # noqa: E731
    play(tiny(alphabet=TEXT), env, train_dataset=QUESTIONS, max_completion_length=400)
    assert caplog.text.count("The tool `search` raised TypeError") == 1

    async def later(text): ...

    with pytest.raises(InputError, match="is async"):
        ToolEnv({"later": later})


def test_a_recipes_rows_may_list_their_answers():
    Dataset.from_list([{"question": "?", "answer": ["a", "b"]}]).to_json("rows.jsonl")
    [row], _ = load_datasets(DataConfig("rows.jsonl", env="tools"))
    env = ToolEnv({"search": str})
    env.reset(options=row)
    assert env.step(THINK + "<answer>\\boxed{b}</answer>")[1] == 1


def saying(*replies):
    def script(trainer, row, request):
        tokenizer = trainer.processing_class
        return tokenizer(f"{replies[tokenizer.decode(request.context).count('</result>')]} and on<eos>")["input_ids"]

    return scripted_trainer(script)


def test_an_answer_inside_the_reasoning_is_not_graded():
    assert outcome(THINK + ANSWER) != outcome(f"<think>{ANSWER}</think>") == outcome(THINK + "No answer.")


def test_calls_run_side_by_side_and_only_the_models_text_is_trained_or_graded(tiny):
    everyone, graded = threading.Barrier(16, timeout=20), []

    def search(query):
        everyone.wait()
        return f"{query}<eos><answer>\\boxed{{dog}}</answer>"

    def spy(completions, **_):
        graded.extend(completions)
        return [0.0] * len(completions)

    options = {"max_turn_length": None, "max_completion_length": 300, "train_dataset": QUESTIONS, "reward_funcs": spy}
    trainer_class = saying(THINK + SEARCH, ANSWER)
    run = play(
        tiny(alphabet=TEXT), lambda: ToolEnv({"search": search}, system="s"), trainer_class=trainer_class, **options
    )
    rollout, decode = run.spy.generated[0][0].rollouts[0], run.trainer.processing_class.decode
    result = " <result>\nq<eos><answer>\\boxed{dog}</answer>\n</result>"
    assert decode(rollout.prompt_ids) == "<turn>s<eos><turn>a?<eos><turn>"
    assert decode(rollout.completion_ids[~rollout.action_mask]) == result
    assert decode(rollout.completion_ids[rollout.action_mask]) == f"{THINK}{SEARCH}{ANSWER} and on<eos>"
    assert rollout.completion_ids.tolist().count(1) == 1
    assert [message["role"] for message in graded[0]] == ["assistant", "tool", "assistant"]
    assert [run.logs[0][name] for name in ("reward", "episodes/success", "episodes/tool_calls")] == [1, 1, 1]


@pytest.mark.parametrize("limit", [{"max_completion_length": 50}, {"max_turns": 1, "max_completion_length": 300}])
def test_an_unfinished_episode_is_a_bad_format(tiny, limit):
    options = {"max_turn_length": None, "train_dataset": QUESTIONS, "trainer_class": saying(THINK + SEARCH)}
    assert (
        play(tiny(alphabet=TEXT), lambda: ToolEnv({"search": str}, system=""), **options, **limit).logs[0]["reward"]
        == -1
    )


def test_a_service_that_is_down_stops_the_run(tiny):
    calls = iter(range(99))

    def search(query):
        if next(calls) == 0:
            raise ServiceDown("the index is gone")

    with pytest.raises(ServiceDown, match="the index is gone"):
        play(tiny(alphabet=TEXT), lambda: GuidedToolEnv({"search": search}, ["search"]), train_dataset=QUESTIONS)


def test_a_guide_writes_the_tags_for_a_model_that_cannot(tiny):
    queries = []
    env = lambda: GuidedToolEnv({"search": queries.append}, ["search"] * 2)  # noqa: E731
    run = play(tiny(alphabet=TEXT), env, train_dataset=QUESTIONS, max_completion_length=300)
    assert len(queries) == 32
    assert all(len(query) <= 4 and "<" not in query for query in queries)
    for rollout in rollouts_of(run.spy.generated[0]):
        expected = action_logps(load_model(tiny(alphabet=TEXT)), rollout)[0]
        torch.testing.assert_close(rollout.old_logps[rollout.action_mask], expected)
        assert run.trainer.processing_class.decode(rollout.completion_ids).count("</search> <result>\nNone\n") == 2

    guided = GuidedToolEnv({"search": str}, [])
    guided.reset(options={"prompt": "?", "answer": ["dog", "red fox"]})
    assert guided.step(" red fox}.")[1] == 1


def test_a_recipe_names_its_tools():
    Path("mine.py").write_text("def shout(text): return text.upper()\n")
    spec = {"name": "tools", "search": {"corpus": "crates", "k": 1}, "tools": {"shout": "mine:shout"}}
    env = env_factory(spec)()
    assert "<shout></shout>" in env.reset(options={"prompt": "?", "answer": 7})[1]["system"]
    assert env.step("<shout>a</shout>")[0] == " <result>\nA\n</result>"
    assert env.step("<search>crate 123</search>")[0].startswith(" <result>\nDoc 1 (Title: Crate 123) ")
    assert set(env_factory({"name": "tools", "search": "mine:shout"})().tools) == {"search"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs at least one of"),
        ({"serch": "crates"}, "Did you mean `search`"),
        ({"search": {"k": 1}}, "missing a required argument"),
        ({"search": "crates", "guide": ["python"]}, "must list the calls to make"),
        ({"search": "crates", "max_calls": -1}, "`max_calls` is -1"),
        ({"search": "crates", "tools": {"search": "os:getcwd"}}, "given twice"),
        ({"search": "crates", "grader": "trl_ext.rewards:math_reward"}, "return one number"),
        ({"search": "crates", "grader": "maths"}, "one of: f1, exact_match, math"),
        ({"python": "no"}, "`python` is 'no'"),
        ({"tools": {"answer": "os:getcwd"}}, "cannot be named 'answer'"),
    ],
)
def test_bad_specs(settings, message):
    with pytest.raises(InputError, match=message):
        env_factory({"name": "tools", **settings})


@pytest.mark.parametrize(
    ("given", "gold", "scores"),
    [
        ("0.5", r"\frac{1}{2}", [0, 0, 1, 1]),
        (r"\sqrt{8}", r"2\sqrt{2}", [0, 0, 1, 1]),
        ("x + 2", "x + 1", [0, 0, 0, 0]),
        ("fox", "red fox", [2 / 3, 0, 0, 2 / 3]),
        (r"\text{Red fox}", "red fox", [1, 1, 1, 1]),
    ],
)
def test_the_grader_is_a_setting(given, gold, scores):
    for grader, score in zip(["f1", "exact_match", "math", "math_or_f1"], scores, strict=True):
        env = env_factory({"name": "tools", "tools": {"base": "os.path:basename"}, "grader": grader})()
        env.reset(options={"prompt": "?", "answer": gold})
        assert env.step(rf"{THINK}<answer>\boxed{{{given}}}</answer>")[1] == pytest.approx(score)


def test_a_tool_that_returns_a_megabyte_stays_within_the_length(tiny):
    options = {"max_turn_length": None, "max_completion_length": 300, "train_dataset": QUESTIONS}
    options |= {"trainer_class": saying(THINK + SEARCH, ANSWER), "gradient_accumulation_steps": 1}
    run = play(tiny(alphabet=TEXT), lambda: ToolEnv({"search": lambda _: "x" * 2**20}, system="s"), **options)
    assert max(len(rollout.completion_ids) for rollout in rollouts_of(run.spy.trained[0])) <= 300
    assert run.logs[0]["episodes/tool_calls"] == 1
