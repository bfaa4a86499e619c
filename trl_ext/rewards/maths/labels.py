"""Classes of equivalent answers. Each answer gets a key, since thousands cannot be compared pair by pair."""

import re
from collections.abc import Callable, Sequence

from trl_ext.rewards.corrections import concluded
from trl_ext.rewards.maths.final_answers import final_answers
from trl_ext.rewards.maths.forms import VARIABLE, Form, is_name, read_form
from trl_ext.rewards.maths.matching import as_share
from trl_ext.rewards.maths.numbers import is_finished_number, number_key, plain_number
from trl_ext.rewards.maths.pool import POOL

_Key = str | tuple
_Fingerprint = Callable[[str], str]


def math_labels(replies: Sequence[str], seconds: float) -> list[str | None]:
    """Each class is labelled with its first member's answer."""
    given = [final_answers(concluded(reply)) for reply in replies]
    forms = {answer: read_form(answer) for answers in given for answer in answers}
    wanted: dict[str, str] = {}
    for form in forms.values():
        _key(form, lambda text: wanted.setdefault(text, text))
    fingerprints = dict(zip(wanted, POOL.run("fingerprint", [[text] for text in wanted], seconds), strict=True))
    keys = {
        answer: _key(form, lambda text: fingerprints[text] or text.replace(" ", "")) for answer, form in forms.items()
    }
    labels: dict[_Key, str] = {}
    return [
        labels.setdefault(keys[answers[0]], answers[0]) if _is_one_answer(answers, keys) else None for answers in given
    ]


def _is_one_answer(answers: Sequence[str], keys: dict[str, _Key]) -> bool:
    """An answer like "17 or 18" is two candidates, whereas "x = 1 or x = 2" and "1, 2" are one answer in two parts."""
    is_hedged = any(
        re.search(r"\b(?:or|maybe|perhaps|possibly)\b", answer)
        and not re.search(r"[=<>]|\\[lg]e", answer)
        and keys[answer][:1] == ("list",)
        for answer in answers
    )
    return len({keys[answer] for answer in answers}) == 1 and not is_hedged


def _key(form: Form, fingerprint: _Fingerprint) -> _Key:
    if form.kind == "value":
        return _value_key(form, fingerprint)
    parts = [_key(part, fingerprint) for part in form.parts]
    if form.kind not in ("list", "union"):
        return (form.kind, *parts)
    if len({part.left for part in form.parts if part.left}) > 1:  # x = 1, y = 2
        return ("()", *(key for _, key in sorted(zip(form.parts, parts, strict=True), key=lambda pair: pair[0].left)))
    return parts[0] if len(set(parts)) == 1 else (form.kind, frozenset(parts))


def _value_key(form: Form, fingerprint: _Fingerprint) -> _Key:
    quantity = form.quantity
    if not quantity.value:
        return quantity.words
    if not is_name(form.left) and VARIABLE.search(form.left):
        return fingerprint(f"{form.left} = {quantity.value}")
    value = as_share(quantity)
    if not is_finished_number(quantity.value):  # 48/2 is graded apart from 24, so it must not speak for it
        return ("unfinished", value)
    number = plain_number(value)
    return fingerprint(value) if number is None else number_key(number)
