"""Errors that the user can mend, and messages that are safe to show."""

import logging
import math
import re
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real

_URL_PASSWORD = re.compile(r"(?<=://)[^\s/?#]+(?=@)")
_URL_KEY = re.compile(r"""([?&][\w-]*(?:key|token|secret|password|auth|sig|signature)=)[^\s&'"]+""", re.IGNORECASE)


class _SafeMessage(Exception):
    def __str__(self) -> str:
        return safe_text(super().__str__())


class InputError(_SafeMessage, ValueError):
    """A setting, file or row that cannot be used. The message names it and the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known name, with a leading space, or nothing."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def printable(text: str) -> str:
    """With control characters spelled out, so that a terminal or a plot shows them and does not obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def safe_text(text: str) -> str:
    """For a message that may quote anything: printable lines, without the credentials of any URL."""
    text = _URL_KEY.sub(r"\1***", _URL_PASSWORD.sub("***", text))
    return "\n".join(map(printable, text.split("\n")))


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg, record.args = safe_text(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = safe_text(logging.Formatter().formatException(record.exc_info))
    return True


# A logger's filter does not cover its children, so every module logs under this one name.
logging.getLogger("trl_ext").addFilter(_make_safe)


def require_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"`{setting}` is {value!r}, but must be one of: {', '.join(choices)}.")


def require_count(setting: str, value: int, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise InputError(f"`{setting}` is {value!r}, but must be a whole number of at least {least}.")


def require_number(setting: str, value: float, least: float = -math.inf, most: float = math.inf) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and least <= value <= most):
        raise InputError(f"`{setting}` is {value!r}, but must be a finite number from {least} to {most}.")


def require_flag(setting: str, value: bool) -> None:
    if not isinstance(value, bool):  # YAML reads `no` as text, which would count as true
        raise InputError(f"`{setting}` is {value!r}, but must be true or false.")


class ServiceDown(_SafeMessage, ConnectionError):
    """From a tool or an environment that cannot work at all. Unlike other failures, it stops the run at once."""


class RewardError(RuntimeError):
    """A reward function raised. Its own error is the cause."""
