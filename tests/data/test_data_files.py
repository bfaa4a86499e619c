"""Files as people save them."""

import csv
import io
import json
import os
from pathlib import Path

import pyarrow
import pytest
from datasets import Dataset
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trl_ext import InputError, row_files
from trl_ext.data import load_problems, store
from trl_ext.row_files import file_rows

pytestmark = pytest.mark.usefixtures("data_cache")

ANSWERS = ["007", "1,3", "1/2", "1.50", "NA", "None", "true", "2024-01-02", "1" * 30, "1e5", "nan"]
ROWS = [["question", "answer", "topic"], *([f'Q{n}; "x²",\nor not?', a, "sums"] for n, a in enumerate(ANSWERS))]
CLEAN = [{"prompt": [{"role": "user", "content": q}], "answer": a, "topic": t} for q, a, t in ROWS[1:]]
OBJECTS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def table(rows=ROWS, **style):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **style).writerows(rows)
    return text.getvalue()


def load(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_problems(name, **options)


SAVED = {
    "plain.csv": table(),
    "windows.CSV": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "bars.csv": table(delimiter="|"),
    "blanks.csv": "\n" + table([*ROWS[:3], [], ["", "", ""], [" "], *ROWS[3:], []]),
    "case.csv": table([["Question ", "ANSWER", "Topic"], *ROWS[1:]]),
    "title.csv": table([["Question", "bank, 2024"], [], *ROWS]),
    "spaces.csv": "".join(", ".join(table([[cell]]).rstrip("\n") for cell in row) + "\n" for row in ROWS),
    "trailing.csv": table([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "joined.csv": table(ROWS[:3]) + table([ROWS[0], *ROWS[3:]]),
    "fenced.csv": f"```csv\n{table()}```\n",
    "windows.jsonl": "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
    "mac.jsonl": LINES.replace("\n", "\r"),
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES.splitlines()),
    "unicode.json": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "case.jsonl": LINES.replace('"question"', '"Question"', 2).replace('"answer"', '"ANSWER"', 3),
    "title.jsonl": "# Problems\n" + LINES,
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "powershell.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "lines.json": LINES,
    "list.json": "\ufeff" + json.dumps(OBJECTS, indent=2).replace("\n", "\r\n"),
    "list.jsonl": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"version": 2, "data": OBJECTS}),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(OBJECTS)} for name in ROWS[0]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_clean_result(name):
    assert list(load(name, SAVED[name])) == CLEAN


@pytest.mark.parametrize(("name", "frame", "between"), [("a.jsonl", "{}", "\n"), ("a.json", "[{}]", ",")])
def test_json_numbers_stay_as_written_however_far_down(name, frame, between):
    written = ["7"] * 1100 + ["1.50", "1" * 30, "true", "1e5", "27.0", "-0.10", '"007"']
    lines = between.join(f'{{"question": "Q", "answer": {text}, "id": {text}}}' for text in written)
    loaded = load(name, frame.format(lines))[:]
    assert loaded["answer"] == loaded["id"] == [text.strip('"') for text in written]


def test_columns_that_begin_far_down_are_kept():
    first, late = {"question": "Q", "answer": 1, "n": 1}, {"trace": "So 1.", "n": 0.5, "tags": ["a"]}
    loaded = load("a.json", json.dumps([first] * 1100 + [first | late]))
    assert [[loaded[row][name] for name in late] for row in (0, -1)] == [[None, 1, None], list(late.values())]


def test_objects_with_ever_new_keys_do_not_widen_every_row():
    loaded = load("a.json", json.dumps([{"question": "Q", "answer": 1, "by": {f"k{n}": n}} for n in range(900)]))
    assert loaded[899]["by"] == {"k899": 899}


CELLS = st.text(st.sampled_from('ab1,;|"\t\n é\\'), min_size=1, max_size=8).filter(lambda text: text.strip())


@settings(max_examples=25)
@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), separator=st.sampled_from(",;\t|"))
def test_any_cells_come_back(rows, separator):
    Path("a.csv").write_text(table([("question", "answer"), *rows], delimiter=separator), encoding="utf-8")
    assert [tuple(row.values.values()) for row in file_rows(Path("a.csv"), {"question", "answer"})] == rows


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from([0.5, "", "ab", '"],\n', "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner, max_size=2),
    max_leaves=5,
)


@given(values=st.lists(VALUES, max_size=5), chunk=st.integers(4, 40), indent=st.sampled_from([None, 1]))
def test_a_list_is_read_the_same_in_chunks_of_any_size(values, chunk, indent):
    rows = [{"v": value} for value in values]
    Path("a.json").write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_files, "_CHUNK", chunk)
        assert [row.values for row in file_rows(Path("a.json"), ())] == rows


