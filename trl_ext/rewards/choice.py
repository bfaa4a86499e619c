"""Grades multiple choice, by the letter that a reply picks."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from trl_ext.rewards.extraction import LONGEST_ANSWER, sentences, stated_answers
from trl_ext.rewards.latex import trimmed, unwrapped
from trl_ext.rewards.rows import Column, column, references, replies, text_of

_ALONE = re.compile(r"(?:(?:option|choice) )?[(\[]?([a-z])[)\]]?", re.IGNORECASE)
# Before a lower-case word, a bare A or I is more often the article or the pronoun.
_LETTER = r"(?:(?i:option|choice) )?(?:[(\[]([A-Za-z])[)\]]|([A-Z])(?![\w'\u2019-]|\.\w)(?!(?<=[AI]) (?!{})[a-z]))"
_PICK = re.compile(_LETTER.format(r"(?:or|and|is|because|since|as)\b"))
_JOINT = r"(?:or|and|maybe|perhaps|possibly|also|(?:could|might) be)"
_NEXT_PICK = re.compile(rf"(?:[ ,;/&(]|{_JOINT}\b)+?{_PICK.pattern}")
_LATER_PICK = re.compile(rf"(?:\b{_JOINT} {_PICK.pattern}|[,;] ([A-Z])[.)] )")
_REJECTED = re.compile(r" is (?:wrong|incorrect|not (?:right|correct|the answer))")
_VERDICT = re.compile(rf"{_PICK.pattern} is (?:the )?(?:correct|right|best|answer)")
_CLOSING = re.compile(
    rf"\b(?:is|be|[Ii]t's|choose|pick|select):? (?={_PICK.pattern})|(?:,|\b[Ss]o) (?={_VERDICT.pattern})"
)
_LISTED = re.compile(r"^[ \t]*\(?([A-Z])[.)][ \t]+(\S.*)$", re.MULTILINE)


def choice_reward(
    completions: Sequence[Any],
    answer: Column,
    still_thinking: Column = None,
    options: Column = None,
    prompts: Column = None,
    answer_aliases: Column = None,
    **_: Any,
) -> list[float | None]:
    """1.0 where a completion picks one letter, that of `answer` or an alias; 0.0 where not; `None` with no letter."""
    picked = picked_letters(replies(completions, still_thinking), options, prompts)
    golds = map(gold_letters, references(answer, answer_aliases, len(completions)))
    return [float(letter in gold) if gold else None for letter, gold in zip(picked, golds, strict=True)]


def gold_letters(golds: Sequence[str]) -> set[str]:
    return {letter[1].upper() for gold in golds if (letter := _ALONE.fullmatch(_plain(gold)))}


def picked_letters(texts: Sequence[str], options: Column, prompts: Column) -> list[str | None]:
    """Each reply's letter, or `None` if it picks none or several."""
    listed = map(_options, column("options", options, len(texts)), column("prompts", prompts, len(texts)), strict=True)
    return list(map(_picked, texts, listed, strict=True))


def _picked(reply: str, options: Mapping[str, str]) -> str | None:
    answers = dict.fromkeys(stated_answers(reply) or _unmarked(reply))
    letters = {letter for answer in answers for letter in _letters(_plain(answer), options) or [""]}
    return (letters.pop() or None) if len(letters) == 1 else None


def _unmarked(reply: str) -> list[str]:
    """A closing sentence such as "So it is B", or a reply that opens with its letter and lists no others."""
    said = [_plain(sentence) for sentence in sentences(reply)[-2:]] or [""]
    if not _PICK.match(said[-1]) and (closing := _CLOSING.search(said[-1])):
        return [said[-1][closing.end() :]]
    if _ALONE.fullmatch(said[-1]):
        return list(filter(_ALONE.fullmatch, said))
    opening = reply.strip().partition("\n")[0]
    return said[-1:] if _VERDICT.match(said[-1]) else [opening, *(letter for letter, _ in _LISTED.findall(reply))]


def _letters(answer: str, options: Mapping[str, str]) -> list[str]:
    if alone := _ALONE.fullmatch(answer):
        return [alone[1].upper()]
    if by_text := [letter for letter, text in options.items() if text == answer.casefold()]:
        return by_text
    if not (first := _PICK.match(answer)) or _REJECTED.match(answer, first.end()):
        return []
    letter, rest = (first[1] or first[2]).upper(), answer[first.end() :]
    if rest.lstrip(".):- ").casefold() == options.get(letter):  # an option may itself read "A and C"
        return [letter]
    rest = re.split(r"\. [A-Z] (?!or\b)[a-z]", rest)[0]  # a new sentence, as in "B. A is wrong"
    others = filter(None, [_NEXT_PICK.match(rest.removeprefix(")").removeprefix(".")), _LATER_PICK.search(rest)])
    return [letter, *(group.upper() for other in others for group in other.groups() if group)]


def _options(options: Any, prompt: Any) -> dict[str, str]:
    """Each letter's text, from the row's list or else from the lines of its prompt."""
    if isinstance(options, list | tuple):
        listed = list(zip(ascii_uppercase, map(str, options), strict=False))
    else:
        listed = _LISTED.findall(prompt if isinstance(prompt, str) else "\n".join(map(text_of, prompt or ())))
    return {letter: _plain(text).casefold() for letter, text in listed}


def _plain(text: str) -> str:
    return trimmed(unwrapped(text[:LONGEST_ANSWER]).replace("\\ ", " ")).strip("*`\"' ")
