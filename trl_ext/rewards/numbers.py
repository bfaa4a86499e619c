"""Reads the number that a piece of text states. Arithmetic that is left undone states none."""

import re
from fractions import Fraction

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_MAGNITUDES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_NUMBER = rf"-?{_DECIMAL}(?:\s(?:{'|'.join(_MAGNITUDES)})\b)?"
_OPERATOR = r"(?:[-+*/x\u00d7\u00f7]|\\times|\\cdot|\\div|plus|minus|times)"
_LINK = rf"[\s()]*(?:{_OPERATOR}|[=,]|,?\s*(?:or|maybe|perhaps))[\s()]*"
# Numbers joined into a calculation or a list, which may break off at an operator.
_CHAIN = re.compile(rf"(?<![\w.]){_NUMBER}(?:{_LINK}{_NUMBER})*(?:\s*(?:[+*=]|{_OPERATOR}\s*\Z))?")
_UNDONE = re.compile(rf"[\d}})]\s*{_OPERATOR}(?!\s*10\s*\^)\s*[\d(]")


def plain_number(text: str) -> Fraction | None:
    """The value of a text that is one decimal number and nothing else."""
    if not re.fullmatch(_NUMBER, text):
        return None
    digits, *magnitude = text.split()
    return Fraction(digits.replace(",", "")) * (_MAGNITUDES[magnitude[0]] if magnitude else 1)


def stated_number(prose: str, first: bool) -> Fraction | None:
    """The result of the first or last calculation in `prose`. A lone number is a calculation too."""
    chains = _CHAIN.findall(prose)
    if not chains:
        return None
    result = chains[0 if first else -1].rpartition("=")[2].strip(" \t\n()")
    numerator, slash, denominator = (part.strip() for part in result.partition("/"))
    if not slash:
        return plain_number(result)
    above, below = plain_number(numerator), plain_number(denominator)
    # 3/4 is a number, but 48/2 is a division still to do.
    return above / below if above is not None and below and above % below else None


def has_undone_arithmetic(latex: str) -> bool:
    """Whether what follows the last `=` still adds or multiplies numbers. Fractions and powers of ten do not count."""
    return bool(_UNDONE.search(latex.rpartition("=")[2].replace("/", " over ")))
