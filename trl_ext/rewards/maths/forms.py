"""Reads an answer's outer form: a list, tuple, interval, union, matrix or single value, and any name given to it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from trl_ext.rewards.maths.quantity import Quantity, read_quantity, verdict
from trl_ext.rewards.maths.spelling import respelt, unmarked

_DEEPEST = 6
_OPENING, _CLOSING = r"\\begin\{\w+\}|\\\{|[(\[{]", r"\\end\{\w+\}|\\\}|[)\]}]"
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d]|,\d)")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{(?:[pb]?matrix|array\} ?\{[lcr| ]*)\}((?:(?!\\begin).)*)\\end\{\w+\} ?[)\]]?")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\||\\mid|:)(.*)\\\}")
_SYMBOL = (
    r"(?:[a-zA-Z]|\\(?!pi|infty|sqrt|frac|times|cdot|sin|cos|tan|log|ln)[a-zA-Z]+)(?:_(?:\w|\\[a-z]+|\{[^{}]*\}))?"
)
_NAME = re.compile(rf"(?:{_SYMBOL}|[',]|\^\{{?(?:\*|\\prime|-1)\}}?|\((?:[\w,]|\\[a-z]+)*\)|\{{\w+\}}|\[\w+\])+")
VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
ORDER = r"<|>|\\le |\\ge "


@dataclass(frozen=True)
class Form:
    kind: str  # "value", "list", "union", "matrix", "ratio", or the two brackets of a tuple or interval
    text: str
    parts: tuple[Form, ...] = ()
    quantity: Quantity = Quantity("")  # noqa: RUF009
    left: str = ""  # of `=` or `\in`, or an inequality's variable
    inequality: str = ""  # how an interval was written, if so


@lru_cache(maxsize=4096)
def read_form(answer: str, commas_group_digits: bool = True) -> Form:
    text = respelt(answer)
    if verdict(text):
        return _value(text)
    # The comma of "Therefore, 18" separates no values.
    text = re.sub(r"\A«[^\d=\\]*(?=\d)", lambda words: words[0].replace(",", " "), text)
    if commas_group_digits and not re.search(r"[(\[](?!«)|\\\{", text):
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    return _read(text, _DEEPEST)


def is_name(text: str) -> bool:
    r"""True of `x`, `f(x, y)`, `\angle ABC` and `(a, b)`, but not of `x + y`."""
    text = re.sub(r"\A\\frac\{d ?(\w)\}\{d ?\w\}", r"\1'", text)
    return len(text) < 60 and bool(
        _NAME.fullmatch(re.sub(r"\\[a-zA-Z]+(?![a-zA-Z_])", _as_letter, unmarked(text)).replace(" ", ""))
    )


def _as_letter(command: re.Match[str]) -> str:
    return "x" if re.fullmatch(_SYMBOL, command[0]) else "!"


def split(text: str, separator: str) -> list[str]:
    """The pieces between the separators that no bracket encloses, with the separators between them."""
    pieces, start, depth = [], 0, 0
    for token in re.finditer(rf"({_OPENING})|({_CLOSING})|({separator})|\\\\", text):
        depth += bool(token[1]) - bool(token[2])
        if token[3] and depth == 0:
            pieces += [text[start : token.start()].strip(), token[3]]
            start = token.end()
    return [*pieces, text[start:].strip()]


def _inside(text: str, opening: str, closing: str) -> str | None:
    """What one pair of brackets around the whole text encloses."""
    if not (whole := re.fullmatch(rf"(?:{opening})(.*?)(?:{closing})", text)):
        return None
    depth = 0
    for token in re.finditer(rf"({_OPENING})|{_CLOSING}", whole[1]):
        depth += 1 if token[1] else -1
        if depth < 0:
            return None
    return whole[1].strip()


def _read(text: str, depth: int) -> Form:
    def each(kind: str, pieces: list[str]) -> Form:
        return Form(kind, text, tuple(_read(piece, depth - 1) for piece in pieces))

    if depth == 0 or not re.search(r"[,=<>:\\{]", text):
        return _value(text)
    if len(items := split(text, ",")[::2]) > 1:
        return _listed(each("list", list(filter(None, items))))
    if len(sides := split(text, r"=|\\in(?![a-z])|\\approx|\\equiv")) > 1:
        return _named(sides, depth)
    if (inner := _inside(text, r"\{", r"\}")) is not None:
        return _read(inner, depth - 1)
    if condition := _SET_BUILDER.fullmatch(text):
        return _read(condition[1].strip(), depth - 1)
    if inner := _inside(text, r"\\\{", r"\\\}"):
        return _listed(each("list", split(inner, ",")[::2]))
    if re.search(r"\\(?:pm|mp)(?![a-z])", text):
        return each("list", [text.replace(r"\pm", one).replace(r"\mp", other) for one, other in ("+-", "-+")])
    if len(pieces := split(text, r"\\cup")[::2]) > 1:
        return each("union", pieces)
    if len(pieces := split(text, ":")[::2]) > 2:  # the parser would divide by each term
        return each("ratio", pieces)
    if matrix := _MATRIX.fullmatch(text):
        rows = [each("()", split(row, "&")[::2]) for row in split(matrix[1], r"\\\\(?:\[\w+\])?")[::2] if row]
        is_vector = len(rows) == 1 or all(len(row.parts) == 1 for row in rows)
        return (
            Form("()", text, sum((row.parts for row in rows), ())) if is_vector else Form("matrix", text, tuple(rows))
        )
    if (inner := _inside(text, r"[(\[]", r"[)\]]")) and len(pieces := split(inner, ",")[::2]) > 1:
        return each(text[0] + text[-1], pieces)
    if text == r"\mathbb{R}":
        return each("()", [r"-\infty", r"\infty"])
    return _interval(text, depth) or _value(text)


def _value(text: str) -> Form:
    return Form("value", text, quantity=read_quantity(text))


def _listed(form: Form) -> Form:
    """Lists within it are spread, and `x < 1 or x > 2` is a union."""
    parts = tuple(
        replace(item, left=item.left or part.left)
        for part in form.parts
        for item in (part.parts if part.kind == "list" and not part.text.startswith(r"\{") else [part])
    )
    if [re.sub("[{}]", "", part.left) for part in parts] == ["x_1", "x_2"]:  # the roots of a quadratic
        parts = tuple(replace(part, left="x") for part in parts)
    is_union = any(part.inequality for part in parts) and len({part.left for part in parts}) == 1
    return replace(form, kind="union" if is_union and len(parts) > 1 else "list", parts=parts)


def _named(sides: list[str], depth: int) -> Form:
    while len(sides) > 1 and sides[-2] == r"\approx" and (len(sides) > 3 or not is_name(sides[0] or "x")):
        sides = sides[:-2]  # the exact value comes before its approximation
    left, right = sides[0] if len(sides) > 1 else "", sides[-1]
    if re.fullmatch(_SYMBOL, right) and not re.search("[a-zA-Z]", left):
        left, right = right, left
    return replace(_read(right, depth - 1), left=unmarked(left))


def _interval(text: str, depth: int) -> Form | None:
    """An inequality in one variable, as the interval that it describes."""
    pieces = split(text, ORDER)
    if all(sign in (">", r"\ge ") for sign in pieces[1::2]):
        pieces = [{">": "<", r"\ge ": r"\le "}.get(piece, piece) for piece in reversed(pieces)]
    is_variable = [bool(re.fullmatch(_SYMBOL, side)) for side in pieces[::2]]
    if is_variable == [True, False]:
        pieces = [r"-\infty", "<", *pieces]
    elif is_variable == [False, True]:
        pieces = [*pieces, "<", r"\infty"]
    elif len(pieces) != 5 or not is_variable[1]:
        return None
    if not {*pieces[1::2]} <= {"<", r"\le "}:
        return None
    brackets = "(["[pieces[1] != "<"] + ")]"[pieces[3] != "<"]
    return Form(
        brackets, text, (_read(pieces[0], depth - 1), _read(pieces[4], depth - 1)), left=pieces[2], inequality=text
    )
