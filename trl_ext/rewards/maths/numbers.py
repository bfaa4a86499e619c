"""Reads and compares numbers exactly, with no algebra."""

import re
from fractions import Fraction

# Longer exponents would take Python long to expand.
_DECIMAL = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(?:[eE]([-+]?\d{1,3})|(?:\\times|\\cdot|\*)10\^(\d|\{[-+]?\d{1,3}\}))?")
_FRACTION = re.compile(r"(?:(\d+)(?=\\))?(?:\\frac\{(-?\d+)\}\{(-?\d+)\}|(\d+)/(\d+))")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")
_UNDONE = re.compile(r"(?:[\d})\]%]|\d\|) ?(?:[-+*]|\\times|\\cdot|\\div)[-+ |\[{]*(?:\.?\d|\(|\\frac)")


def plain_number(text: str) -> Fraction | None:
    """The value of a text that is one decimal number or one fraction, and nothing else."""
    if re.search(r"\d \d", text):
        return None
    text = text.replace(" ", "")
    sign, text = -1 if text.startswith("-") else 1, text[text.startswith(("-", "+")) :]
    if decimal := _DECIMAL.fullmatch(text):
        return sign * Fraction(decimal[1]) * Fraction(10) ** int((decimal[2] or decimal[3] or "0").strip("{}"))
    if (fraction := _FRACTION.fullmatch(text)) and (below := int(fraction[3] or fraction[5])):
        return sign * (int(fraction[1] or 0) + Fraction(int(fraction[2] or fraction[4]), below))
    if repeating := _REPEATING.fullmatch(text):
        whole, fixed, period = repeating.groups()
        return sign * (int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return None


def is_rounding(difference: float | Fraction, size: float | Fraction) -> bool:
    """Whether a decimal is right to six places. The relative bound keeps very small numbers apart."""
    return bool(difference * 10**6 < 1 and difference * 10**5 <= size)


def number_key(value: Fraction) -> str:
    """The same for a number and its rounding to six places, or to five digits if it is small."""
    places = 6
    if value and abs(value) < Fraction(1, 10):
        places = 4 + len(str(int(1 / abs(value))))
    return str(round(value, places))


def has_undone_arithmetic(text: str) -> bool:
    """Whether it still adds or multiplies numbers, or is a division like 48/2 or 1.5/2.

    A form with a power counts as closed, and so does a function of one number, such as a root or an absolute value.
    """
    if re.fullmatch(r"[\d.]+(?:/[\d.]+)+", division := re.sub(r"[-() ]", "", text)) and not _UNDONE.search(text):
        return (quotient := plain_number(division)) is None or quotient.denominator == 1
    return "^" not in text and bool(_UNDONE.search(text))
