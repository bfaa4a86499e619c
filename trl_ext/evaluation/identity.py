"""Tells one reward function or environment from another, so that their samples are never mixed.

An identity is written to files. Settings may hold secrets, so of them it shows only a digest.
"""

import ast
import dis
import hashlib
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from trl_ext.secret_settings import without_secrets

_DIGITS = 12


def name_of(function: Any) -> str:
    return (
        name_of(function.func)
        if isinstance(function, partial)
        else getattr(function, "__name__", type(function).__name__)
    )


def identity(source: Any) -> str:
    """A name, and a digest of the code and plain values behind it: two lambdas share a name."""
    if isinstance(source, str):
        return source
    if isinstance(source, Mapping | list):  # an environment as a recipe names it
        name, parts = str(source.get("name")) if isinstance(source, Mapping) else "mix", _shown(source, depth=3)
    else:
        name, parts = name_of(source), _parts(source, depth=3)
    kind = " with settings" if isinstance(source, Mapping | list | partial) else ""
    return f"{name}{kind} {hashlib.sha256(ascii(parts).encode()).hexdigest()[:_DIGITS]}" if parts else name


def without_settings(stored: str) -> str:
    """Today's form of a stored identity. trl-ext 0.1.0 spelled an environment's settings out."""
    if not stored.startswith(("{", "[")):
        return stored
    try:
        return identity(ast.literal_eval(stored))
    except ValueError, SyntaxError:  # the settings held Python objects
        return found[1] if (found := re.match(r"\{'name': '([\w.:]+)'", stored)) else "mix"


def is_known_by_name_alone(stored: str, current: str, is_old_folder: bool) -> bool:
    """trl-ext 0.1.0 stored a shorter digest, of bytecode, which another version of Python cannot check. For a method or
    an object that is called, it stored none."""
    if found := re.fullmatch(r"(.*) [0-9a-f]{8}", stored):
        return found[1] == current.partition(" ")[0]
    return is_old_folder and stored == current.rpartition(" ")[0]


def _parts(value: Any, depth: int) -> list[Any]:
    if isinstance(value, partial):
        return [_shown(each, depth) for each in (value.func, value.args, value.keywords)]
    attributes = {}
    if callable(value) and not inspect.isfunction(value):  # a method, or an object that is called
        owner, value = (value.__self__, value.__func__) if inspect.ismethod(value) else (value, type(value).__call__)
        attributes = _fixed_attributes(owner)
    if not inspect.isfunction(value):
        return []
    if value.__globals__.get("__name__") == "trl_ext.tools.cache":  # what it remembers is no setting
        return _parts(value.__wrapped__, depth)  # type: ignore[attr-defined]
    enclosed = _enclosed(value)
    if str(value.__module__).startswith(("trl_ext.", "trl.", "torch.")):  # whose code may change with an upgrade
        return [_shown(each, depth) for each in enclosed.values()]
    # What the function assigns to, and containers that can change, are likelier counters and caches than settings.
    used = _variables(value.__code__, "LOAD_GLOBAL") & value.__globals__.keys()
    assigned = _variables(value.__code__, "STORE_GLOBAL", "STORE_DEREF")
    variables = {name: value.__globals__[name] for name in used} | enclosed
    settings = {k: v for k, v in variables.items() if k not in assigned and not isinstance(v, list | dict | set)}
    settings |= {f".{name}": setting for name, setting in attributes.items()}
    return [_shown(each, depth) for each in (value.__code__, value.__defaults__, value.__kwdefaults__, settings)]


def _fixed_attributes(owner: Any) -> dict[str, Any]:
    """An object's plain values that only its constructor sets, as the threshold in `Judge(0.5)`."""
    methods = inspect.getmembers_static(type(owner), inspect.isfunction)
    assigned = {
        each for name, method in methods if "init__" not in name for each in _variables(method.__code__, "STORE_ATTR")
    }
    values = getattr(owner, "__dict__", {}).items()
    return without_secrets({k: v for k, v in values if k not in assigned and isinstance(v, str | int | float)})


def _enclosed(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    return variables


def _variables(code: CodeType, *operations: str) -> set[str]:
    """An inner function has code of its own."""
    inner = (_variables(each, *operations) for each in code.co_consts if isinstance(each, CodeType))
    return {each.argval for each in dis.get_instructions(code) if each.opname in operations}.union(*inner)


def _shown(value: Any, depth: int) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, CodeType):
        tree = _syntax_tree(value)
        return [value.co_code, value.co_names, _shown(value.co_consts, depth)] if tree is None else list(_outline(tree))
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, frozenset | Mapping):  # whose order means nothing
        return sorted(ascii(_shown(each, depth)) for each in (value.items() if isinstance(value, Mapping) else value))
    if isinstance(value, list | tuple):
        return [_shown(each, depth) for each in value]
    return [name_of(value), _parts(value, depth - 1) if depth else None]


def _syntax_tree(code: CodeType) -> ast.AST | None:
    """Unlike bytecode, it stays the same from one version of Python to the next. `None` if there is no source."""
    try:
        module = ast.parse("".join(inspect.findsource(code)[0]))
    except OSError, SyntaxError:
        return None
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]

    def defines_it(node: ast.AST) -> bool:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return (node.name, [*node.decorator_list, node][0].lineno) == (code.co_name, code.co_firstlineno)
        if not isinstance(node, ast.Lambda) or ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
            return False
        first, last = (node.body.lineno, node.body.col_offset), (node.end_lineno, node.end_col_offset)
        return all(first <= start < last for start in starts)  # a line may hold several

    return next(filter(defines_it, reversed(list(ast.walk(module)))), None)


def _outline(tree: ast.AST) -> Iterator[Any]:
    """Leaves out empty fields, since each version of Python adds some."""
    for node in ast.walk(tree):
        yield type(node).__name__
        for name, value in sorted(ast.iter_fields(node)):
            if value is not None and value != []:
                items = value if isinstance(value, list) else [value]
                yield name, [... if isinstance(each, ast.AST) else each for each in items]
