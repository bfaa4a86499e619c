"""From a file of an agent's work to trajectories in RAPO's tags."""

import json
import logging
import math
import os
from typing import Any

from trl_ext.data.cells import by_plain_name
from trl_ext.data.chat_steps import chat_steps, read_messages
from trl_ext.data.tagged_steps import closing_step, split_calls
from trl_ext.errors import InputError, printable
from trl_ext.row_files import TYPED_SUFFIXES, Row, existing_file, file_rows
from trl_ext.tools.trajectory import Trajectory

logger = logging.getLogger("trl_ext")

_REPORTED = 5
_QUESTIONS = ("question", "input", "instruction")  # beside an `input`, the `instruction` is a system prompt
_TEXTS = ("trajectory", "gen_text_store", "output")
_CHATS = ("messages", "conversations")
_REWARDS = ("reward", "gpt4o_output")


def read_trajectories(path: str | os.PathLike[str]) -> list[Trajectory]:
    """The trajectories of a JSONL, JSON or Parquet file, in its order. Unreadable ones are reported and left out."""
    trajectories: list[Trajectory] = []
    first_fault, left_out = "it has no rows", 0
    for row in file_rows(existing_file(path, TYPED_SUFFIXES), (*_QUESTIONS, *_TEXTS, *_CHATS)):
        if row.skipped:
            continue
        try:
            trajectories.append(_trajectory(row))
        except ValueError as error:
            cause = printable(f"bad JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error))
            left_out += 1
            if left_out == 1:
                first_fault = f"{row.place}: {cause}"
            if left_out <= _REPORTED:
                logger.warning(f"Cannot read {row.place} of {path}: {cause}.")
    if not trajectories:
        raise InputError(f"{path} has no readable trajectory ({first_fault}). docs/trajectories.md lists the layouts.")
    if left_out:
        logger.warning(f"Left out {left_out} of the {left_out + len(trajectories)} trajectories of {path}.")
    return trajectories


def _trajectory(read: Row) -> Trajectory:
    if read.fault:
        raise InputError(read.fault)
    row = by_plain_name(read.values)
    question, text, reward = _first(row, _QUESTIONS), _first(row, _TEXTS), _first(row, _REWARDS)
    if chat := _first(row, _CHATS) or (text if isinstance(text, list) else None):
        turns = read_messages(chat)
        if turns and turns[0].role == "user":
            question = turns.pop(0).text
        steps, verdict = chat_steps(turns)
        reward = verdict if reward is None else reward
    elif isinstance(text, str):
        steps, rest = split_calls(text.replace("\r\n", "\n"))
        steps.append(closing_step(rest, any_reply=False))
    else:
        expected = ", ".join(f"`{name}`" for name in (*_TEXTS, *_CHATS))
        raise InputError(f"it has no text or messages in any of {expected}; its columns are {list(read.values)[:12]}")
    if not isinstance(question, str) or not question.strip():
        raise InputError("it has no text in `question`, and no opening message of the user")
    return Trajectory(question.strip(), tuple(steps), _reward(reward))


def _first(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "")), None)


def _reward(value: Any) -> float | None:
    if value is None:
        return None
    try:
        reward = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except TypeError, ValueError, OverflowError:
        reward = math.inf
    if math.isinf(reward):
        raise InputError(f"its reward is {value!r:.40}, but must be a finite number, true or false")
    return None if math.isnan(reward) else reward  # pandas writes NaN for a missing number
