"""Imports the large libraries faster."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """torch and transformers make many lasting objects, which the garbage collector would scan again and again."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules and not gc.get_freeze_count():  # what the caller has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # this leaves everything in the oldest generation, which is rarely scanned
        if was_enabled:
            gc.enable()
