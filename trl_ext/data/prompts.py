"""The messages that the model sees, apart from the reply that follows them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from string import Formatter
from typing import Any

from trl_ext.data.cells import as_text, cell
from trl_ext.data.chat_steps import Message, read_message
from trl_ext.errors import InputError
from trl_ext.row_files import plain_name

_OUTPUT = re.compile(r"\s*(?:Observation ?\d*:|<(?:result|information|tool_response)>)")

type Messages = list[dict[str, str]]


def split_prompt(value: Any, is_whole_chat: bool) -> tuple[Messages, list[Message]]:
    """The prompt ends with the user's last question. Whatever follows that may give the answer away."""
    if not isinstance(value, (list, dict)):
        return [{"role": "user", "content": as_text(value)}], []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError("has a problem that is neither text nor a list of messages")
    for content in (message.get("content") for message in value):
        if isinstance(content, list) and any(not isinstance(p, dict) or p.get("type") != "text" for p in content):
            raise InputError("has a message that is not all text, and trl-ext reads text only")
    try:
        turns = [read_message(message) for message in value]
    except ValueError as error:
        raise InputError(f"has unreadable messages: {error}") from error
    outputs = {i + 1 for i, (a, b) in enumerate(pairwise(turns)) if a.role == "assistant" and _OUTPUT.match(b.text)}
    asked = [index for index, turn in enumerate(turns) if turn.role == "user" and index not in outputs]
    end = next((i for i in range(asked[-1], len(turns)) if turns[i].role == "assistant"), len(turns)) if asked else 0
    if is_whole_chat and any(turn.role == "assistant" for turn in turns[:end]):
        raise InputError(
            "has a chat with several questions, whose earlier replies may give the answer away. Put the messages "
            "that the model should see in a column named `prompt`"
        )
    return [{"role": turn.role, "content": turn.text} for turn in turns[:end]], turns[end:]


def has_images(row: Mapping[str, Any]) -> bool:
    return row.get("image") not in (None, "") or row.get("images") not in (None, "", [], "[]")


def template_columns(template: str | None) -> list[str]:
    with suppress(ValueError):  # a brace without its partner
        fields = [field[1:] for field in Formatter().parse(template or "") if field[1] is not None]
        if template is None or (fields and all(name and not spec and not mark for name, spec, mark in fields)):
            return [str(name) for name, _, _ in fields]
    raise InputError(
        f"`prompt_template` is {template!r:.80}, but must name columns in braces, as in {{question}}. "
        "Double every other brace, as in \\boxed{{}}."
    )


def filled_template(template: str, row: Mapping[str, Any]) -> str:
    pieces = []
    for literal, name, _, _ in Formatter().parse(template):
        head, dot, inner = (name or "").partition(".")
        value = cell(row, plain_name(head) + dot + inner) if name else ""
        if value is None and (dot or plain_name(head) not in row):
            raise InputError(f"has no `{name}`, which `prompt_template` needs")
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict) for item in items):
            raise InputError(f"has objects in `{name}`, but `prompt_template` takes only text, numbers and lists")
        pieces += [literal, "\n".join(items) if all(isinstance(item, str) for item in items) else as_text(value)]
    return "".join(pieces)


def with_system_prompt(messages: Messages, system_prompt: str | None) -> Messages:
    if system_prompt is None:
        return messages
    return [{"role": "system", "content": system_prompt}, *(m for m in messages if m["role"] != "system")]
