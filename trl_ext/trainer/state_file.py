"""Our part of a checkpoint: one safetensors file, with JSON in its header. Nothing is pickled."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trl_ext.errors import InputError

FILE_NAME = "trl_ext_state.safetensors"
FORMAT_VERSION = 1
START_AFRESH = "Resume from another checkpoint, or start a new run with this one as the model."

type Sections = Mapping[str, Mapping[str, Tensor]]


def write_state(path: Path, values: Mapping[str, Any], sections: Sections) -> None:
    tensors, storages = {}, set()
    for section, named in sections.items():
        for name, tensor in named.items():
            tensor = tensor.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[f"{section}/{name}"] = tensor.clone() if storage in storages else tensor  # none may be shared
            storages.add(storage)
    text = json.dumps(values)
    save_file(tensors, path, {"format_version": str(FORMAT_VERSION), "values": text, "crc": _checksum(text, tensors)})


def read_state(path: Path) -> tuple[dict[str, Any], Sections]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
            version = int(header["format_version"])
            readable = file.keys() if version <= FORMAT_VERSION else []
            tensors = {key: file.get_tensor(key).clone() for key in readable}
        if version <= FORMAT_VERSION and header["crc"] != _checksum(header["values"], tensors):
            raise ValueError("its checksum does not match")
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). {START_AFRESH}") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, from a newer trl-ext. Upgrade trl-ext.")
    sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        section, name = key.split("/", 1)
        sections[section][name] = tensor
    return json.loads(header["values"]), sections


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)
