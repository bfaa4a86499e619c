"""Grades mathematical answers, on `math-verify`."""

import re
import threading
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import math_verify

from trl_ext.rewards.extraction import closing_sentence, marked_answers, visible_reply

MAX_ANSWER_CHARACTERS = 2000
_TIME_LIMIT_SECONDS = 5
_TINY = 1e-3
_PLAIN_NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?")
_WORDS = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}\s")
_CANDIDATES = re.compile(r"\d\W*\s(?:or|maybe|perhaps)\s\W*\d")


def math_reward(completions: Sequence[Any], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """1.0 where a completion's final answer equals `answer`, 0.0 where not, and `None` for an unreadable gold."""
    texts = [c if isinstance(c, str) else c[-1].get("content") or "" for c in completions]
    return [_grade(text, gold) for text, gold in zip(texts, answer, strict=True)]


def _grade(text: str, gold: Any) -> float | None:
    gold = "" if gold is None else _trim(str(gold))
    if not gold or not (_PLAIN_NUMBER.fullmatch(gold) or _parse_latex(gold)):
        return None
    reply = visible_reply(text)
    if marked := {_trim(candidate) for candidate in marked_answers(reply)}:
        # Listing several candidates earns nothing.
        return float(all(_equals(gold, c, is_prose=_is_prose(c) and c != gold) for c in marked))
    return float(_equals(gold, closing_sentence(reply), is_prose=True))


def _equals(gold: str, candidate: str, is_prose: bool) -> bool:
    if len(candidate) > MAX_ANSWER_CHARACTERS or (is_prose and _CANDIDATES.search(candidate)):
        return False
    if _PLAIN_NUMBER.fullmatch(gold) and _PLAIN_NUMBER.fullmatch(candidate):
        return Fraction(gold.replace(",", "")) == Fraction(candidate.replace(",", ""))
    if candidate == gold:
        return True
    expected = _parse_latex(gold)
    given = math_verify.parse(candidate, parsing_timeout=_time_limit()) if is_prose else _parse_latex(candidate)
    return math_verify.verify(expected, given, timeout_seconds=_time_limit()) and not _tiny_and_unequal(expected, given)


def _tiny_and_unequal(expected: list[Any], given: list[Any]) -> bool:
    """math-verify's tolerance is absolute, so it takes all very small numbers for equal."""
    if not all(getattr(parsed[0], "is_number", False) for parsed in (expected, given)):
        return False
    a, b = expected[0].evalf(), given[0].evalf()
    if not (a.is_Number and b.is_Number) or max(abs(a), abs(b)) >= _TINY:
        return False
    return bool(abs(a - b) > _TINY * max(abs(a), abs(b)))


@lru_cache(maxsize=4096)
def _parse_latex(answer: str) -> list[Any]:
    # Unboxed, math-verify picks a fragment: 3 out of `3\sqrt{13}`.
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return math_verify.parse(rf"$\boxed{{{answer}}}$", config, parsing_timeout=_time_limit())


def _trim(answer: str) -> str:
    return re.sub(r"(?<!\\)\$", "", answer).strip().removesuffix(".").strip()


def _is_prose(answer: str) -> bool:
    return "\\" not in answer and bool(_WORDS.search(answer + " ")) and any(map(str.isdigit, answer))


def _time_limit() -> Any:
    """math-verify keeps time with a signal, which only the main thread can receive."""
    return _TIME_LIMIT_SECONDS if threading.current_thread() is threading.main_thread() else None
