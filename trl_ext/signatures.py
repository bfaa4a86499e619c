"""Reads the parameters of users' functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Leaves annotations unresolved, since they may name a type that is imported only for a type checker."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
