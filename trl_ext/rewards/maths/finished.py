"""Says which expressions are finished. Working any other out for the model would pay it for copying the question."""

import re
from collections.abc import Iterator
from typing import Any

import sympy

from trl_ext.rewards.maths.algebra import evaluated
from trl_ext.rewards.maths.numbers import TOO_LONG, is_finished_number, plain_number
from trl_ext.rewards.maths.parsing import parse

_COUNTING = (sympy.Pow, sympy.factorial, sympy.binomial)
_CONTAINERS = (sympy.Interval, sympy.FiniteSet, sympy.Complement, sympy.Tuple, sympy.ImmutableMatrix, sympy.And)


def is_as_finished(gold: str, given: str) -> bool:
    """Whether the answer leaves no kind of work undone that the gold has done."""
    if isinstance(parse(given), sympy.Expr) and _variables(given) - _variables(gold):
        return False  # they cancel, which is work too
    if plain_number(gold) is not None:
        # The gold is either too long to write out, or the rounding of a number that has no exact decimal.
        has_excuse = TOO_LONG.search(gold) or not evaluated(parse(given)).is_Rational
        return bool(has_excuse) and is_finished(given, closed_forms=True)
    if is_finished(gold, closed_forms=False) and not parse(gold).has(sympy.Function):
        return is_finished(given, closed_forms=False)
    return is_finished(given, closed_forms=True) or not is_finished(gold, closed_forms=True)


def is_finished(text: str, closed_forms: bool) -> bool:
    r"""With `closed_forms`, powers, factorials and functions of numbers may stand: `2^{10}`, `9!`, `\ln 2`."""
    fractions = re.findall(r"\\frac\{\d+\}\{\d+\}", text)  # the parser divides these out
    return all(map(is_finished_number, fractions)) and _is_finished(sympy.sympify(parse(text)), closed_forms)


def _variables(text: str) -> set[Any]:
    return parse(text).free_symbols - {sympy.Symbol("i")}


def _is_finished(node: Any, closed_forms: bool) -> bool:
    parts = getattr(node, "args", ())
    match node:
        case _ if not parts or _is_power_of_ten(node):
            return True
        case sympy.Add():
            parts = list(_terms(node))
            is_done = not node.is_Matrix and _are_unlike(parts, closed_forms)
        case sympy.Mul() | sympy.Pow(exp=-1):
            parts = [factor for factor, _ in _factors(node)]
            is_done = _is_multiplied_out(list(_factors(node)))
        case sympy.Pow() | sympy.Function():
            is_done = _may_stand(node, closed_forms)
        case sympy.Rel():  # an equation, or an inequality that is solved for its variable
            is_done = node.is_Equality or any(a.is_Symbol and not b.has(a) for a, b in (parts, parts[::-1]))
        case sympy.Union():
            is_done = sympy.Union(*parts).is_Union
        case _:
            is_done = isinstance(node, _CONTAINERS)
    return bool(is_done) and all(_is_finished(part, closed_forms) for part in parts)


def _is_power_of_ten(node: Any) -> bool:
    return bool(node.func is sympy.Pow and node.base == 10 and node.exp.is_Integer and abs(node.exp) > 1)


def _terms(node: Any) -> Iterator[Any]:
    for term in node.args:
        yield from _terms(term) if term.is_Add else [term]


def _are_unlike(terms: list[Any], closed_forms: bool) -> bool:
    """Whether no two of them add up to one. A bracket of numbers counts as its terms, and one with variables as one."""
    values = [evaluated(term) for term in terms if not (closed_forms and _has_closed_form(term))]
    count = sum(len(sympy.Add.make_args(value)) if value.is_number else 1 for value in values if value != 0)
    return len(sympy.Add.make_args(sympy.Add(*values))) >= count


def _has_closed_form(term: Any) -> bool:
    return any(
        part.is_number and part.args[-1] != -1 and evaluated(part).is_Rational for part in term.atoms(*_COUNTING)
    )


def _factors(node: Any, power: int = 1) -> Iterator[tuple[Any, int]]:
    """Each with 1 if it is above the fraction's bar, and -1 if it is below."""
    if node.is_Mul or node.is_MatMul:
        for factor in node.args:
            yield from _factors(factor, power)
    elif node.is_Pow and node.exp == -1:
        yield from _factors(node.base, -power)
    elif node.is_Rational:
        yield from ((sympy.Integer(n), side) for n, side in ((abs(node.p), power), (node.q, -power)) if n != 1)
    else:
        yield node, power


def _is_multiplied_out(factors: list[tuple[Any, int]]) -> bool:
    """At most one number and one root of a number on each side of the bar, and one bracket of numbers or matrix."""
    numbers = [(factor, side) for factor, side in factors if factor.is_Number]
    kinds: list[Any] = [side for _, side in numbers]
    for factor, side in factors:
        if factor.is_Matrix:
            kinds += ["matrix"] * (1 if side == 1 else 2)
        elif factor.is_Pow and factor.base.is_Number and factor.exp == sympy.S.Half:
            kinds.append(("root", side))
        elif (factor.is_Add and evaluated(factor).is_number) or factor == sympy.Symbol("i"):
            kinds.append("bracket")
    divides = len(numbers) == 2 and sympy.Mul(*(number**side for number, side in numbers)).is_Integer
    return len(set(kinds)) == len(kinds) and not divides


def _may_stand(node: Any, closed_forms: bool) -> bool:
    """Whether a power or a function has a variable, is an irrational root, or is a closed form that is allowed."""
    if node.has(sympy.ImmutableMatrix) or (node.is_Pow and (node.exp in (0, 1) or node.base == 1)):
        return False
    if not (value := evaluated(node)).is_number:
        return True
    is_root = node.is_Pow and not evaluated(node.exp).is_Integer
    if is_root or not isinstance(node, _COUNTING):
        return not value.is_Rational and (closed_forms or is_root or node.func is sympy.exp)
    return closed_forms
