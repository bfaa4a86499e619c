"""From a benchmark's name, a Hub name or a file to a dataset that the trainer takes."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from datasets import Dataset

from trl_ext.data.benchmarks import BENCHMARKS, Reward
from trl_ext.data.cells import listed
from trl_ext.data.layouts import MULTI_HOP, Columns
from trl_ext.data.problems import ProblemReader, readable
from trl_ext.data.sources import benchmark_of, open_source
from trl_ext.data.store import stored
from trl_ext.errors import InputError, printable
from trl_ext.rewards.rows import acceptable

_WORDS = re.compile(r"(?![\d.,]+ [a-z]+\Z)(?=.*[^\W\d_]{3})[^\\$^=]+")  # but not "18 dollars"
_PLAIN_WORD = re.compile(r"\\text\w*\{[^{}]*\}|\\\w+(?:\{[a-z]+\})?|([^\W\d_]{3,})")
_STRUCTURE = re.compile(r"""["']\s*:|\[\s*["']|\n.*\S|://""")  # JSON, code or an address
_MOST_WORDS = 15


def load_problems(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    config: str | None = None,
    system_prompt: str | None = None,
    prompt_column: str | None = None,
    prompt_template: str | None = None,
    answer_column: str | None = None,
    answer_format: str | None = None,
    trace_column: str | None = None,
    held_out: bool = False,
) -> Dataset:
    """A dataset with `prompt` (messages) and, where the source has them, `answer`, `trace` and `answer_aliases`.

    Args:
        source: A name in `BENCHMARKS`, a Hub name, or a JSONL, JSON, Parquet or CSV file. Its other columns are kept.
        split: By default the training split.
        config: The configuration of a Hub dataset, such as `"main"` for `openai/gsm8k`.
        system_prompt: Opens each prompt, in place of any system message that it has.
        prompt_column, answer_column, trace_column: For a layout that the loader does not know.
        prompt_template: Builds the user's message from columns, as in `"{passage} {question}"`.
        answer_format: How to read answers that are numbers: `text`, `decimal_comma`, `index_from_0` or `index_from_1`.
        held_out: Makes the evaluation split the default.
    """
    if prompt_column and prompt_template:
        raise InputError("`prompt_column` and `prompt_template` both give the problem. Remove one of them.")
    if benchmark := BENCHMARKS.get(os.fspath(source)):
        prompt_column = prompt_column or benchmark.prompt_column
        answer_column = answer_column or benchmark.answer_column
    named = Columns(prompt_column, answer_column, trace_column, prompt_template, answer_format)
    opened = open_source(source, split, config, held_out)
    reader = ProblemReader(opened.label, named, system_prompt)
    key = (opened.label, opened.version, named, system_prompt)
    problems, summary = stored(key, lambda: reader.read(opened.rows(named.known_names())), reader.summary)
    _say(summary)
    return problems


def load_held_out(source: str | os.PathLike[str], **options: Any) -> Dataset:
    """As `load_problems`, but by default the split that results are reported on."""
    return load_problems(source, held_out=True, **options)


def load_rows(source: str, *, split: str | None = None, config: str | None = None, held_out: bool = False) -> Dataset:
    """The rows as they are, for an environment that reads its own columns."""
    skipped: set[str] = set()

    def rows() -> Iterator[dict[str, Any]]:
        each = readable(opened.rows(()), opened.label, lambda _, place: skipped.add(place))
        return (row.values for row in each)

    opened = open_source(source, split, config, held_out)
    dataset, left_out = stored((opened.label, opened.version), rows, lambda: listed(sorted(skipped)))
    _say(f"{opened.label}: {len(dataset):,} rows, read as they are. Left out {left_out or 'nothing'}.")
    return dataset


def default_reward(source: str | os.PathLike[str], problems: Dataset) -> Reward:
    """The kind of grading that suits what `load_problems` gave for `source`. Its errors name a recipe's fields."""
    if benchmark := benchmark_of(os.fspath(source)):
        return benchmark.reward
    sample = problems[range(0, len(problems), max(1, len(problems) // 200))]
    answers = [golds[0] for gold in sample.get("answer", ()) if (golds := acceptable(gold))]
    if answers and "options" in sample and all(len(answer) == 1 and answer.isupper() for answer in answers):
        return "choice"
    if answers and any(name in sample for name in MULTI_HOP):
        return "exact_match"
    kinds = [_grader_of(answer) for answer in answers]
    if kinds.count(None) < len(kinds) / 5:  # published sets have a few odd answers
        return "exact_match" if kinds.count("exact_match") > len(kinds) / 2 else "math"
    found = f"answers such as {answers[kinds.index(None)]!r:.60}" if answers else "no answers that are text or numbers"
    raise InputError(
        f"{source or 'The dataset'} has {found}, so no built-in reward is known to suit it. Name a reward in "
        "`reward_funcs`, such as your own `module:function`, or the column of answers in `dataset_answer_column`. "
        f"Its columns are {listed(sample)}."
    )


def _grader_of(answer: str) -> Reward | None:
    if _STRUCTURE.search(answer) and "\\begin" not in answer:
        return None
    if _WORDS.fullmatch(answer):
        return "exact_match" if len(answer.split()) <= _MOST_WORDS else None
    return "math" if sum(map(bool, _PLAIN_WORD.findall(answer))) <= 3 else None


def _say(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # launchers set it before any process group exists
        print(printable(line), flush=True)


@contextmanager
def hints_spelled(settings: Mapping[str, str]) -> Iterator[None]:
    """Has errors name each of these settings as the caller's interface does."""
    try:
        yield
    except InputError as error:
        error.args = (re.sub(r"`(\w+)`", lambda name: settings.get(name[1], name[0]), str(error)),)
        raise