def without_nulls(value):
    """Arrow gives each object the keys of the others."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@given(values=st.lists(VALUES, max_size=4), batch=st.integers(1, 4))
@example(values=[[None, None]], batch=1)
def test_other_columns_keep_values_of_any_shape(values, batch):
    values = [*values, ["a list"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_BATCH", batch)
        dataset, _ = store.stored((values, batch), lambda: ({"v": value} for value in values), str)
    assert without_nulls([row["v"] for row in dataset]) == without_nulls(values)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nQ,1\nQ,1,3\n", r"row 3 of a.csv: it has more cells .*\(question, answer\)"),
        ("a.csv", "question,answer,note\nQ,1,\nQ,1,3,\n", "row 3 of a.csv: it has more cells"),
        ("a.csv", "question,answer\nQ,1\nQ" + ",1" * 20, "row 3 of a.csv: it has more cells"),
        ("a.csv", 'Title\nquestion,answer\n"Q,1\n"Q",2\n', "line 3 has a quote"),
        ("a.csv", 'question,answer\nQ,1\nQ,"2\nQ,3\n', "line 3 has a quote"),
        ("a.csv", "question,answer,Answer\nQ,1,2\n", "line 1 names the column `answer` twice"),
        ("a.csv", "question,answer\nQ,1\n,2\n", "Row 3 of a.csv has no problem.*columns are question, answer"),
        ("a.csv", "What is 1+1?,2\nAnd 2+2?,4\n", "No column holds the problems.*`prompt_column`"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", "question,answer\nTom has 2.\nHow many?,2\n", "row 2 of a.csv: it has fewer cells"),
        ("a.csv", "question,answer\né,1\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"question": "Q", "answer": 1}\n\n{"question": "Q', "line 3 of a.jsonl: bad JSON"),
        ("a.jsonl", '{"question": "Q", "answer": 1}\n"Q"', "line 2 of a.jsonl: it is not an object"),
        ("a.jsonl", '{"question": "Q", "answer": 1, "Answer": 2}', "Line 1 .* both `answer` and `Answer`"),
        ("a.jsonl", '{"question": "Q\\ud83d", "answer": 1}', "Line 1 .* half of a Unicode character"),
        ("a.json", '[\n{"question": "Q", "answer": 1}\n{}]', "bad JSON in line 3"),
        ("a.json", '[\n{"question": "Q", "answer": 1},\n', "bad JSON in line 3"),
        ("a.json", '[{"question": "Q", "answer": 1}]\n[{}]', "more follows the list"),
        ("a.json", '{"train": [{}], "test": [{}]}', r"several lists of rows \(train, test\)"),
        ("a.jsonl", '[{"question": "Q", "answer": "é"}]'.encode("cp1252"), "not UTF-8"),
        ("a.parquet", "text", "Cannot read a.parquet"),
        ("a.xlsx", "text", "save it as one of"),
    ],
)
def test_ambiguous_files_name_the_cause_and_the_place(name, content, message):
    with pytest.raises(InputError, match=message):
        load(name, content)


def test_one_line_accounts_for_every_row(capsys, monkeypatch):
    text = "My sums\nquestion,answer,a\x1b[2Jb\nQ,1,x\nQ,,x\nquestion,answer,a\x1b[2Jb\nQ,3\n"
    line = (
        "a.csv: 3 problems; prompts from `question`; answers from `answer`; with no answer, so never scored: 1 (first: "
        "row 4); also kept: a\\x1b[2jb. Left out lines above the "
        "header: 1 (first: line 1); code fences and repeats of the header: 1 (first: row 5).\n"
    )
    for rank, printed in [("0", line), ("1", ""), ("0", line)]:
        monkeypatch.setenv("RANK", rank)
        load("a.csv", text)
        assert capsys.readouterr() == (printed, "")
    with pytest.raises(InputError, match=r"found \\x1b\[2J\."):
        load("a.jsonl", '{"\\u001b[2J": 1}')


def test_an_edit_or_another_option_is_never_answered_from_the_cache():
    assert load("a.csv", "question,answer,b\nQ,1,3\n")[0]["answer"] == "1"
    before = os.stat("a.csv")
    Path("a.csv").write_text("question,answer,b\nQ,2,3\n")
    os.utime("a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_problems("a.csv")[0]["answer"] == "2"
    assert load_problems("a.csv", answer_column="b")[0]["answer"] == "3"
    assert len(load_problems("a.csv", system_prompt="Be brief.")[0]["prompt"]) == 2


def test_rows_stay_on_disk():
    before = pyarrow.total_allocated_bytes()
    loaded = load("a.csv", "question,answer\n" + f"{'Q' * 200_000},1\n" * 5)
    assert pyarrow.total_allocated_bytes() - before < 100_000 < loaded.data.nbytes


def test_lists_and_messages_survive_a_table():
    prompt = [{"role": "user", "content": "It's a 'b' \"c\"?"}, {"role": "assistant", "content": "So B."}]
    row = {"prompt": prompt, "options": ["x y", "it's", "z"], "reward_model": {"ground_truth": "B"}}
    Dataset.from_list([row]).to_csv("a.csv")
    [problem] = load_problems("a.csv")
    assert problem["prompt"] == [{"role": "user", "content": "It's a 'b' \"c\"?\n\nA. x y\nB. it's\nC. z"}]
    assert (problem["answer"], problem["trace"]) == ("B", "So B.")


def test_a_loaded_dataset_can_be_saved_and_loaded_again():
    rows = [{"question": "Q", "choices": ["x", "y"], "answer": "y", "facts": [["title", 3]]}]
    loaded = load("a.json", json.dumps(rows))
    loaded.to_parquet("b.parquet")
    assert list(load_problems("b.parquet")) == list(loaded)
    assert loaded[0]["facts"] == [["title", 3]]
