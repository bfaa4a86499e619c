"""Our part of a checkpoint: one safetensors file, with JSON in its header. Nothing is pickled."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from trl_ext.errors import InputError
from trl_ext.plugin import Plugin

FILE_NAME = "trl_ext_state.safetensors"
FORMAT_VERSION = 1
_START_AFRESH = "Resume from another checkpoint, or start a new run with this one as the model."


def save_state(folder: str, plugins: Sequence[Plugin], values: dict[str, Any]) -> None:
    tensors = {f"{_name(p)}/{key}": tensor.contiguous() for p in plugins for key, tensor in p.state_dict().items()}
    header = {"format": FORMAT_VERSION, "plugins": [_name(plugin) for plugin in plugins], "values": values}
    save_file(tensors, Path(folder, FILE_NAME), metadata={"trl_ext": json.dumps(header)})


def load_state(folder: str, plugins: Sequence[Plugin]) -> dict[str, Any] | None:
    """Restore the plugins that keep state, and return the saved values; `None` for a checkpoint of stock TRL."""
    path, names = Path(folder, FILE_NAME), [_name(plugin) for plugin in plugins]
    if not path.exists():
        if plugins:
            raise InputError(f"{path} is missing, so {' and '.join(names)} cannot be restored. {_START_AFRESH}")
        return None
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["trl_ext"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). {_START_AFRESH}") from error
    if header["format"] > FORMAT_VERSION:
        raise InputError(f"{path} has format {header['format']}, from a newer trl-ext. Upgrade trl-ext.")
    if header["plugins"] != names:
        raise InputError(
            f"{path} holds the state of {header['plugins']}, but this run needs that of {names}. Use the same "
            "plugins, or start a new run with this checkpoint as the model."
        )
    for plugin, name in zip(plugins, names, strict=True):
        prefix = f"{name}/"
        plugin.load_state_dict({k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)})
    return header["values"]


def _name(plugin: Plugin) -> str:
    return type(plugin).__name__
