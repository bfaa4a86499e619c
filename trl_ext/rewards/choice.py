"""Grades multiple choice, by the letter that a reply picks."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from trl_ext.rewards.extraction import LONGEST_ANSWER, sentences, stated_answers
from trl_ext.rewards.latex import trimmed, unwrapped
from trl_ext.rewards.rows import Column, column, references, replies, text_of

_NAME = r"(?i:(?:option|choice|letter|answer)(?: ?[-=:] ?| ))"
_ALONE = re.compile(rf"{_NAME}?\(?([A-Za-z])\)?[.:!]?")
# Before a lower-case word, a bare A or I is more often the article or the pronoun.
_LETTER = (
    rf"{_NAME}?(?:\(([A-Za-z])\)|([a-z](?=\)|\. \w)|[A-Z](?![\w'\u2019]|[-.]\w)"
    r"(?!(?<=[AI]) (?!(?:or|and|vs|versus|is|because|since|as)\b)[a-z])))"
)
_PICK = re.compile(rf"(?<![a-zA-Z\d'\u2019]){_LETTER}")
_JOINT = r"(?i:or|and|vs\.?|versus|maybe|perhaps|possibly|also|(?:could|might) be)"
_JOINED_PICK = re.compile(rf"\b{_JOINT} {_PICK.pattern}")
# Reasons may speak of the other options, and so may a new sentence.
_REASONS = re.compile(
    r"\b(?:because|since|(?<!well )as(?! well)|(?<!if )not|rather than|instead of|unlike|while|whereas)\b"
    r"|\. (?:(?:Option|Choice)s? )?[A-Z][a-z]* (?!or\b|vs)[a-z]|\. (?:Option|Choice)s "
)
# Vitamin C; 5 N; f(x); "A and C are wrong"
_NO_PICK = re.compile(
    r"\b(?!Option|Choice|Maybe|Perhaps)[A-Z][a-z]{3,} [A-Z]\b|\d ?\u00b0? ?[A-Z]\b|(?<=[a-z])\([a-z, ]+\)"
    r"|[;(][^;(]{1,40} (?:is|are) (?:wrong|incorrect)"
)
_ADVERB = re.compile(r"\A(?:(?:most )?likely|probably|clearly|definitely|therefore|thus),? ")
_REJECTED = re.compile(r"\)? is(?: wrong| incorrect|(?: not|n't) (?:right|correct|the answer))")
_VERDICT = re.compile(rf"{_PICK.pattern}\)? is (?:the )?(?:correct|right|best|answer)")
_LEAD = r"is|be|[Ii]t's|choose|pick|select|go with|I think|corresponds to|(?:choice|[Cc]orrect)(?=:)"
_CLOSING = re.compile(
    rf"(?:\b(?:{_LEAD}):? |\u9009\u62e9?:? ?|\u7b54\u6848: ?)(?={_PICK.pattern})"
    rf"|(?:,|\b[Ss]o) (?={_VERDICT.pattern})|(?:\b[Ss]o|Therefore|Thus|Hence),? (?={_ALONE.pattern}\Z)"
)
_DECORATION = str.maketrans("\u2014", " ", '*_`"\u201c\u201d\u3002')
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
    if re.match(r"\s*A: (?![A-Z]\b)", reply):  # here it is the option's label, and no marker
        reply = reply.replace(":", ".", 1)
    answers = dict.fromkeys(stated_answers(reply) or _unmarked(reply, options))
    letters = {letter for answer in answers for letter in _letters(_plain(answer), options) or [""]}
    return (letters.pop() or None) if len(letters) == 1 else None


def _unmarked(reply: str, options: Mapping[str, str]) -> list[str]:
    """A closing sentence such as "So it is B", or a reply that opens or closes with its option and lists no others."""
    said = [_plain(sentence) for sentence in sentences(reply)[-2:]] or [""]
    if not _PICK.match(said[-1]) and (closing := _CLOSING.search(said[-1])):
        return [said[-1][closing.end() :]]
    if _ALONE.fullmatch(said[-1]):
        return list(filter(_ALONE.fullmatch, said))
    opening, last = reply.strip().partition("\n")[0], _LISTED.match(_plain(reply.strip().rpartition("\n")[2]))
    if last and options.get(last[1]) == last[2].casefold() and not _PICK.match(_plain(opening)):
        opening = last[0]
    return said[-1:] if _VERDICT.match(said[-1]) else [opening, *(letter for letter, _ in _LISTED.findall(reply))]


def _letters(answer: str, options: Mapping[str, str]) -> list[str]:
    if alone := _ALONE.fullmatch(answer):
        return [alone[1].upper()]
    if by_text := [letter for letter, text in options.items() if text == answer.casefold()]:
        return by_text
    answer = _ADVERB.sub("", answer)
    first = _PICK.search(answer)
    if not first or _REJECTED.match(answer, first.end()):
        return []
    letter, rest = (first[1] or first[2]).upper(), answer[first.end() :]
    label = options.get(letter)
    if first.start() and answer[: first.start()].rstrip(" (,-").casefold() != label:  # but "Paris (B)" is a pick
        return []
    beside = rest.lstrip(".):- ").casefold()
    if beside == label:  # an option may itself read "A and C"
        return [letter]
    rest = re.sub(rf"\A[.,():\- ]+{re.escape(label)}\b", "", rest, flags=re.IGNORECASE) if label else rest
    # Any other letter is a second pick, unless it stands among the reasons and is not offered there.
    rest = _NO_PICK.sub("", rest)
    offered = re.sub(rf"\b(?!{letter})[A-Z]\)?,? (?:and|or) ", "", rest)  # "not A or C" offers neither
    found = _PICK.findall(_REASONS.split(rest)[0]) + _JOINED_PICK.findall(offered)
    rivals = {"".join(groups).upper() for groups in found} & set(options or ascii_uppercase)
    named = [other for other, text in options.items() if text == re.sub(rf"\A[(, ]*{_JOINT} ", "", beside)]
    return [letter, *named, *rivals]


def _options(options: Any, prompt: Any) -> dict[str, str]:
    """Each letter's text, from the row's list or else from the lines of its prompt."""
    if isinstance(options, list | tuple):
        listed = list(zip(ascii_uppercase, map(str, options), strict=False))
    else:
        listed = _LISTED.findall(prompt if isinstance(prompt, str) else "\n".join(map(text_of, prompt or ())))
    return {letter: _plain(text).casefold() for letter, text in listed}


def _plain(text: str) -> str:
    """Without typesetting, and with round brackets for any around a letter."""
    text = trimmed(unwrapped(unicodedata.normalize("NFKC", text[:LONGEST_ANSWER]))).replace("\\ ", " ")
    text = re.sub(r"[(\[{<\u3010']+([A-Za-z])[)\]}>\u3011']+(?!\w)", r"(\1)", re.sub(r"\\(?:bf|rm) ", "", text))
    return trimmed(re.sub(r"\A(?:[->]|#+) (?=\(?[A-Z])", "", text.translate(_DECORATION)))
