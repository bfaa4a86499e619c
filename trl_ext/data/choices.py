"""Multiple-choice problems."""

import re
from collections.abc import Collection
from string import ascii_uppercase
from typing import Any

from trl_ext.data.rows import as_text
from trl_ext.errors import InputError

_LETTER = re.compile(r"\(?([A-Za-z])[.):]?")
_LABEL = re.compile(r"\(?([A-Z])(?:\)|[.:] )\s*(?=\S)")


def read_options(value: Any) -> dict[str, str]:
    """The text of each option by the source's label for it, in order. Nothing, if the value is no list of options."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC, CommonsenseQA
        labels, texts = value.get("label") or ascii_uppercase, value["text"]
    elif isinstance(value, dict) and all(_LETTER.fullmatch(key) for key in value):
        labels = sorted(key for key, text in value.items() if text is not None)
        texts = [value[label] for label in labels]
    elif isinstance(value, list):
        labels, texts = ascii_uppercase, value
    else:
        return {}
    if len(texts) < 2 or any(isinstance(text, list | dict) for text in texts):
        return {}
    if len(texts) > len(ascii_uppercase):
        raise InputError(f"has {len(texts)} options, more than there are letters. Keep 26 at most")
    texts = [as_text(text) or "" for text in texts]
    marks = [_LABEL.match(text) for text in texts]
    if all(mark and mark[1] == letter for mark, letter in zip(marks, ascii_uppercase, strict=False)):
        texts = [_LABEL.sub("", text, count=1) for text in texts]
    return {str(label).upper(): text for label, text in zip(labels, texts, strict=False)}


def with_options(question: str, options: list[str]) -> str:
    lettered = list(zip(ascii_uppercase, options, strict=False))
    if all(any(f"{letter}{mark} {text}" in question for mark in ".):") for letter, text in lettered):
        return question
    return f"{question.rstrip()}\n\n" + "\n".join(f"{letter}. {text}" for letter, text in lettered)


def is_lettered(answer: str, letters: Collection[str]) -> bool:
    """Whether it gives one of these lower-case letters, as `b`, `(B)` and `B. Paris` do."""
    mark = _LETTER.fullmatch(answer.strip()) or _LABEL.match(answer.strip())
    return mark is not None and mark[1].lower() in letters


def answer_letter(answer: str, options: dict[str, str], is_index: bool) -> str:
    """From a label, an option's text or, where the column says so, an index from 0."""
    answer, labels, texts = answer.strip(), list(options), [text.strip() for text in options.values()]
    label = (mark[1] if (mark := _LETTER.fullmatch(answer)) else answer).upper()
    if is_index and answer.isdecimal() and int(answer) < len(texts):
        return ascii_uppercase[int(answer)]
    if label in options and (answer.isupper() or answer not in texts):
        return ascii_uppercase[labels.index(label)]
    if texts.count(answer) == 1 and not is_index:
        return ascii_uppercase[texts.index(answer)]
    if (mark := _LABEL.match(answer)) and options.get(mark[1]) == answer[mark.end() :]:
        return ascii_uppercase[labels.index(mark[1])]
    raise InputError(
        f"has the answer {answer!r:.40}, which is not the letter or the text of one of its {len(texts)} options. "
        "Give the letter, or put an index that counts from 0 in a column named `answer_index`. If the problem is not "
        "multiple choice, rename the column of options"
    )
