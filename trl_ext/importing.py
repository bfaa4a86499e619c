"""Imports the large libraries faster."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def imported(name: str) -> ModuleType:
    """torch and transformers make a million lasting objects, which the garbage collector would scan again and again."""
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not gc.get_freeze_count():  # what the caller has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # this leaves everything in the oldest generation, which is rarely scanned
        gc.enable()
