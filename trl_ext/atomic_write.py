"""Replaces a file whole, so that an interruption leaves the one before."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Where to write. It becomes `path` if the block succeeds, and is deleted if not."""
    unfinished = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
