"""Keeps tokens and passwords among a run's settings out of the files that it writes."""

import re
from collections.abc import Callable
from typing import Any, Self

from trl_ext.errors import safe_text

_SECRET_NAME = re.compile(r"(hub_|hf_|\w*auth_|access_)?token|(\w+[_-])?(api[_-]?key|password|secret)|authorization")


class Secret(str):
    """Works as the string does, but is pickled as `None`. transformers pickles the config at every save and push."""

    __slots__ = ()

    def __reduce_ex__(self, _protocol: Any) -> tuple:
        return type(None), ()

    def __deepcopy__(self, _memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__


def mentions_secret(text: str) -> bool:
    """For a command line, whose values may be YAML."""
    names = re.findall(r"\w+", text.lower().replace("--", " ").replace("-", "_"))
    return any(map(_SECRET_NAME.fullmatch, names)) or _has_url_credentials(text)


def replaced_secrets(args: Any, replace: Callable[[str], Any]) -> dict[str, Any]:
    """The settings that hold a secret, at any depth, each with its secrets replaced."""
    holding = {name: value for name, value in vars(args).items() if _holds_secret(name, value)}
    return {name: _replaced(name, value, replace) for name, value in holding.items()}


def without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    return _replaced("", settings, lambda _: "<hidden>")


def _holds_secret(name: Any, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_holds_secret(*item) for item in value.items())
    if isinstance(value, list):
        return any(_holds_secret(name, item) for item in value)
    return isinstance(value, str) and bool(_SECRET_NAME.fullmatch(str(name).lower()) or _has_url_credentials(value))


def _has_url_credentials(text: str) -> bool:
    return safe_text(text).count("***") > text.count("***")


def _replaced(name: Any, value: Any, replace: Callable[[str], Any]) -> Any:
    if not _holds_secret(name, value):
        return value
    if isinstance(value, list):
        return [_replaced(name, item, replace) for item in value]
    return {k: _replaced(k, v, replace) for k, v in value.items()} if isinstance(value, dict) else replace(value)
