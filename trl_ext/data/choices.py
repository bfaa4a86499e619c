"""Multiple-choice problems."""

import re
from collections.abc import Collection
from string import ascii_uppercase
from typing import Any

from trl_ext.data.cells import as_text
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
    texts = [as_text(text) for text in texts]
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


def answer_letter(answer: str, options: dict[str, str], first_index: int | None) -> str:
    """From a label, an option's text or, where it is known what they count from, an index."""
    answer, labels, texts = answer.strip(), list(options), [text.strip() for text in options.values()]
    label = (mark[1] if (mark := _LETTER.fullmatch(answer)) else answer).upper()
    if first_index is not None and answer.isdecimal():
        if 0 <= int(answer) - first_index < len(texts):
            return ascii_uppercase[int(answer) - first_index]
    elif label in options and (not answer.islower() or answer not in texts):
        return ascii_uppercase[labels.index(label)]
    elif texts.count(answer) == 1:
        return ascii_uppercase[texts.index(answer)]
    elif (mark := _LABEL.match(answer)) and options.get(mark[1]) == answer[mark.end() :]:
        return ascii_uppercase[labels.index(mark[1])]
    raise InputError(
        f"has the answer {answer!r:.40}, which does not name one of its {len(texts)} options. Give the letter or the "
        "option's text. For an index, set `answer_format` to `index_from_0` or `index_from_1`. If the problem is not "
        "multiple choice, rename the column of options"
    )
