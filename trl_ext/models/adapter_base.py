"""What PEFT does not save about the model under an adapter, although the adapter is another model without it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from trl_ext.atomic_write import atomic_write
from trl_ext.errors import InputError

FILE = "adapter_base.json"
_CONTEXT_SETTINGS = ("rope_parameters", "max_position_embeddings")


@dataclass(frozen=True)
class BaseChanges:
    """How the base in training differed from its files."""

    quantization_config: dict[str, Any] | None = None
    text_config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            return cls(**json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged, or from a newer trl-ext: {error}") from error


def embedding_keys(model: Any) -> dict[str, Any]:
    """The names under which PEFT may store the input and output embeddings whole, each with its layer."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    parts = ("weight", "bias", "base_layer.weight", "token_adapter.base_layer.weight")
    return {f"{name}.{part}": layer for name, layer in model.named_modules() if layer in layers for part in parts}


def complete_adapter_folder(model: Any, folder: str, state_dict: Any = None, trust_remote_code: bool = False) -> None:
    """To be called after a PEFT model's `save_pretrained`, with the same `state_dict`."""
    model.generation_config.save_pretrained(folder)
    adapter = model.active_peft_config
    try:
        stored = AutoConfig.from_pretrained(
            adapter.base_model_name_or_path, revision=adapter.revision, trust_remote_code=trust_remote_code
        )
    except OSError, ValueError:  # a base that was built in memory has no files to differ from
        return
    was, now = stored.get_text_config(), model.config.get_text_config()
    if was.vocab_size != now.vocab_size:
        _add_embeddings(model, Path(folder, "adapter_model.safetensors"), state_dict or model.state_dict())
    quantization = None if hasattr(stored, "quantization_config") else model.config.to_dict().get("quantization_config")
    context = {name: getattr(now, name) for name in _CONTEXT_SETTINGS if getattr(now, name, 0) != getattr(was, name, 0)}
    Path(folder, FILE).write_text(json.dumps(asdict(BaseChanges(quantization, context)), indent=2), encoding="utf-8")


def _add_embeddings(model: Any, file: Path, state_dict: Any) -> None:
    """PEFT leaves out resized embeddings in a vision wrapper, and the output's if LoRA targets only the input's."""
    weights = load_file(file)
    if missing := (embedding_keys(model).keys() & state_dict.keys()) - weights.keys():
        with atomic_write(file) as unfinished:
            save_file(weights | {key: state_dict[key].clone() for key in missing}, unfinished, {"format": "pt"})
