"""Which columns of a source hold its problems, answers and worked solutions."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from trl_ext.data.cells import as_text, by_plain_name, cell, listed
from trl_ext.data.prompts import template_columns
from trl_ext.data.solutions import split_worked_answer
from trl_ext.errors import InputError, suggest
from trl_ext.row_files import plain_name

# Each in order of preference.
CHATS = ("messages", "conversations")
PROBLEMS = ("prompt", "problem", "question", "query", *CHATS, "instruction", "input")
_RARER_ANSWERS = ("answers", "ground_truth", "gtruth_answer", "gt", "answer_key", "correct_answer", "answer_index")
ANSWERS = ("reward_model", "answer", "final_answer", "golden_answers", *_RARER_ANSWERS)
SOLUTIONS = ("solution", "output", "completion", "response")
"""Without a column of answers, the answer is taken from one of these."""
TRACES = ("trace", "target", "generations", "r1_solution_1", "final_trace", "message_content", "solution", "gt_cot")
OPTIONS = ("options", "choices")
MULTI_HOP = ("supporting_facts", "question_decomposition")

_PUBLISHED = {
    *(*MULTI_HOP, "is_multiple_answer", "original_question", "gen_text_store", "6b_finetuning", "test_list"),
    *("question_concept", "metamap_phrases", "source_prompt"),  # CommonsenseQA, MedQA, Open R1's DAPO-Math
}
"""Each marks a published layout, whose other text is known to be no part of the prompt."""
_NO_PART = re.compile(
    r"(?:.*_)?(?:u?u?id|idx|index|url|source|license|author|date|topic|subject|category|domain|type|level|difficulty"
    r"|dataset|contest|competition|subfield|chapter|grade|skill|ability|created_at|updated_at"
    r"|tag|answer|alias|solution|explanation|rationale|reasoning|thinking|cot|cot_content|reference"
    r"|rubric|test|improvement_history|meta|metadata|extra_info|kwarg|chosen|rejected)(?:e?s)?(?:_?\d+)?"
)
_PART = re.compile(r"context|passage|body|(?:option|choice)_?\w|(?:decoded_)?(?:image|img|picture)_?(?:\d|url|path)?")
_PROSE = re.compile(r"\S\s+\S+\s+\S|[\u3040-\u9fff]{6}")  # three words, or as much of a script without spaces
_KNOWN = {*ANSWERS, *SOLUTIONS, *TRACES, *CHATS}
_OUTPUTS = ("prompt", "answer", "trace", "answer_aliases")
_REWARD_ARGUMENTS = {"prompts", "completion", "completions", "completion_ids", "trainer_state", "log_extra"}
_REWARD_ARGUMENTS |= {"log_metric", "environments", "still_thinking", "episode_return", "episode_info"}
_TAKEN_FOR_CHATS = ("messages", "chosen", "rejected")  # TRL looks at any one of these to tell the prompts' format

type Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Columns:
    """What the user said about them."""

    prompt: str | None = None
    answer: str | None = None
    trace: str | None = None
    template: str | None = None
    answer_format: str | None = None

    def known_names(self) -> set[str]:
        named = filter(None, (self.prompt, self.answer, self.trace, *template_columns(self.template)))
        return {*PROBLEMS, *ANSWERS, *SOLUTIONS, *(plain_name(name).partition(".")[0] for name in named)}


@dataclass(frozen=True)
class Layout:
    """Columns by their plain names."""

    problem: str
    """`prompt_template` where there is a template."""
    template: str | None
    answer: str | None
    """`None` where there is none, or it is in the chat's last reply."""
    traces: tuple[str, ...]
    is_published: bool
    is_prompt_whole: bool
    """Whether the user or a published layout says that no other column belongs to the problem."""
    letters: Mapping[str, str]
    """The column of each option, where they have their own: `a` or `option_a`."""
    are_letters_options: bool
    """If not, only in a row whose answer is a letter: `a` and `b` may be the numbers of a sum."""
    renamed: Mapping[str, str]

    def kept_name(self, column: str) -> str | None:
        """`None` for a column that an output replaces."""
        name = plain_name(column)
        if name == self.problem:
            return None
        if name in _OUTPUTS:
            return None if name in (self.answer, *self.traces, "answer_aliases") else f"source_{name}"
        return f"source_{column}" if column in _REWARD_ARGUMENTS else self.renamed.get(column, column)

    def is_unexplained(self, name: str) -> bool:
        used = (self.problem, self.answer, *self.traces, "input" * (self.problem == "instruction"))  # Alpaca
        return not (self.is_prompt_whole or name in used or name in _KNOWN or _NO_PART.fullmatch(name))


def may_belong(name: str, value: Any, prompt: str) -> bool:
    """Whether the value of an unexplained column may be a part of the problem that the prompt lacks."""
    if isinstance(value, list | dict):
        return any(may_belong(name, each, prompt) for each in (value.values() if isinstance(value, dict) else value))
    if (text := as_text(value).strip()) in prompt:
        return False
    if name in (*PROBLEMS, *OPTIONS) or _PART.fullmatch(name):
        return True
    return isinstance(value, str) and bool(_PROSE.search(text) or (len(name) == 1 and any(map(str.isalpha, text))))


def ask_for_prompt(*parts: str) -> str:
    template = " ".join(f"{{{part}}}" for part in parts)
    return (
        f'Join the parts with `prompt_template`, as in "{template}", or name the column that holds the whole problem '
        "in `prompt_column`"
    )


