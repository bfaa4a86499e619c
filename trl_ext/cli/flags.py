"""Command-line flags for a config's fields."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, NoReturn, get_args, get_origin

from trl_ext.cli.recipe_file import read_yaml_value
from trl_ext.errors import InputError, suggest


class OneLineErrors:
    """For a parser, which would otherwise first print the usage of dozens of flags."""

    def error(self, message: str) -> NoReturn:
        raise InputError(message.replace("argument --", "setting --"))


class Parser(OneLineErrors, ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = self.parse_known_args(args, namespace)
        if unknown:
            raise InputError(f"Unknown setting `{unknown[0]}`.{suggest(field_name(unknown[0]), vars(arguments))}")
        return arguments


def field_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("-", "_")


def parser_for(config: Any, command: str, description: str) -> Parser:
    parser = Parser(f"trl-ext {command}", description=description, allow_abbrev=False)
    settings = parser.add_argument_group("settings")
    for field in fields(config):
        required = field.default is MISSING
        text = field.metadata["help"] + ("" if required or field.default is None else " (default: %(default)s)")
        options = {"default": field.default, "required": required, "help": text}
        settings.add_argument(f"--{field.name}", **options | _reading(field.type))
    return parser


def _reading(kind: Any) -> dict[str, Any]:
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind  # the other is `None`
    if kind is bool:
        return {"type": _boolean, "nargs": "?", "const": True}
    if get_origin(kind) is Sequence:
        return {"type": get_args(kind)[0], "nargs": "+"}
    return {"type": _mapping if dict in (kind, get_origin(kind)) else kind}


def _boolean(word: str) -> bool:
    if word.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"{word!r} must be true or false")
    return word.lower() == "true"


def _mapping(text: str) -> Any:
    try:
        return read_yaml_value(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None
