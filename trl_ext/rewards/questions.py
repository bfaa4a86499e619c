"""Grades short answers to questions, by their words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.rewards.extraction import LONGEST_ANSWER, stated_answers
from trl_ext.rewards.latex import unwrapped
from trl_ext.rewards.rows import Column, references, replies

_EMPHASIS = re.compile(r"(?<![\w*])\*([^*]+)\*(?![\w*])|(?<!\w)\*\*|\*\*(?!\w)")
_LAYOUT = re.compile(r"\A\s*(?:(?:#+|>) (?=[^\W\d]{2})|<([^\W\d][^<>]*)>\.?\s*\Z)")  # "# Paris", "> Paris", "<Paris>"
_SPACED_OPERATOR = re.compile(r" ?([<>=^]|!=) ?| ([+*]) |(?<=\b\w) ([-/]) (?=\w\b)|(?<=\d) ([-/:]) (?=\d)")
# Only the punctuation of prose is dropped. Any other symbol is part of the answer, as in B+, C# and x<0.
_PROSE = r"""[-.,:;!?'"`()\[\]{}/\\$%&*_\u2010-\u201f\u00ab\u00bb\u3001\u3002\u300a-\u300f]"""
_MEANINGFUL = [
    r"(?<!\w)-(?=[\\$.]*\d|\w\b)",  # -3, -x
    r"(?<=\w)-(?!\S{0,3}\w)",  # B-
    r"(?<![\w.])\.(?=\d)",  # .5
    rf"(?<=\d)(?!,\d{{3}}\b){_PROSE}(?=\d)",  # 3-1, 3:1, 3.1, but not 3,100
    r"(?<=\b\w)[-/](?=\w\b)",  # x-y
    r"(?<=\b\w)\*|(?<=[\w)])\*(?=[\w(])",  # A*, 2*x
    r"!(?==)",
    r"[(\[](?=-?[\d.]+, ?-?[\d.]+[)\]]\Z)|(?<=\d)\]\Z",  # [0, 1)
]
_PUNCTUATION = re.compile(rf"({'|'.join(_MEANINGFUL)})|{_PROSE}")
_MINUS = re.compile("[\u2013\u2212]")
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_VERDICTS = (["yes"], ["no"], ["noanswer"])
_HEDGES = {"or", "not", "maybe", "perhaps", "possibly", "either", "vs", "versus"}
_FUNCTION_WORDS = {"of", "and", "in", "on", "at", "to", "for", "by", "from", "with", "is"}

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
    plain = _LAYOUT.sub(r"\1", _EMPHASIS.sub(r"\1", plain))
    plain = _SPACED_OPERATOR.sub(r"\1\2\3\4", " ".join(plain.lower().split()))
    words = _PUNCTUATION.sub(r"\1", plain).split()
    # An article stands before something, so the last word, as in "Vitamin A", is none.
    return [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:] or text.split()


def _f1(given: list[str], wanted: list[str]) -> float:
    """Nothing is earned by naming alternatives, or by words that any guess might share with the gold."""
    shared = Counter(given) & Counter(wanted)
    is_hedged = bool(_HEDGES & {*given} - {*wanted})
    if given != wanted and (is_hedged or shared.keys() <= _FUNCTION_WORDS or given in _VERDICTS or wanted in _VERDICTS):
        return 0.0
    return 2 * shared.total() / (len(given) + len(wanted))
