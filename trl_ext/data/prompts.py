"""The messages that the model sees, apart from the reply that follows them."""

import re
from itertools import pairwise
from typing import Any

from trl_ext.data.chat_steps import Message, read_message
from trl_ext.data.rows import as_text
from trl_ext.errors import InputError

_OUTPUT = re.compile(r"\s*(?:Observation ?\d*:|<(?:result|information|tool_response)>)")

type Messages = list[dict[str, str]]


def split_prompt(value: Any, is_whole_chat: bool) -> tuple[Messages, list[Message]]:
    """The prompt ends with the user's last question. Whatever follows that may give the answer away."""
    if not isinstance(value, list | dict):
        return [{"role": "user", "content": as_text(value) or ""}], []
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


def with_system_prompt(messages: Messages, system_prompt: str | None) -> Messages:
    if system_prompt is None:
        return messages
    return [{"role": "system", "content": system_prompt}, *(m for m in messages if m["role"] != "system")]
