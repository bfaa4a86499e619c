"""Compares expressions by their values at fixed points, and sets and inequalities by math-verify.

math-verify's own test of expressions has an absolute tolerance, and spends long simplifying those that differ.
"""

import hashlib
import random
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from sympy.core.function import AppliedUndef

from trl_ext.rewards.maths.numbers import is_rounding, number_key
from trl_ext.rewards.maths.parsing import parse

_MOST_BITS = 200_000
_STEPPED = (sympy.floor, sympy.ceiling, sympy.Mod, sympy.Max, sympy.Min)
_COUNTING = (sympy.factorial, sympy.binomial)
_BINDING = (sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit)


def equivalent(gold: str, given: str) -> bool:
    if r"\ln" in gold + given:  # beside a natural logarithm, a bare \log is taken for one
        gold, given = (re.sub(r"\\log(?! ?_)", r"\\ln", text) for text in (gold, given))
    a, b = parse(gold), parse(given)
    if a is None or b is None:
        return False
    if isinstance(a, sympy.Eq) and isinstance(b, sympy.Eq):
        a, b = _zero_side(a), _zero_side(b)
        # Equations agree if one is a multiple of the other, which makes their ratio the same at every point.
        ratios = [x / y for x, y in _values(a, b) if not _is_zero(y)]
        is_constant = len(ratios) > 1 and all(_are_equal(ratio, ratios[0]) for ratio in ratios)
        return bool(a.free_symbols) and is_constant and not _is_zero(ratios[0])
    if all(isinstance(one, sympy.Rel) and len(one.free_symbols) == 1 for one in (a, b)):
        a, b = a.doit().as_set(), b.doit().as_set()
    if not (_is_scalar(a) and _is_scalar(b)):
        return math_verify.verify(a, b, allow_set_relation_comp=True, timeout_seconds=None)
    a, b = evaluated(a), evaluated(b)
    if a == b:
        return not a.has(sympy.nan, sympy.zoo)
    is_compared = False
    for x, y in _values(a, b):
        if not (_are_equal(x, y) or ("." in gold + given and is_rounding(abs((x - y).evalf()), abs(x.evalf())))):
            return False
        is_compared = True
    return is_compared


def fingerprint(text: str) -> str:
    """The same for equivalent expressions or equations, and empty if it has no values."""
    parsed = parse(text)
    is_equation = isinstance(parsed, sympy.Eq)
    if not (is_equation or _is_scalar(parsed)):
        return ""
    expression = _zero_side(parsed) if is_equation else evaluated(parsed)
    values = [value for (value,) in _values(expression, is_fixed=True)]
    if is_equation and values:
        values = [value / values[0] for value in values]
    keys = list(map(_key, values))
    return "=" * is_equation + " ".join(keys if len(set(keys)) > 1 else keys[:1]) if keys else ""


def _key(value: Any) -> str:
    parts = [sympy.S.Zero if _is_zero(part) else part for part in value.as_real_imag()]
    parts = [part if part.is_Rational else part.evalf(40) for part in parts]
    if not all(part.is_Number and abs(part) < 10**1000 and (not part or abs(part) * 10**1000 > 1) for part in parts):
        return str(value.evalf(20))
    real, imaginary = (number_key(Fraction(str(part))) for part in parts)
    return real if imaginary == "0" else f"{real}+{imaginary}i"


