"""Command-line flags for configs' fields, spelled as in TRL's own scripts."""

import re
from argparse import ArgumentTypeError, HelpFormatter
from collections.abc import Sequence
from typing import Any, NoReturn, get_args, get_origin, override

from transformers.hf_argparser import HfArgumentParser, string_to_bool

from trl_ext.cli.recipe_file import read_yaml_value
from trl_ext.errors import InputError, suggest


class Parser(HfArgumentParser):
    def __init__(self, configs: Any, command: str, description: str | None = None, **options: Any) -> None:
        options |= {"prog": f"trl-ext {command}", "description": description, "formatter_class": HelpFormatter}
        super().__init__(configs, allow_abbrev=False, **options)

    @override
    def add_argument(self, *names: str, **options: Any) -> Any:
        kind = options.get("type")
        if get_origin(kind) is Sequence:
            options |= {"type": get_args(kind)[0], "nargs": "+"}
        elif dict in (kind, get_origin(kind)):
            options["type"] = _mapping
        elif kind is string_to_bool:
            options["type"] = _boolean
        if kind and options.get("default") is not None:
            options["help"] = f"{options.get('help', '')} (default: %(default)s)"
        return super().add_argument(*names, **options)

    @override
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = self.parse_known_args(args, namespace)
        if unknown:
            raise InputError(f"Unknown setting `{unknown[0]}`.{suggest(field_name(unknown[0]), vars(arguments))}")
        return arguments

    @override
    def error(self, message: str) -> NoReturn:
        """Without the usage of dozens of flags."""
        raise InputError(re.sub(r"argument (--\w+)[^:]*", r"setting \1", message))


def field_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("-", "_")


def _boolean(word: str) -> bool:
    try:
        return string_to_bool(word)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{word!r} must be true or false") from None


def _mapping(text: str) -> Any:
    try:
        return read_yaml_value(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None
