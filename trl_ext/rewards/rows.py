"""Reads the arguments that every reward function gets."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext.errors import InputError
from trl_ext.rewards.corrections import corrected
from trl_ext.rewards.reasoning import without_reasoning

type Column = Sequence[Any] | None


def column(name: str, values: Column, length: int) -> Sequence[Any]:
    """One value for each completion. A column that is absent gives `None` for each."""
    if values is None:
        return [None] * length
    if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != length:
        raise InputError(f"`{name}` is {values!r:.60}, but must list one value for each of {length} completions.")
    return values


def last_message(completion: Any) -> Mapping[str, Any]:
    """The model's last message. What a tool said after it is not the model's answer."""
    if isinstance(completion, str):
        return {"content": completion}
    if not isinstance(completion, Sequence) or not all(isinstance(message, Mapping) for message in completion):
        raise InputError(f"A completion is {completion!r:.60}, but must be a string or a list of messages.")
    return next((message for message in reversed(completion) if message.get("role", "assistant") == "assistant"), {})


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content if part.get("type", "text") == "text")


def replies(completions: Sequence[Any], still_thinking: Column) -> list[str]:
    """What stands after each completion's reasoning. Reasoning that never closes has given no answer."""
    if isinstance(completions, str):
        raise InputError("`completions` is one string, but must be a list of them.")
    unfinished = column("still_thinking", still_thinking or None, len(completions))
    return [
        "" if is_unfinished else corrected(without_reasoning(text_of(last_message(completion))))
        for completion, is_unfinished in zip(completions, unfinished, strict=True)
    ]


def acceptable(answer: Any, aliases: Any = None) -> tuple[str, ...]:
    """A row's distinct acceptable answers, as text. Either argument may be one answer, a list or missing."""
    texts = []
    for value in (answer, aliases):
        value = value.tolist() if hasattr(value, "tolist") else value
        for one in value if isinstance(value, list | tuple) else [value]:
            if one is not None and one == one:  # pandas marks a missing value with NaN
                texts.append(str(one).strip())
    return tuple(dict.fromkeys(filter(None, texts)))


def references(answer: Column, aliases: Column, length: int) -> list[tuple[str, ...]]:
    return list(
        map(acceptable, column("answer", answer, length), column("answer_aliases", aliases, length), strict=True)
    )
