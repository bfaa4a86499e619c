"""Errors that the user can mend."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A setting, file or row that cannot be used. The message names it and the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known name, with a leading space, or nothing."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def require_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"`{setting}` is {value!r}, but must be one of: {', '.join(choices)}.")
