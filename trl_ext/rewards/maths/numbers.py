"""Reads and compares numbers exactly, with no algebra."""

import re
from fractions import Fraction

# Longer exponents would take Python long to expand.
_EXPONENT = r"10\^(\d|\{[-+]?\d{1,3}\})"
_DECIMAL = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)(?:[eE]([-+]?\d{{1,3}})|(?:\\times|\\cdot|\*){_EXPONENT})?")
_FRACTION = re.compile(r"(\d+)?\\frac\{(-?\d+)\}\{(-?\d+)\}|\(?(-?\d+)\)?[/:]\(?(-?\d+)\)?")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")
TOO_LONG = re.compile(r"(?<![.\d])\d{13}")  # to be written out, where a closed form is known


def plain_number(text: str) -> Fraction | None:
    """The value of a text that is one decimal number or one fraction, and nothing else."""
    if re.search(r"\d \d", text):
        return None
    sign, text = _signed(text)
    if decimal := _DECIMAL.fullmatch(text):
        return sign * Fraction(decimal[1]) * Fraction(10) ** int((decimal[2] or decimal[3] or "0").strip("{}"))
    if (fraction := _FRACTION.fullmatch(text)) and (below := int(fraction[3] or fraction[5])):
        return sign * (int(fraction[1] or 0) + Fraction(int(fraction[2] or fraction[4]), below))
    if repeating := _REPEATING.fullmatch(text):
        whole, fixed, period = repeating.groups()
        return sign * (int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return None


def is_finished_number(text: str) -> bool:
    """False of a plain number that hides a division, like 48/2, or a sum, like the mixed number 3 7/2."""
    if not (fraction := _FRACTION.fullmatch(_signed(text)[1])):
        return True
    above, below = int(fraction[2] or fraction[4]), int(fraction[3] or fraction[5])
    return 0 < above < below if fraction[1] else below in (0, 1) or above == 0 or above % below != 0


def _signed(text: str) -> tuple[int, str]:
    text = re.sub(r"\A[(\[](.*)[)\]]\Z", r"\1", text.replace(" ", ""))
    digits = text[text.startswith(("-", "+")) :]
    return -1 if text.startswith("-") else 1, rf"1*{digits}" if re.fullmatch(_EXPONENT, digits) else digits


def is_rounding(difference: float | Fraction, size: float | Fraction) -> bool:
    """Whether a decimal is right to six places. The relative bound keeps very small numbers apart."""
    return bool(difference * 10**6 < 1 and difference * 10**5 <= size)


def number_key(value: Fraction) -> str:
    """The same for a number and its rounding to six places, or to five digits if it is small."""
    places = 6
    if value and abs(value) < Fraction(1, 10):
        places = 4 + len(str(int(1 / abs(value))))
    return str(round(value, places))
