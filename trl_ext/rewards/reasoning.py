"""Separates a model's reasoning from its reply, where the marks between them are still in the text."""

import re
from collections.abc import Sequence
from typing import Any

THINKING_TAGS = {
    f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
} | {
    "[THINK]": "[/THINK]",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
# What opens reasoning, and what ends it or else opens the reply.
_MARKS = THINKING_TAGS | {
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
    "<|content_thinking|>": "<|content_text|>",
    "to=self<|message|>": "to=user<|message|>",
}
OPENINGS = tuple(_MARKS)
# Prompts ask for these, at times after the answer. Before a template's own mark, text may be reasoning too.
_ASKED_FOR = ("<thinking>", "<thought>", "<reasoning>")
_MARK = re.compile("(" + "|".join(map(re.escape, [*_MARKS, *_MARKS.values()])) + ")")
# What is left of gpt-oss's channels when special tokens are skipped.
_BARE_CHANNELS = re.compile(r"\Aanalysis(?=[^\s.,:])|assistantfinal")
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>|<turn\|>|<end_of_turn>|<eos>|</s>")


def opens_thinking(tokenizer: Any, prompt_ids: Sequence[int]) -> str | None:
    """The closing tag to wait for, if the chat template opens the reasoning itself."""
    ending = tokenizer.decode(prompt_ids[-16:]).rstrip()
    return next((closing for opening, closing in THINKING_TAGS.items() if ending.endswith(opening)), None)


def split_at_marks(text: str) -> list[str]:
    """Texts and the marks between them, in turn. Other special tokens, such as the end of a turn, are dropped."""
    text = _BARE_CHANNELS.sub(lambda channel: "<think>" if channel[0] == "analysis" else "</think>", text)
    return [piece if index % 2 else _SPECIAL_TOKEN.sub("", piece) for index, piece in enumerate(_MARK.split(text))]


def closes(opening: str, mark: str) -> bool:
    return _MARKS.get(opening) == mark


def without_reasoning(text: str) -> str:
    """The last text outside the reasoning. The prompt may have opened that, so a closing mark alone counts."""
    reply, *pieces = split_at_marks(text)
    opening = None
    for mark, following in zip(pieces[::2], pieces[1::2], strict=True):
        if opening is None and mark in _MARKS:
            opening = mark
        elif opening is None or closes(opening, mark):
            is_afterword = opening in _ASKED_FOR and not following.strip()
            reply, opening = reply if is_afterword else following, None
    return reply