def find_layout(first_rows: Rows, named: Columns, source: str) -> Layout:
    columns = list(dict.fromkeys(column for row in first_rows for column in row))
    names, rows = {plain_name(column) for column in columns}, [by_plain_name(row) for row in first_rows]
    filled = {plain_name(column) for row in first_rows for column, value in row.items() if value is not None}

    def checked(setting: str, given: str) -> str:
        head, dot, inner = (given, "", "") if plain_name(given) in names else given.partition(".")
        if plain_name(head) in names:
            return f"{plain_name(head)}{dot}{inner}"
        hint = suggest(given, columns)
        raise InputError(f"`{setting}` names `{given}`, but the columns of {source} are {listed(columns)}.{hint}")

    def first(known: Sequence[str], *taken: str | None) -> str | None:
        present = [name for name in known if name in names and name not in taken]
        return min(present, key=lambda name: name not in filled, default=None)

    trace = named.trace and checked("trace_column", named.trace)
    answer = named.answer and checked("answer_column", named.answer)
    problem = checked("prompt_column", named.prompt) if named.prompt else first(PROBLEMS, answer, trace)
    # MBPP's task does not say what to call the function: its tests do.
    template = named.template or ("{text}\n\n{test_list}" if not problem and {"text", "test_list"} <= names else None)
    parts = [checked("prompt_template", name) for name in template_columns(template)] or [problem or ""]
    if not (problem := "prompt_template" if template else problem):
        raise InputError(
            f"No column holds the problems of {source}: expected one such as prompt, problem, question, and found "
            f"{listed(columns)}. Name it with `prompt_column`, or build them from columns with `prompt_template`."
        )
    answer = answer or first((*ANSWERS, *SOLUTIONS), problem) or trace
    if twice := {answer, trace}.intersection(parts):
        raise InputError(f"`{twice.pop()}` cannot be the prompt of {source} and also its answer or solution.")
    if not named.answer and answer != "reward_model":
        _refuse_two_answers([name for name in ANSWERS if name in filled and name != "answer_index"], rows, source)

    traces = (trace,) if trace else tuple(name for name in TRACES if name not in parts)
    is_chat = all(_is_chat(row.get(problem)) for row in rows) or problem in CHATS
    is_published = bool(_PUBLISHED & names) or {"body", "equation"} <= names  # SVAMP
    is_whole = bool(named.prompt or template) or is_chat or is_published
    prefix = next((prefix for prefix in ("option_", "choice_") if f"{prefix}a" in names), "")
    letters = {letter: prefix + letter for letter in takewhile(lambda c: prefix + c in names, ascii_lowercase)}
    are_options = bool(prefix) or "index" in f"{answer}{named.answer_format}" or _are_among(letters, answer, rows)
    renamed = {n: f"source_{n}" for n in _TAKEN_FOR_CHATS if not all(_is_chat(row.get(n)) for row in first_rows)}
    layout = Layout(problem, template, answer, traces, is_published, is_whole, letters, are_options, renamed)
    _refuse_incomplete(layout, sorted(names - {*letters.values()} if are_options else names), rows, source)
    return layout


def _are_among(columns: Collection[str], answer: str | None, rows: Rows) -> bool:
    """Whether each answer repeats one of these columns. Numbers alone prove nothing: it may be the greatest of them."""
    answered = [(text, row) for row in rows if columns and (text := as_text(cell(row, answer or "")).strip())]
    is_among = all(text in (as_text(row.get(column)).strip() for column in columns) for text, row in answered)
    return is_among and any(map(str.isalpha, "".join(text for text, _ in answered)))


def _refuse_two_answers(candidates: Sequence[str], rows: Rows, source: str) -> None:
    for row in rows:
        texts = {name: as_text(row.get(name)).strip() for name in candidates if not isinstance(row.get(name), list)}
        finals = {(split_worked_answer(text) or [text])[0]: name for name, text in texts.items() if text}
        if len(finals) > 1:
            both = " and ".join(f"`{name}`" for name in finals.values())
            raise InputError(f"{both} of {source} hold different answers. Name the right one in `answer_column`.")


def _refuse_incomplete(layout: Layout, names: Sequence[str], rows: Rows, source: str) -> None:
    """Mere numbers, or the same few prompts with many answers, mean that the problems are in another column."""
    others = [name for name in names if layout.is_unexplained(name) and _varies(name, rows)]
    prompts = [tuple(as_text(row.get(name)) for name in (layout.problem, "input", *OPTIONS)) for row in rows]
    answered = {(prompt, as_text(cell(row, layout.answer or ""))) for prompt, row in zip(prompts, rows, strict=True)}
    are_numbers = all(prompt[0].strip(" .").isdecimal() for prompt in prompts)
    if others and (are_numbers or len(answered) >= 2 * len(set(prompts))):
        other = max(others, key=lambda name: len(str(rows[0].get(name))))
        sign = "holds only numbers" if are_numbers else "is the same in rows with different answers"
        raise InputError(
            f"`{layout.problem}` of {source} {sign}, while `{other}` differs. {ask_for_prompt(other, layout.problem)}."
        )


def _varies(name: str, rows: Rows) -> bool:
    return len({as_text(row.get(name)) for row in rows} - {""}) > 1


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]
