"""Answers that are numbers, where a number can be read in two ways."""

import re
from collections.abc import Mapping

from trl_ext.errors import InputError, require_choice
from trl_ext.row_files import Row

_FIRST_INDEX = {"index_from_0": 0, "index_from_1": 1}
_CONTINENTAL = re.compile(r"\W{0,3}(?:[1-9]\d{0,2}(?:[.\s]\d{3})+(?:,\d+)?|\d+,\d+)(?:[eE][-+]?\d+)?[^\d,)\]}]{0,8}")
_DECIMAL_POINT = re.compile(r"-?\d*\.\d+")
_DOUBTS = {
    "decimal": "whose comma or point can be read in two ways. Set `answer_format` to `decimal_comma` if 2,5 means 2.5 "
    "and 1.000 means 1000, or to `text` to keep answers as they are written",
    "index": "which may be an option's text or index. Set `answer_format` to `text`, `index_from_0` or `index_from_1`",
}


class NumberReader:
    """Notes the first answer that is in doubt. Another answer, which only one reading fits, settles the file."""

    def __init__(self, answer_format: str | None) -> None:
        if answer_format is not None:
            require_choice("answer_format", answer_format, ("text", "decimal_comma", *_FIRST_INDEX))
        self._format = answer_format
        self._doubts: dict[str, tuple[str, str] | None] = {}

    def read(self, answer: str, row: Row, is_published: bool) -> str:
        if self._format in _FIRST_INDEX:
            raise InputError(f"has no options, though `answer_format` is `{self._format}`")
        if self._format == "decimal_comma" and _CONTINENTAL.fullmatch(answer):
            return re.sub(r"[.\s](?=\d{3})", "", answer).replace(",", ".")
        if self._format is None and row.separator != "," and not is_published:
            if _CONTINENTAL.fullmatch(answer):
                if re.search(r"\b0,\d\d|\.\d{3},", answer):  # no file with decimal points holds these
                    raise InputError(f"has the answer {answer!r}, {_DOUBTS['decimal']}")
                self._doubts.setdefault("decimal", (row.place, answer))
            elif _DECIMAL_POINT.fullmatch(answer):
                self._doubts["decimal"] = None
        return answer

    def first_index(self, answers: list[str], options: Mapping[str, str], is_index: bool, place: str) -> int | None:
        """What a multiple-choice answer counts from, if it is a position."""
        answer = "".join(answers).strip()
        if self._format is not None or (is_index and answer.isdecimal()):
            return _FIRST_INDEX.get(self._format or "index_from_0")
        if answer in map(str, range(len(options) + 1)) and answer not in options:
            self._doubts.setdefault("index", (place, answer))
        elif answer in options.values():
            self._doubts["index"] = None
        return None

    def refuse_doubts(self, source: str) -> None:
        for kind, first in self._doubts.items():
            if first:
                raise InputError(f"{first[0].capitalize()} of {source} has the answer {first[1]!r}, {_DOUBTS[kind]}.")
