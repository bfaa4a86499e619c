"""Config fields that `HfArgumentParser` can explain and JSON can save."""

from dataclasses import field
from typing import Any

import numpy as np


def setting(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


def use_plain_numbers(config: object) -> None:
    """Sweeps often give NumPy's, which pass every check and would only fail when the results are saved."""
    for name, value in vars(config).items():
        if isinstance(value, list | tuple):
            setattr(config, name, type(value)(map(_plain, value)))
        else:
            setattr(config, name, _plain(value))


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value
