"""The model under evaluation: its tokenizer, where its replies end, and what tells it from other models."""

import copy
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trl_ext.collect.chat_template import ChatTemplate
from trl_ext.errors import InputError
from trl_ext.evaluation.config import EvalConfig
from trl_ext.models.loading import SavedModel
from trl_ext.models.support import context_length, has_fast_bfloat16

_PROBES, _PROBE_BYTES = 256, 4096


def read_chat_template(path: str) -> str:
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"`chat_template_path` is {path}, but must be a Jinja file.")
    return file.read_text(encoding="utf-8-sig")


class EvaluatedModel:
    """Reads no weights from a name or folder, so that bad input is found before the slow part."""

    def __init__(self, model: Any, tokenizer: Any, config: EvalConfig) -> None:
        self.config = config
        hub_options = {"revision": config.model_revision, "trust_remote_code": config.trust_remote_code}
        if isinstance(model, str | os.PathLike):
            model = SavedModel(model, **hub_options)
            self.name = model.name
            tokenizer = model.processor() if tokenizer is None else tokenizer
        elif hasattr(model, "generate"):
            options = ("model_revision", "dtype", "load_in_4bit", "use_cpu", "use_vllm")
            config.refuse("on a model that is loaded already, as opposed to a name or a folder", *options)
            self.name = model.name_or_path
            tokenizer = SavedModel(self.name, **hub_options).processor() if tokenizer is None else tokenizer
        else:
            raise InputError(f"`model` is {model!r:.80}, but must be a name, a folder or a language model.")
        self.source: Any = model
        """A `SavedModel`, or the caller's loaded model."""
        if config.chat_template_path is not None:
            tokenizer = copy.deepcopy(tokenizer)  # it may be the caller's
            tokenizer.chat_template = read_chat_template(config.chat_template_path)
        declared = model.generation_config.eos_token_id
        declared = declared if isinstance(declared, list) else [declared]
        self.template = ChatTemplate(tokenizer, declared, config.chat_template_kwargs or {})
        self.tokenizer = self.template.tokenizer
        for option in config.chat_template_kwargs or ():
            if str(option) not in str(self.template.processor.chat_template):
                raise InputError(f"`chat_template_kwargs` has `{option}`, which the chat template does not read.")
        self.context_length = config.vllm_max_model_length or context_length(model)

    def load(self) -> Any:
        if not isinstance(self.source, SavedModel):
            return self.source
        config = self.config
        use_cpu = config.use_cpu or not torch.accelerator.is_available()
        dtype = config.dtype or ("bfloat16" if has_fast_bfloat16(use_cpu) else "float32")
        options: dict[str, Any] = {"dtype": dtype, "device_map": "cpu" if use_cpu else "auto"}
        if config.load_in_4bit and not self.source.base_changes.quantization_config:
            nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
            options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **nf4)
        return self.source.load(**options)

    def fingerprint(self) -> str:
        """From a spread of the weights, so that training on into the same folder changes it, and moving it does not."""
        digest = hashlib.sha256(str(self.template.processor.chat_template).encode())
        for part in self._parts():
            digest.update(part)
        return digest.hexdigest()[:20]

    def settings_digest(self) -> str:
        """Of what changes a model's replies although its weights stay the same."""
        stops = self.template.stop_ids(is_chat=False)
        rope = getattr(self.source.config.get_text_config(), "rope_parameters", None)
        is_quantized = isinstance(self.source, SavedModel) and bool(self.source.base_changes.quantization_config)
        settings = json.dumps([sorted(stops), len(self.tokenizer), rope, is_quantized], sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()[:20]

    def _parts(self) -> Iterator[bytes]:
        model = self.source
        if not isinstance(model, SavedModel):
            yield str([getattr(module, "disable_adapters", None) is True for module in model.modules()]).encode()
            yield str(getattr(model, "peft_config", None) and model.active_adapter).encode()
            for weight in model.parameters():
                spread = weight.detach().flatten()[:: weight.numel() // _PROBES + 1]
                yield spread.to("cpu", torch.float32).numpy().tobytes()
            return
        text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type)
        is_wrapped = model.adapter and any("language_model." in key for key in model.adapter_shapes)
        if is_wrapped and text_only not in (model.config.architectures or ()):
            yield b"applied"  # trl-ext 0.1.0 left such an adapter out, so the samples that it saved are the base's
        for name in dict.fromkeys([model.name, model.base]):
            if not os.path.isdir(name):
                file = model.find("config.json" if name == model.base else "adapter_config.json", name)
                yield Path(str(file)).parent.name.encode()  # the cache names the folder after the commit
                continue
            for path in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("*model*.bin")]):
                with path.open("rb") as weights:
                    for start in range(0, size := path.stat().st_size, size // _PROBES + 1):
                        weights.seek(start)
                        yield weights.read(_PROBE_BYTES)
