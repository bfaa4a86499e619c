"""How published datasets hold a problem, its answer and its worked solution."""

import re
from collections.abc import Mapping
from typing import Any

from trl_ext.errors import InputError
from trl_ext.rewards.extraction import boxed_answers

_QUESTION_COLUMNS = ("prompt", "problem", "question")
_ANSWER_COLUMNS = ("reward_model", "answer", "final_answer", "solution")
_TRACE_COLUMNS = ("trace", "target", "solution")
_GSM8K_ANSWER = re.compile(r"^####[ \t]*(\S[^\n]*?)\s*\Z", re.MULTILINE)
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*>>")


class Layout:
    def __init__(self, columns: list[str]) -> None:
        self.question = _required(columns, _QUESTION_COLUMNS, "problems")
        self.answer = _required(columns, _ANSWER_COLUMNS, "answers")
        self.trace = next((name for name in _TRACE_COLUMNS if name in columns), None)

    def read(self, row: Mapping[str, Any], where: str, system_prompt: str | None) -> dict[str, Any]:
        answer, trace = row[self.answer], row[self.trace] if self.trace else None
        if isinstance(trace, list) and all(isinstance(message, dict) for message in trace):  # LUFFY
            trace = trace[0].get("content") if trace else None
        if self.answer == "reward_model":  # verl
            answer = (answer or {}).get("ground_truth")
        elif isinstance(answer, str) and (final := _GSM8K_ANSWER.search(answer)):
            answer, trace = final[1], trace or _CALCULATOR_NOTE.sub("", answer)
        elif self.answer == "solution" and isinstance(answer, str):  # MATH
            answer = ", ".join(dict.fromkeys(boxed_answers(answer)))
        if not isinstance(answer, str | int | float | None) or not isinstance(trace, str | None):
            raise InputError(f"{where} needs one string or number as its answer, and one string as its solution.")
        return {
            "prompt": _messages(row[self.question], f"{where} has no problem in `{self.question}`", system_prompt),
            "answer": None if answer is None or not str(answer).strip() else str(answer),
            "trace": trace,
        }


def _required(columns: list[str], names: tuple[str, ...], what: str) -> str:
    for name in names:
        if name in columns:
            return name
    raise InputError(
        f"No column holds the {what}: expected one of {', '.join(names)}, and found {', '.join(columns)}. "
        "Rename that column."
    )


def _messages(question: Any, complaint: str, system_prompt: str | None) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    if not isinstance(messages, list) or not all(_is_message(message) for message in messages):
        raise InputError(f"{complaint}. Give a string or a list of messages, or remove the row.")
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise InputError(f"{complaint}: it is empty. Fill it in or remove the row.")
    return with_system_prompt([{"role": m["role"], "content": m["content"]} for m in messages], system_prompt)


def with_system_prompt(messages: list[dict[str, str]], system_prompt: str | None) -> list[dict[str, str]]:
    if system_prompt is None:
        return messages
    return [{"role": "system", "content": system_prompt}, *(m for m in messages if m["role"] != "system")]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
