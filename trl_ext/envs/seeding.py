"""Randomness that depends on seeds alone, since episodes run side by side in threads."""

from collections.abc import Callable
from functools import lru_cache, wraps
from random import Random
from threading import Lock


def stream(purpose: str, seed: int) -> Random:
    """A generator that is independent of those for other purposes, even at an equal seed."""
    return Random(f"{purpose} {seed}")  # text is seeded through SHA-512, so every process agrees


def or_fresh(seed: int | None) -> int:
    return Random().getrandbits(31) if seed is None else seed


def computed_once[T](function: Callable[..., T]) -> Callable[..., T]:
    """Caches recent results. `lru_cache` alone would let a group's episodes all compute the same one at once."""
    cached = lru_cache(maxsize=4096)(function)
    lock = Lock()  # one for all arguments: pure Python would not run in parallel anyway

    @wraps(function)
    def locked(*arguments: object) -> T:
        with lock:
            return cached(*arguments)

    return locked
