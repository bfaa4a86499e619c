"""Reading an agent's trajectories from files."""

import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.data.trajectories import read_trajectories
from trl_ext.errors import InputError
from trl_ext.tools.trajectory import Trajectory, result_text

SEARCH = "<think>Look.</think><search>capital</search> <result>\nParis is.\n</result>"
ANSWER = r"<think>Found.</think><answer>\boxed{Paris}</answer>"
SPACED = "<think> Look. </think>\n<search> capital </search><result> Paris is. </result>\n<think>Found.</think> "
SPACED += r"<answer> \boxed{Paris} </answer><|im_end|>"
GOOD = {"question": "Where?", "trajectory": SEARCH + ANSWER}


def read(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_trajectories("rows.jsonl")


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*turns):
    return {"messages": [say("system", "Be brief."), say("user", "Where?"), *turns]}


def call(name, arguments, id=None):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in [("human", "Where?"), *turns]]}


LAYOUTS = {
    "tags": GOOD,
    "Tool-Star": {"instruction": "Use tools.", "input": "Where?", "output": SPACED},
    "Tool-Star without input": {"instruction": "Where?", "input": "", "output": SPACED},
    "ShareGPT": sharegpt(("gpt", SPACED)),
    "Search-R1": {"question": "Where?", "trajectory": SPACED.replace("result>", "information>")},
    "R1-Searcher": {
        "question": "Where?",
        "gen_text_store": " Look.\n<|begin_of_query|> capital <|end_of_query|>\n\n<|begin_of_documents|>\nParis is.\n"
        "<|end_of_documents|>\n\nFound.</think>\n\n <answer> Paris </answer>",
    },
    "ReAct": chat(
        say("assistant", "Thought: Look.\nAction: search[capital]"),
        say("user", "Observation: Paris is."),
        say("assistant", "Thought: Found.\nAction: finish[Paris]"),
    ),
    "tags in turns": chat(
        say("assistant", "<think>Look.</think><search>capital</search>"),
        say("user", "<result>\nParis is.\n</result>"),
        say("assistant", ANSWER),
    ),
    "tool calls": chat(
        say("assistant", "Look."),
        say("assistant", None, tool_calls=[call("search", '{"query": "capital", "top_k": 3}')]),
        say("tool", [{"type": "text", "text": "Paris is."}]),
        say("assistant", "Paris", reasoning_content="Found."),
    ),
    "ShareGPT calls": sharegpt(
        ("gpt", "Look."),
        ("function_call", '{"name": "search", "arguments": {"q": "capital"}}'),
        ("observation", "Paris is."),
        ("gpt", "Found.\n\n\\boxed{Paris}"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_steps(layout):
    assert read(LAYOUTS[layout]) == [Trajectory("Where?", (SEARCH, ANSWER))]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_calls_made_together(suffix):
    calls = [call("python", {"code": "1 + 1"}, "a"), call("weather", {"city": "Köln"}, "b")]
    results = [say("tool", "<answer>rain</answer>", tool_call_id="b"), say("tool", "2", tool_call_id="a")]
    row = chat(say("assistant", "Both.", tool_calls=calls), *results, say("assistant", ANSWER))
    file = Path(f"rows.{suffix}")
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file)
    else:
        file.write_text(json.dumps([row] if suffix == "json" else row), encoding="utf-8-sig")
    assert read_trajectories(file)[0].steps == (
        "<think>Both.</think><python>1 + 1</python> <result>\n2\n</result>",
        '<think></think><weather>{"city": "Köln"}</weather> <result>\n<answer>rain</answer>\n</result>',
        ANSWER,
    )


def test_lines_in_a_json_file():
    Path("rows.json").write_text(f"{json.dumps(GOOD)}\r\n\r\n" * 2)
    assert read_trajectories("rows.json") == read(GOOD) * 2


QUOTED = ["<think>a</think>", "<search>b</search>", r"<answer>\boxed{c}</answer>", "<python>", "```output", "d\n", " "]
OUTPUTS = st.one_of(
    st.lists(st.sampled_from([*QUOTED, "</result>", "e<result>"])),
    st.lists(st.sampled_from([*QUOTED, SEARCH])),
).map(lambda pieces: "".join(pieces).rstrip())


@given(calls=st.lists(st.tuples(st.sampled_from(["search", "python", "web_search"]), OUTPUTS), max_size=3))
def test_tags_in_outputs_split_no_step(calls):
    steps = (*(f"<think>t</think><{tool}>q</{tool}>{result_text(output)}" for tool, output in calls), ANSWER)
    assert read({"question": "Where?", "trajectory": "".join(steps)})[0].steps == steps


def test_fenced_code_is_a_call_except_within_a_thought():
    fenced = "Add.\n```python\n1 + 1\n```\n```output\n2\n```\n"
    called, imagined = read(
        *(chat(say("assistant", rf"{text}\boxed{{2}}")) for text in (fenced, f"<think>{fenced}</think>"))
    )
    assert called.steps[0] == "<think>Add.</think><python>1 + 1</python> <result>\n2\n</result>"
    assert imagined.steps == (rf"<think>{fenced.strip()}</think><answer>\boxed{{2}}</answer>",)


def test_rewards():
    rewards = [0, 0.5, "-1", True, "False", None, float("nan")]
    assert [t.reward for t in read(*({**GOOD, "reward": r} for r in rewards))] == [0, 0.5, -1, 1, 0, None, None]


def test_names_match_in_any_case_and_a_comment_is_no_trajectory(caplog):
    row = {"Question": "Where?", "TRAJECTORY": SEARCH + ANSWER, "Reward": 0}
    Path("rows.jsonl").write_text(f"// From the teacher\n{json.dumps(row)}\n")
    assert read_trajectories("rows.jsonl") == [Trajectory("Where?", (SEARCH, ANSWER), 0.0)]
    assert not caplog.messages


def test_a_closing_observation_is_only_a_reward():
    turns = LAYOUTS["ReAct"]["messages"]
    row = {"messages": [*turns, say("user", "Observation: Episode finished, reward = False")]}
    assert read(row) == [Trajectory("Where?", (SEARCH, ANSWER), 0.0)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([1], "not an object"),
        ({"question": "Where?", "text": ANSWER}, "`trajectory`"),
        ({"trajectory": ANSWER}, "`question`"),
        ({**GOOD, "reward": "high"}, "'high'"),
        ({**GOOD, "trajectory": SEARCH.replace("Paris is.", ANSWER)}, "without an answer"),
        ({**GOOD, "trajectory": SEARCH + "<think>So"}, "without an answer"),
        ({**GOOD, "trajectory": SEARCH.removesuffix("</result>") + ANSWER}, "never closed"),
        ({**GOOD, "trajectory": SEARCH.replace("<search>", "") + ANSWER}, "never opens"),
        ({**GOOD, "trajectory": "<search>q</search>" + ANSWER}, "no call with a result"),
        ({**GOOD, "trajectory": "<answer> </answer>"}, "empty"),
        (chat(), "no reply"),
        (chat(say("assistant", "", tool_calls=[call("search", "q")]), say("assistant", "A")), "0 result"),
        (chat(say("assistant", "", tool_calls=[call("search", "q")]), say("tool", ANSWER)), "without an answer"),
        (chat(say("assistant", "", tool_calls=[3])), "no name"),
        (chat(say("assistant", "A"), say("user", "And?"), say("assistant", "B")), "calls no tool"),
    ],
)
def test_an_unreadable_row_is_reported_and_left_out(row, cause, caplog):
    assert len(read(GOOD, row, GOOD)) == 2
    report, count = caplog.messages
    assert "line 2 of rows.jsonl" in report
    assert cause in report
    assert count.startswith("Left out 1 of the 3")


def test_broken_lines_cost_only_themselves(caplog):
    Path("rows.jsonl").write_bytes(b"\n" + b'{"question": \n"\xff"\n' * 4 + json.dumps(GOOD).encode())
    assert len(read_trajectories("rows.jsonl")) == 1
    assert re.findall(r"line (\d+)", caplog.text) == ["2", "3", "4", "5", "6"]
    assert "Left out 8 of the 9" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", "{}", "no readable trajectory .line 1"),
        ("a.json", "[\n{", "line 2"),
        ("a.parquet", "text", "Cannot read a.parquet"),
        ("a.csv", "", "save it as"),
        ("a.jsonl", None, "no file"),
    ],
)
def test_an_unusable_file(name, text, message):
    if text is not None:
        Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_trajectories(name)


@pytest.mark.parametrize(
    ("name", "marker", "tool", "rewards"),
    [
        ("search_trajectories_r1searcher", "<|begin_of_query|>", "search", {0.0, 1.0}),
        ("search_trajectories_fireact", "Action: search[", "search", {1.0}),
        ("python_trajectories_tora", "```python", "python", {None}),
    ],
)
def test_real_files(samples, name, marker, tool, rewards):
    file = samples / f"{name}.jsonl"
    trajectories = read_trajectories(file)
    with file.open(encoding="utf-8") as lines:
        assert [len(t.steps) for t in trajectories] == [line.count(marker) + 1 for line in lines]
    assert {t.reward for t in trajectories} == rewards
    for *calls, last in (t.steps for t in trajectories):
        for step in calls:
            assert re.fullmatch(rf"(?s)<think>.*</think><{tool}>.+</{tool}> <result>\n.+\n</result>", step)
        assert re.fullmatch(r"(?s)<think>.*</think><answer>.*\\boxed\{.+\}.*</answer>", last)
        assert not re.search(r"<\||```|Thought:|Action:|Observation:|reward =", "".join([*calls, last]))
