"""The versioned files of a run. Each is replaced whole, so that an interruption leaves the one before."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trl_ext.atomic_write import atomic_write
from trl_ext.errors import InputError

RESULTS, CHECKPOINT, POLICY = "results.json", "checkpoint.safetensors", "policy.safetensors"
_STAMP = {"format": "trl-ext-control", "version": 1}


def stamped(contents: dict[str, Any]) -> dict[str, Any]:
    return _STAMP | contents


def write_results(folder: Path, results: dict[str, Any]) -> dict[str, Any]:
    results = stamped(results)
    with atomic_write(folder / RESULTS) as unfinished:
        unfinished.write_text(
            json.dumps(results, indent=1, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8"
        )
    return results


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as unfinished:
        save_file(tensors, unfinished, {"header": json.dumps(stamped(header))})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("header", "{}"))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a dictionary
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if (found := {key: header.get(key) for key in _STAMP}) != _STAMP:
        raise InputError(f"{path} is marked {found}, but this release reads {_STAMP}.")
    return tensors, header
