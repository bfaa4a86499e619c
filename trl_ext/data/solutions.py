"""The answer and the worked solution of a row."""

import re
from collections.abc import Mapping
from typing import Any

from trl_ext.data.cells import as_text, unpacked
from trl_ext.data.chat_steps import Message, chat_steps
from trl_ext.rewards.extraction import boxed_answers, marked_answers
from trl_ext.rewards.rows import replies

_CLOSING_LINE = re.compile(r"(?:^####|\n####|\nA:|\nThe answer is:)[ \t]*(\S[^\n]*?)\s*\Z")
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*>>")
_BARE_ANSWER = re.compile(r"\s*(?:\$+[^$\n]+\$+|\S{1,40}|[^\n=]{1,39}[^\s.=])\s*")


def read_answers(row: Mapping[str, Any], column: str, value: Any) -> tuple[list[str], bool] | None:
    """The acceptable answers, and whether the source lists them. `None` for a gold whose form we do not know."""
    if isinstance(value, dict) and column == "reward_model":  # verl
        value = value.get("ground_truth")
        if str(value).startswith(('["', "['")):  # a Parquet column cannot hold both text and lists
            value = unpacked(column, value, may_be_text=False)
    if isinstance(value, str):
        is_mark = "question_type" in row and value in ("proof", "notfound")  # NuminaMath 1.5's, for no answer
        return [value] if value.strip() and not is_mark else [], False
    if isinstance(value, dict):
        filled = [key for key in value if value[key] is not None and key != "answer_start"]
        value = value[filled[0]] if filled in (["target"], ["text"]) else value  # Search-R1, SQuAD
    values = value if isinstance(value, list) else [value]
    if any(isinstance(each, list | dict) for each in values):
        return None
    is_parts = column == "final_answer" or "is_multiple_answer" in row  # OlympiadBench lists the parts of one answer
    # `[3, 5]` may be two roots or a sequence, where either number alone is wrong.
    if len(values) > 1 and not (is_parts or column.endswith("s") or any(isinstance(each, str) for each in values)):
        return None
    answers = [text for text in map(as_text, values) if text.strip()]
    if is_parts:
        return [", ".join(answers)] if answers else [], False
    return answers, isinstance(value, list)


def split_worked_answer(text: str) -> tuple[str, str] | None:
    """A solution whose last line is GSM8K's `#### 18` or `A: 18`, or MetaMath's `The answer is: 18`."""
    closing = _CLOSING_LINE.search(text, max(text.rstrip().rfind("\n"), 0))
    return (closing[1], _CALCULATOR_NOTE.sub("", text)) if closing else None


def is_bare_answer(solution: str) -> bool:
    """TRL's datasets keep the answer alone in `solution`."""
    return bool(_BARE_ANSWER.fullmatch(solution)) and "\\boxed" not in solution and "answer" not in solution.lower()


def answer_within(solution: str, row: Mapping[str, Any]) -> str | None:
    answers = marked_answers(replies([solution], None)[0])
    if "idx" in row and "type" in row:  # Minerva boxes its intermediate results too
        answers = answers[-1:]
    return ", ".join(dict.fromkeys(answers)) or None


def answer_of_chat(turns: list[Message]) -> str | None:
    """Where a chat is all there is. An agent's answer counts unless its closing observation says that it was wrong."""
    if len(turns) == 1:
        text = turns[0].text
        worked = split_worked_answer(text)
        return worked[0] if worked else text if is_bare_answer(text) else answer_within(text, {})
    try:
        steps, verdict = chat_steps(turns)
    except ValueError:
        return None
    is_wrong = (verdict or "").lower() in ("false", "0", "0.0")
    return None if is_wrong else next(reversed(boxed_answers(replies(steps[-1:], None)[0])), None)


def read_trace(row: Mapping[str, Any], column: str, value: Any) -> str | None:
    if column == "generations" and isinstance(value, list):
        value = _verified_generation(row, value)
    elif column == "message_content" and (thinking := row.get("message_thinking")):
        value = f"<think>\n{str(thinking).strip()}\n</think>\n\n{value}" if value else None
    elif column == "final_trace" and False in (row.get("evaluate_success"), row.get("boxed_answer_success")):
        value = None
    if isinstance(value, list):  # LUFFY's messages, or OlympiadBench's alternative solutions
        said = [each for each in value if not isinstance(each, dict) or each.get("role") not in ("system", "user")]
        value = next((each.get("content") if isinstance(each, dict) else each for each in said), None)
    if isinstance(value, list | dict) or not (text := as_text(value)).strip():
        return None
    if column == "r1_solution_1" and "</think>" in text and "<think>" not in text:  # R1's template wrote the tag
        return f"<think>\n{text}"
    return text


def _verified_generation(row: Mapping[str, Any], generations: list[Any]) -> Any:
    """OpenR1 keeps wrong and cut-off generations too. A judge saw only those that the checker refused."""

    def holds(column: str, index: int) -> bool:
        flags = row.get(column)
        return isinstance(flags, list) and index < len(flags) and flags[index] is True

    for check in ("correctness_math_verify", "correctness_llama"):
        for index, text in enumerate(generations):
            if holds(check, index) and (holds("is_reasoning_complete", index) or "is_reasoning_complete" not in row):
                return text
    return None
