"""Lists and objects that a table holds as text."""

import ast
import re
from typing import Any

from trl_ext.data.json_rows import decode_json
from trl_ext.errors import InputError

_MESSAGES = re.compile(r"""\[\s*\{.*["'](?:role|from)["']:""", re.DOTALL)
# NumPy, and so `Dataset.to_csv`, prints a list without commas. Python would join its strings into one.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w}])(\s+(?=['"{\w-]))?""")


def unpacked(column: str, value: Any, may_be_text: bool) -> Any:
    """From JSON, or as Python prints it. Where the column `may_be_text`, only a list of messages is read."""
    if not isinstance(value, str) or not (_MESSAGES.match(value) if may_be_text else value.startswith(("[", "{"))):
        return value
    try:
        return decode_json(value)
    except ValueError:
        pass
    try:
        parsed = ast.literal_eval(_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), value))
    except ValueError, SyntaxError, TypeError:
        parsed = None
    if not isinstance(parsed, list | dict):
        raise InputError(f"has {value!r:.60} in `{column}`, which is no readable list or object. Write it as JSON")
    return parsed
