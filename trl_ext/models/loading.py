"""Loads a model or an adapter from a folder or the Hub."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils import cached_file

from trl_ext.errors import InputError
from trl_ext.models import adapter_base

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "trust_remote_code")
_TRAINED_DEQUANTIZED = ("mxfp4", "fp8", "mxfp8")


class WeightsMismatch(InputError):
    """Saved weights that do not fill the model, which would be left partly untrained or random."""


def holds_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def holds_whole_model(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


class SavedModel:
    """A model or an adapter by its folder or Hub name. No weights are read before `load`, so bad input is found early.

    Args:
        options: As for `from_pretrained`. Only those that find the files count: `revision`, `token` and the like.
    """

    def __init__(self, name: str | os.PathLike[str], **options: Any) -> None:
        self.name = self.base = os.path.expanduser(name)
        self._options = {option: options[option] for option in _HUB_OPTIONS if option in options}
        self.adapter: Any = None
        """The adapter's config, if `name` is one."""
        self.base_changes = adapter_base.BaseChanges()
        _check_folder(Path(self.name))
        with self._explaining_errors():
            if found := self.find("adapter_config.json"):
                from peft import PeftConfig

                self.adapter = PeftConfig.from_pretrained(os.path.dirname(found))
                self.base = self.adapter.base_model_name_or_path or ""
                if found := self.find(adapter_base.FILE):
                    self.base_changes = adapter_base.BaseChanges.read(found)
            self.config: Any = AutoConfig.from_pretrained(self.base, **self.hub_options(self.base))
        self.config.get_text_config().update(self.base_changes.text_config)

    def hub_options(self, name: str) -> dict[str, Any]:
        """For `self.name` or `self.base`, each of which has its own revision."""
        return self._options if name == self.name else self._options | {"revision": self.adapter.revision}

    def find(self, file: str, name: str | None = None) -> str | None:
        """The local path of one of the model's files, if it has that file."""
        name = name or self.name
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(name, file, **self.hub_options(name), **lenient)

    def owner_of(self, file: str) -> str:
        """An adapter's own tokenizer and stop tokens come before those of its base."""
        return self.name if self.find(file) else self.base

    def processor(self, **options: Any) -> Any:
        """What TRL's trainer renders prompts with: a vision model's processor, and otherwise the tokenizer."""
        source = self.owner_of("tokenizer_config.json")
        has_processor = self.find("processor_config.json", source) or self.find("preprocessor_config.json", source)
        kind = AutoProcessor if has_processor and self.config.get_text_config() is not self.config else AutoTokenizer
        with self._explaining_errors():
            return kind.from_pretrained(source, **self.hub_options(source), **options)

    @cached_property
    def generation_config(self) -> Any:
        with self._explaining_errors():
            found = self.find("generation_config.json") or self.find("generation_config.json", self.base)
            if found is None:
                return GenerationConfig.from_model_config(self.config)
            return GenerationConfig.from_pretrained(os.path.dirname(found))

    @cached_property
    def adapter_shapes(self) -> dict[str, torch.Size]:
        """Of the adapter's weights, by their names in the base."""
        from peft import load_peft_weights

        with self._explaining_errors():
            weights = load_peft_weights(self.name, device="cpu", **self._peft_options())
        return {key.removeprefix("base_model.model."): weight.shape for key, weight in weights.items()}

    def load(self, is_trainable: bool = False, **options: Any) -> Any:
        """The model, in the class that TRL's trainer picks. `options` go to its `from_pretrained`."""
        options = {option: value for option, value in options.items() if option not in _HUB_OPTIONS}
        architecture = _architecture(self.config)
        if self.adapter is None:
            return self._load_base(architecture, options)
        if options.get("quantization_config") is None:
            options["quantization_config"] = self._quantization_in_training()
        try:
            return self._with_adapter(self._load_base(architecture, options), is_trainable)
        except WeightsMismatch:
            if self.config.get_text_config() is self.config:
                raise
        # The adapter may have been trained on a vision wrapper's language model alone.
        return self._with_adapter(self._load_base(AutoModelForCausalLM, options), is_trainable)

    def _quantization_in_training(self) -> Any:
        stored = getattr(self.config, "quantization_config", None) or {}
        if stored.get("quant_method") in _TRAINED_DEQUANTIZED:
            return AutoQuantizationConfig.from_dict(stored | {"dequantize": True})
        recorded = self.base_changes.quantization_config
        return recorded and AutoQuantizationConfig.from_dict(recorded)

    def _load_base(self, architecture: Any, options: dict[str, Any]) -> Any:
        options = {option: value for option, value in options.items() if value is not None}
        if self.base_changes.text_config:
            options["config"] = copy.deepcopy(self.config)
        options |= self.hub_options(self.base) | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        with self._explaining_errors():
            model, report = architecture.from_pretrained(self.base, **options)
        if random := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
            raise WeightsMismatch(
                f"The weights in {self.base} do not match its config.json: {len(random):,} are missing or have another "
                f"shape, such as `{random[0]}`. Save or download the model again."
            )
        if not model.can_generate():
            raise InputError(f"{self.base} is a `{type(model).__name__}`, which cannot generate text.")
        model.generation_config = copy.deepcopy(self.generation_config)
        return model

    def _with_adapter(self, base: Any, is_trainable: bool) -> Any:
        """Not merged: in bfloat16 that would round away much of what the adapter has learnt."""
        from peft import PeftModel

        self._match_vocabulary(base)
        options = {"is_trainable": is_trainable, "strict_adapter_check": "ignore", **self._peft_options()}
        options["key_mapping"] = getattr(base, "_checkpoint_conversion_mapping", None)
        try:
            model = PeftModel.from_pretrained(base, self.name, **options)
            report = model.load_adapter(self.name, "default", **options)  # only this call tells what matched
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, KeyError, ValueError) as error:
            raise self._adapter_mismatch(" ".join(str(error).split())[:300]) from error
        # PEFT stores a resized embedding of `modules_to_save` twice, and its own strict check trips over the copy.
        if stray := [key for key in (*report.missing_keys, *report.unexpected_keys) if ".modules_to_save." not in key]:
            raise self._adapter_mismatch(f"{len(stray):,} weights are missing or left over, such as `{stray[0]}`.")
        return model

    def _match_vocabulary(self, base: Any) -> None:
        """An adapter holds the embeddings whole if tokens were added to them."""
        layers, shapes = adapter_base.embedding_keys(base), self.adapter_shapes
        sizes = {layer.weight: shapes[key][0] for key, layer in layers.items() if key in shapes}
        if size := next((size for weight, size in sizes.items() if size != len(weight)), None):
            if any(layer.weight not in sizes for layer in layers.values()):
                raise self._adapter_mismatch("Its vocabulary has another size, and it lacks one of the two embeddings.")
            base.resize_token_embeddings(size, mean_resizing=False)

    def _adapter_mismatch(self, cause: str) -> WeightsMismatch:
        return WeightsMismatch(
            f"The weights of the adapter {self.name} do not match its base, {self.base}. Check that "
            "`base_model_name_or_path` in adapter_config.json names the model that it was trained on. "
            f"The cause: {cause}"
        )

    def _peft_options(self) -> dict[str, Any]:
        return {option: value for option, value in self._options.items() if option != "trust_remote_code"}

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, SafetensorError) as error:
            base = f", an adapter on {self.base!r}" if self.adapter else ""
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"Cannot load the model {self.name!r}{base}. Give a Hub id (run `hf auth login` for a private one), or "
                f"a folder with a model or an adapter, and its tokenizer. The cause: {cause}"
            ) from error


def _architecture(config: Any) -> Any:
    """The class that saved the weights. For a vision wrapper, `AutoModelForCausalLM` names its modules differently."""
    if named := getattr(transformers, (config.architectures or [""])[0], None):
        return named
    is_custom_wrapper = AutoModelForImageTextToText.__name__ in (getattr(config, "auto_map", None) or ())
    return AutoModelForImageTextToText if is_custom_wrapper else AutoModelForCausalLM


def _check_folder(folder: Path) -> None:
    if holds_adapter(folder) and holds_whole_model(folder):
        raise InputError(f"{folder} holds both an adapter and a whole model. Move one of them to another folder.")
    is_empty = not (holds_adapter(folder) or (folder / "config.json").is_file())
    if is_empty and (saved := list(folder.glob("checkpoint-*"))):
        latest = max(saved, key=lambda path: (len(path.name), path.name))
        raise InputError(f"{folder} holds no final model. Name one of its checkpoints, such as {latest}.")
