"""Which columns of a source hold its problems, answers and worked solutions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from trl_ext.data.rows import as_text, by_plain_name, listed, plain_name
from trl_ext.errors import InputError, suggest

# Each in order of preference.
CHATS = ("messages", "conversations")
PROBLEMS = ("prompt", "problem", "question", "query", *CHATS, "instruction", "input")
_RARER_ANSWERS = ("answers", "ground_truth", "gtruth_answer", "gt", "answer_key", "correct_answer", "answer_index")
ANSWERS = ("reward_model", "answer", "final_answer", "golden_answers", *_RARER_ANSWERS)
SOLUTIONS = ("solution", "output", "completion", "response")
"""Without a column of answers, the answer is taken from one of these."""
TRACES = ("trace", "target", "generations", "r1_solution_1", "final_trace", "message_content", "solution", "gt_cot")
OPTIONS = ("options", "choices")

_OUTPUTS = ("prompt", "answer", "trace", "answer_aliases", "options")
_REWARD_ARGUMENTS = {"prompts", "completion", "completions", "completion_ids", "trainer_state", "log_extra"}
_REWARD_ARGUMENTS |= {"log_metric", "environments", "still_thinking", "episode_return", "episode_info"}
_TAKEN_FOR_CHATS = ("messages", "chosen", "rejected")  # TRL looks at any one of these to tell the prompts' format


@dataclass(frozen=True)
class Columns:
    """What the user named. A dot reaches into an object, as in `extra_info.question`."""

    prompt: str | None = None
    answer: str | None = None
    trace: str | None = None

    def known_names(self) -> set[str]:
        named = (plain_name(name).partition(".")[0] for name in astuple(self) if name)
        return {*PROBLEMS, *ANSWERS, *SOLUTIONS, *named}


@dataclass(frozen=True)
class Layout:
    """Columns by their plain names."""

    problem: str
    answer: str | None
    """`None` where the answer is the one in the chat's last reply."""
    traces: tuple[str, ...]
    is_trace_named: bool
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
        if name in _OUTPUTS and name != "options":
            return None if name in (self.answer, *self.traces, "answer_aliases") else f"source_{name}"
        return f"source_{column}" if column in _REWARD_ARGUMENTS else self.renamed.get(column, column)


def find_layout(rows: Sequence[Mapping[str, Any]], named: Columns, source: str) -> Layout:
    """From the first rows of a source."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    names = {plain_name(column) for column in columns}

    def choose(role: str, given: str | None, known: Sequence[str]) -> str | None:
        if given is None:
            present = [name for name in known if name in names]
            filled = {plain_name(column) for row in rows for column, value in row.items() if value is not None}
            return next((name for name in present if name in filled), next(iter(present), None))
        head, dot, inner = given.partition(".")
        if plain_name(given) in names:
            return plain_name(given)
        if plain_name(head) in names:
            return f"{plain_name(head)}{dot}{inner}"
        raise InputError(
            f"`{role}_column` is `{given}`, but the columns of {source} are {listed(columns)}.{suggest(given, columns)}"
        )

    def missing(what: str, role: str, known: Sequence[str]) -> InputError:
        return InputError(
            f"No column holds the {what} of {source}: expected one such as {', '.join(known)}, and found "
            f"{listed(columns)}. Name it with `{role}_column`."
        )

    trace = choose("trace", named.trace, ())
    answer = choose("answer", named.answer, ())
    problem = choose("prompt", named.prompt, [name for name in PROBLEMS if name not in (answer, trace)])
    if problem is None:
        raise missing("problems", "prompt", PROBLEMS[:3])
    if problem in (answer, trace):
        raise InputError(f"`{problem}` cannot be the prompt of {source} and also its answer or solution.")
    if named.prompt is None and problem != "instruction":
        _refuse_constant(problem, [by_plain_name(row) for row in rows], source)
    answer = answer or choose("answer", None, [name for name in (*ANSWERS, *SOLUTIONS) if name != problem]) or trace
    if answer is None and not any(isinstance(cell(by_plain_name(row), problem), list) for row in rows):
        raise missing("answers", "answer", ("answer", "final_answer", "solution"))

    traces = (trace,) if trace else tuple(name for name in TRACES if name != problem)
    prefix = next((prefix for prefix in ("option_", "choice_") if f"{prefix}a" in names), "")
    letters = {letter: prefix + letter for letter in takewhile(lambda c: prefix + c in names, ascii_lowercase)}
    renamed = {name: f"source_{name}" for name in _TAKEN_FOR_CHATS if not all(_is_chat(r.get(name)) for r in rows)}
    are_options = bool(prefix) or answer == "answer_index" or _are_answers_among(letters, answer, rows)
    return Layout(problem, answer, traces, bool(trace), letters, are_options, renamed)


def _are_answers_among(columns: Collection[str], answer: str | None, rows: Sequence[Mapping[str, Any]]) -> bool:
    """Whether each answer repeats one of these columns. Numbers alone prove nothing: it may be the greatest of them."""
    has_words = False
    for row in map(by_plain_name, rows if answer and columns else ()):
        if text := (as_text(cell(row, str(answer))) or "").strip():
            if text not in ((as_text(row.get(column)) or "").strip() for column in columns):
                return False
            has_words |= any(map(str.isalpha, text))
    return has_words


def _refuse_constant(problem: str, rows: Sequence[Mapping[str, Any]], source: str) -> None:
    """A `prompt` that never changes is an instruction, and the problems are in another column."""
    names = [name for name in PROBLEMS if name == problem or name not in CHATS]  # chats differ by their replies
    varied = [name for name in names if any(row.get(name) != rows[0].get(name) for row in rows)]
    if varied and problem not in varied:
        raise InputError(
            f"`{problem}` is the same in the first {len(rows)} rows of {source}, while `{varied[0]}` differs. "
            "Name the column of problems in `prompt_column`."
        )


def cell(row: Mapping[str, Any], name: str) -> Any:
    if name in row or "." not in name:
        return row.get(name)
    value: Any = row
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]