def _is_scalar(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix


def _zero_side(equation: Any) -> Any:
    return sympy.together(evaluated(equation.lhs) - evaluated(equation.rhs)).as_numer_denom()[0]


def _are_equal(x: Any, y: Any) -> bool:
    """A huge multiple of a disguised zero is noise that hides any difference, so the values must also be close."""
    if not _is_zero(x - y):
        return False
    a, b = x.evalf(60), y.evalf(60)
    return bool(abs(a - b) * 10**30 <= abs(a)) or (_is_zero(x) and _is_zero(y))


def _is_zero(number: Any) -> bool:
    """A zero in disguise evaluates to rounding noise, which shrinks as the precision grows."""
    if number.is_Rational:
        return bool(number == 0)
    rough, fine = (abs(number.evalf(digits, maxn=5 * digits)) for digits in (30, 60))
    return bool(fine == 0 or fine * 10**10 < rough)


def evaluated(expression: Any) -> Any:
    """Exact. A power tower, or any number too large to write out, becomes an unknown named after its form."""
    if expression.has(*_BINDING):
        expression = expression.doit()
    return _rebuilt(expression, _exact, _unknown)


def _exact(atom: Any) -> Any:
    return sympy.Rational(str(atom)) if atom.is_Float else sympy.I if atom == sympy.Symbol("i") else atom


def _unknown(function: Any, arguments: list[Any]) -> Any:
    return sympy.Symbol(hashlib.sha256(f"{function}{sympy.srepr(arguments)}".encode()).hexdigest())


def _rebuilt(expression: Any, atom: Callable[[Any], Any], too_large: Callable[[Any, list[Any]], Any]) -> Any:
    if not expression.args:
        return atom(expression)
    if isinstance(expression, (*_BINDING, sympy.Derivative)):
        return _unknown(expression.func, list(expression.args))
    if isinstance(expression, sympy.UnevaluatedExpr):  # the hundredth of a percentage
        return expression.args[0]
    function, arguments = expression.func, [_rebuilt(part, atom, too_large) for part in expression.args]
    if isinstance(expression, AppliedUndef):
        return _unknown(function, arguments)
    if _bits(function, arguments) > _MOST_BITS:
        return too_large(function, arguments)
    if function is sympy.Pow and arguments[0].is_negative and arguments[1].is_Rational and arguments[1].q % 2:
        return (-1) ** (arguments[1].p % 2) * (-arguments[0]) ** arguments[1]  # the real cube root of -8
    return function(*arguments)


def _bits(function: Any, arguments: list[Any]) -> Any:
    """Roughly how many binary digits the result would have."""
    if function is sympy.Pow and arguments[0] not in (-1, 0, 1):
        count, each = arguments[1], _width(arguments[0])
    elif function in (sympy.exp, sympy.sinh, sympy.cosh):
        count, each = arguments[0], 2
    elif function in (*_COUNTING, sympy.gamma):
        count, each = arguments[-1], max(14, _width(arguments[0]))
    else:
        return 0
    size = abs(count.evalf(5)) if count.is_number else sympy.S.Zero
    return size * each if size.is_Number and size.is_finite else 0


def _width(expression: Any) -> int:
    return max([2, *(max(abs(number.p), number.q).bit_length() for number in expression.atoms(sympy.Rational))])


def _values(*expressions: Any, is_fixed: bool = False) -> Iterator[list[Any]]:
    """Their values at each of several points where all are defined. `is_fixed` takes the same points for any."""
    whole = sympy.Tuple(*expressions)
    is_stepped = whole.has(*_STEPPED) and not is_fixed
    alternates = any(power.base.is_negative for power in whole.atoms(sympy.Pow))
    is_discrete = is_stepped or alternates or whole.has(*_COUNTING)
    is_signed = whole.has(sympy.Abs) and not is_fixed

    def coordinate(atom: Any, point: int) -> Any:
        if not atom.is_Symbol:
            return atom
        draw = random.Random(f"{atom.name} {point}")
        if (is_discrete or is_fixed) and atom.name not in ("x", "y", "z", "t"):
            value = sympy.Integer(draw.randint(2, int(9 * 1.27**point) if is_stepped else 30))
        else:
            value = sympy.Rational(draw.randint(1, 997), 101)
        return -value if is_signed and draw.random() < 0.5 else value

    count = 8 if is_fixed else 24 if is_discrete or is_signed else 5
    for point in range(count if whole.free_symbols else 1):
        values = [_rebuilt(one, lambda atom: coordinate(atom, point), lambda *_: sympy.nan) for one in expressions]  # noqa: B023
        if all(value.is_number and value.evalf().is_finite for value in values):
            yield values
