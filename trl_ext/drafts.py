"""Replaces a file whole, so that an interruption leaves the one before."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_SUFFIX = ".partial"


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Where to write. It becomes `path` if the block succeeds, and is deleted if not."""
    draft = path.with_name(path.name + DRAFT_SUFFIX)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
