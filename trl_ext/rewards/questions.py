"""Grades short answers to questions, by their words."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.rewards.extraction import LONGEST_ANSWER, stated_answers
from trl_ext.rewards.latex import unwrapped
from trl_ext.rewards.rows import Column, references, replies

# A number keeps its sign, point and fraction bar, or -3 would equal 3.
_WITHIN_NUMBER = r"(?<!\w)-(?=[\\$.]*\d)|(?<![\w.])\.(?=\d)|(?<=\d)[./](?=\d)"
_PUNCTUATION = re.compile(rf"({_WITHIN_NUMBER})|[{re.escape(string.punctuation)}\u2010-\u201f]")
_MINUS = re.compile("[\u2013\u2212]")
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_VERDICTS = (["yes"], ["no"], ["noanswer"])

type Grader = Callable[[str, Sequence[str]], float]


def exact_match_reward(
    completions: Sequence[Any], answer: Column, still_thinking: Column = None, answer_aliases: Column = None, **_: Any
) -> list[float | None]:
    """1.0 where the short answer has the words of `answer` or of an alias, 0.0 where not, and `None` with no gold."""
    return _scores(exact_match, replies(completions, still_thinking), answer, answer_aliases)


def f1_reward(
    completions: Sequence[Any], answer: Column, still_thinking: Column = None, answer_aliases: Column = None, **_: Any
) -> list[float | None]:
    """The short answer's best word F1 against `answer` and its aliases, and `None` with no gold."""
    return _scores(token_f1, replies(completions, still_thinking), answer, answer_aliases)


def exact_match(answer: str, references: Sequence[str]) -> float:
    """Whether it is one of the references, ignoring case, punctuation and articles."""
    return float(_words(answer) in map(_words, references))


def token_f1(answer: str, references: Sequence[str]) -> float:
    """The best over the references, ignoring case, punctuation and articles. Yes and no must match exactly."""
    given = _words(answer)
    return max(_f1(given, _words(reference)) for reference in references)


def short_answer(reply: str) -> str | None:
    """The normalised words of the one stated answer, or else of the last line. `None` for none or several."""
    texts = set(stated_answers(reply) or reply.strip().splitlines()[-1:])
    if sum(map(len, texts)) > LONGEST_ANSWER:
        return None
    answers = {" ".join(_words(text)) for text in texts} - {""}
    return answers.pop() if len(answers) == 1 else None


def _scores(grader: Grader, texts: Sequence[str], answer: Column, aliases: Column) -> list[float | None]:
    rows = zip(map(short_answer, texts), references(answer, aliases, len(texts)), strict=True)
    return [grader(given or "", golds) if golds else None for given, golds in rows]


def _words(text: str) -> list[str]:
    plain = _FRACTION.sub(r"\1/\2", _MINUS.sub("-", unicodedata.normalize("NFKC", unwrapped(text))))
    words = _PUNCTUATION.sub(r"\1", plain.lower()).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def _f1(given: list[str], wanted: list[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    if not shared or (given != wanted and (given in _VERDICTS or wanted in _VERDICTS)):
        return 0.0
    return 2 * shared / (len(given) + len(wanted))
