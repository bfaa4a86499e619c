"""Reads YAML 1.2, in which `1e-6` is a number and `no` is a word. What it would read other than as typed is refused."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, Event, NodeEvent, ScalarEvent

from trl_ext.errors import InputError

MAX_SIZE, MAX_VALUES, MAX_DEPTH = 1_000_000, 10_000, 32
QUOTING = "To keep text as typed, put it in single quotes, as in 'Answer in \\boxed{}.'"
_FLAG_WORDS = ("yes", "no", "on", "off")
_TEXT_SETTINGS = ("system", "prompt", "template")
_COMMENT = re.compile(r":?[ \t]+#")
# Inside double quotes, YAML turns the start of each of these into a control character.
_COMMAND = re.compile(r"\\\\|(\\[abefvLNP_0]\w*|\\[rt][a-z]+|\\n(?:e[gq]?|[iu]|ot(?:in)?|abla|mid|[gl]eq|ewline)\b)")


def load_yaml(text: str, checked_depth: int) -> Any:
    """Below `checked_depth` no field's type tells what `no` means, and whatever took it for a flag would read true."""
    try:
        _check(text, checked_depth)
        return YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:  # the last two: a date such as 2024-13-01, a list as a key
        # The library's whole message quotes the line and the value, which may be a secret.
        problem = str(getattr(error, "problem", None) or error).partition(" with value ")[0]
        place = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"{problem}{place}. {QUOTING}") from None


def dump_json(value: Any) -> str:
    """JSON that `load_yaml` reads back, whatever letters follow a line break or a tab."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return re.sub(r"\\[\\bfnrt]", lambda escape: f"\\u{ord(json.loads(f'"{escape[0]}"')):04x}", text)


def _check(text: str, checked_depth: int) -> None:
    depth = values = characters = 0
    before = None
    for event in _expanded_events(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        values += isinstance(event, NodeEvent)
        characters += len(getattr(event, "value", ""))
        if depth > MAX_DEPTH:
            raise InputError(f"its lists and mappings are nested more than {MAX_DEPTH} deep, which is the limit.")
        if values > MAX_VALUES or characters > MAX_SIZE:
            raise InputError(
                f"with any aliases written out, it is over the limit of {MAX_VALUES:,} values or {MAX_SIZE:,} "
                "characters. Keep data in a file of its own."
            )
        if isinstance(event, ScalarEvent):
            _check_scalar(event, before or event, text, may_be_flag=depth > checked_depth)
            before = event


def _expanded_events(text: str) -> Iterator[Event]:
    """The parser's events, with each alias replaced by the events of the value that it stands for."""
    seen: list[Event] = []
    unfinished: list[tuple[str | None, int]] = []
    anchored: dict[str | None, slice] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        events = [event]
        if isinstance(event, AliasEvent):
            if event.anchor not in anchored:
                raise InputError(f"the alias in line {event.start_mark.line + 1} names no earlier value. {QUOTING}")
            events = seen[anchored[event.anchor]]
        elif isinstance(event, NodeEvent):
            anchored.pop(event.anchor, None)  # or a value could hold itself
            unfinished.append((event.anchor, len(seen)))
        if isinstance(event, ScalarEvent | CollectionEndEvent):
            anchor, start = unfinished.pop()
            anchored[anchor] = slice(start, len(seen) + 1)
        seen += events
        yield from events


def _check_scalar(scalar: ScalarEvent, key: ScalarEvent, text: str, may_be_flag: bool) -> None:
    start, end, line = scalar.start_mark.index, scalar.end_mark.index, scalar.end_mark.line + 1
    if scalar.style == '"' and (command := next(filter(None, _COMMAND.findall(text, start, end)), None)):
        raise InputError(
            f"in double quotes, `{command}` in line {line} starts with a control character. {QUOTING} If you mean a "
            "line break, write \\x0a, and for a tab \\x09."
        )
    if scalar.style or scalar.value.lower() in ("null", "~", "true", "false"):
        return
    if may_be_flag and scalar.value.lower() in _FLAG_WORDS:
        raise InputError(
            f"`{scalar.value}` in line {line} may be a flag or a word. Write true or false, or put it in quotes."
        )
    is_prose = " " in scalar.value or (key.value.endswith(_TEXT_SETTINGS) and not text.startswith(":", end))
    last = scalar.end_mark if scalar.value else key.end_mark  # an empty value has no place of its own
    if is_prose and _COMMENT.match(text, last.index):
        raise InputError(f"the `#` in line {last.line + 1} starts a comment, which may cut its text short. {QUOTING}")
