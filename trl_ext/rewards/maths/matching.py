"""Decides whether final answers match a gold. Whatever needs algebra is put to the function that it is given."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from trl_ext.rewards.maths.forms import ORDER, VARIABLE, Form, is_name, read_form
from trl_ext.rewards.maths.numbers import TOO_LONG, is_finished_number, is_rounding, plain_number
from trl_ext.rewards.maths.quantity import Quantity
from trl_ext.rewards.maths.spelling import unmarked

_QUALIFIED = re.compile(r"\b(?:not|no|never|than|except|between|odd|even|at least|at most|twice|half)\b")
_COMPOUND = re.compile(rf"{ORDER}|\\(?:cup|cap|setminus|backslash|ne|begin)\b|\\\}}")
# The parser works some of these out as it reads them, and the others can take long.
_OPERATION = re.compile(r"\\(?:sum|prod|i+nt|oint|lim|gcd|lcm|det)(?![a-z])|\{vmatrix|\\Gamma ?\(|\|_|[)}]\^\{?T")
_CLOCK = re.compile(r"\d\d?:[0-5]\d")


@dataclass(frozen=True)
class Matcher:
    equivalent: Callable[[str, str], bool]

    def matches(self, golds: Sequence[str], answers: Sequence[str]) -> bool:
        return any(self._matches(gold, answers) for gold in golds)

    def _matches(self, gold: str, answers: Sequence[str]) -> bool:
        wanted, given = read_form(gold), [read_form(answer) for answer in answers]
        # Several answers are either candidates that must all be right, or the parts of the gold.
        if all(self._same(wanted, form) for form in given):
            return True
        parts = Form("list", "", tuple(item for form in given for item in _items(form)))
        if len(given) > 1 and self._same(wanted, parts):
            return True
        # 100,200 is one number or two, and the other side shows which.
        ungrouped = read_form(gold, False), read_form(", ".join(answers), False)
        is_ambiguous = all(form.kind == "list" for form in ungrouped) and len(_items(wanted)) != len(parts.parts)
        return is_ambiguous and len(ungrouped[0].parts) == len(ungrouped[1].parts) and self._same(*ungrouped)

    def _same(self, gold: Form, given: Form) -> bool:
        if gold.left and given.left and not _same_name(gold.left, given.left):
            if (renamed := _renamed(given, gold.left)) is not None:
                return self._same(gold, renamed)
            if is_name(gold.left) and not VARIABLE.search(gold.quantity.value):
                # For x = 5, `2 + 3 = 5` shows its work, whereas `2x = 10` is still to be solved.
                return not (is_name(given.left) or VARIABLE.search(given.left)) and self._same_form(gold, given)
            equations = [f"{form.left} = {form.quantity.value}" for form in (gold, given)]
            return gold.kind == given.kind == "value" and self.equivalent(*equations)
        if gold.left and not given.left and not is_name(gold.left) and re.search("[a-zA-Z]", gold.left):
            return given.kind == "list" and self._same_items([gold], given.parts)
        if given.left and not gold.left and given.text == "0" and not is_name(given.left):
            return not VARIABLE.search(given.left) and gold.text == "0"
        return self._same_form(gold, given)

    def _same_form(self, gold: Form, given: Form) -> bool:
        kinds = {gold.kind, given.kind}
        if kinds == {"value"} and not any(re.search(ORDER, form.text) for form in (gold, given)):
            return self._same_quantity(gold.quantity, given.quantity)
        if kinds == {"list", "()"} and _may_lack_brackets(gold, given):
            return self._in_order(gold.parts, given.parts)
        if "list" in kinds and "union" not in kinds:
            names = [part.left for part in gold.parts]
            if gold.kind == "list" and all(names) and len({*names}) > 1 and not any(part.left for part in given.parts):
                return self._in_order(gold.parts, given.parts)
            return self._same_items(_items(gold), _items(given))
        if "union" in kinds and kinds <= {"union", "list"}:
            if self._same_items(gold.parts, given.parts):
                return True
        elif (len(kinds) == 1 and gold.parts) or (kinds == {"()", "[]"} and len(gold.parts) > 2):
            return self._in_order(gold.parts, given.parts)
        texts = [unmarked(form.text) for form in (gold, given)]
        if _tight(texts[0]) == _tight(texts[1]):
            return True
        # Sets, inequalities and matrices may be equal although their forms differ.
        are_compound = all(form.parts or _COMPOUND.search(form.text) for form in (gold, given))
        return are_compound and bool(kinds & {"value", "union"}) and self.equivalent(*texts)

    def _in_order(self, gold: Sequence[Form], given: Sequence[Form]) -> bool:
        return len(gold) == len(given) and all(map(self._same, gold, given, strict=True))

    def _same_items(self, gold: Sequence[Form], given: Sequence[Form]) -> bool:
        """In any order. A repeated item does no harm, unless the gold counts repeats."""
        unmatched = list(gold)
        for item in given:
            # Trying the same spelling first spares most lists any algebra.
            unmatched.sort(key=lambda wanted: _tight(wanted.text) != _tight(item.text))
            if match := next((wanted for wanted in unmatched if self._same(wanted, item)), None):
                unmatched.remove(match)
            elif len(set(gold)) < len(gold) or not any(self._same(wanted, item) for wanted in gold):
                return False
        return bool(given) and not unmatched

    def _same_quantity(self, gold: Quantity, given: Quantity) -> bool:
        if given.option and (gold.option or re.fullmatch("[A-Z]", gold.value)):
            return given.option == (gold.option or gold.value)
        if gold.option and gold.option == given.value:
            return True
        if not (gold.value and given.value):
            letters = [_tight(side.words + side.value).lower() for side in (gold, given)]
            return letters[0] == letters[1] != ""
        if gold.words != given.words and ((gold.words and given.words) or _QUALIFIED.search(gold.words + given.words)):
            return False
        if any(a and b and a != b for a, b in ((gold.unit, given.unit), (gold.base, given.base))):
            return False
        if is_finished_number(gold.value) and not is_finished_number(given.value):
            return False
        if gold.is_percentage == given.is_percentage:
            return self._same_value(gold.value, given.value)
        # A question that asks for a percentage may have a bare gold, but a gold below 1 is a fraction of the whole.
        is_share = given.is_percentage and 0 < (plain_number(gold.value) or 0) < 1
        return self._same_value(*map(as_share, (gold, given))) or (
            not is_share and self._same_value(gold.value, given.value)
        )

    def _same_value(self, gold: str, given: str) -> bool:
        if _tight(gold) == _tight(given):
            return True
        if _CLOCK.fullmatch(gold) and _CLOCK.fullmatch(given):
            return gold.lstrip("0") == given.lstrip("0")
        a, b = plain_number(gold), plain_number(given)
        if a is not None and b is not None:
            return a == b or ("." in gold + given and is_rounding(abs(a - b), max(abs(a), abs(b))))
        if a is not None and not _may_be_a_formula(gold, given):
            return False
        return (bool(_OPERATION.search(gold)) or not _OPERATION.search(given)) and self.equivalent(gold, given)


def as_share(quantity: Quantity) -> str:
    """The value, over a hundred if it is a percentage."""
    if not quantity.is_percentage:
        return quantity.value
    if re.fullmatch(r"-?[\d.]+", quantity.value):
        return f"{quantity.value}e-2"
    return f"({quantity.value})/100" if (number := plain_number(quantity.value)) is None else str(number / 100)


def _may_be_a_formula(number: str, given: str) -> bool:
    """A gold that is a number asks for one, unless it may be rounded, or is too long and the formula is short."""
    return bool(re.search(r"\.\d{4}", number) or (TOO_LONG.search(number) and not re.search(r"\d{7}", given)))


def _items(form: Form) -> tuple[Form, ...]:
    return tuple(replace(part, left=part.left or form.left) for part in form.parts) if form.kind == "list" else (form,)


def _tight(text: str) -> str:
    return re.sub(r"([_^])\{(\w)\}", r"\1\2", re.sub(r"(?<!\d) | (?!\d)", "", text))


def _may_lack_brackets(gold: Form, given: Form) -> bool:
    """Whether a bare list may stand for a tuple. A gold's two bare numbers are more likely roots than a point."""
    listed, bracketed = (gold, given) if gold.kind == "list" else (given, gold)
    if bracketed.inequality or listed.text.startswith(r"\{") or any(part.kind != "value" for part in listed.parts):
        return False
    return listed is given or len(gold.parts) > 2 or all(part.left for part in gold.parts)


def _same_name(gold: str, given: str) -> bool:
    r"""`m` may be short for `m_{\max}`, and `f` for `f(x)`. `y` may stand for a function of x."""
    short, long = sorted((re.sub(r"[{} ]", "", name) for name in (gold, given)), key=len)
    is_short_for = long.startswith((f"{short}_", f"{short}(")) or (
        short == "y" and re.fullmatch(r"[a-zA-Z]\(x\)", long)
    )
    return short == long or (is_name(gold) and is_name(given) and bool(is_short_for))


def _renamed(given: Form, name: str) -> Form | None:
    """`f(m) = 2m` as `f(n) = 2n`, and `x < 5` as `k < 5`."""
    if given.inequality and is_name(name):
        return replace(given, left=name)
    old, new = (re.fullmatch(r"([a-zA-Z]) ?\(([a-z])\)", text) for text in (given.left, name))
    if not (old and new and old[1] == new[1]) or new[2] in re.sub(r"\\[a-zA-Z]+", "", given.text):
        return None
    text = re.sub(rf"(\\[a-zA-Z]+)|{old[2]}", lambda found: found[1] or new[2], given.text)
    return replace(read_form(text), left=name)
