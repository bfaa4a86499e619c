"""The settings of an evaluation."""

import json
from dataclasses import dataclass, fields
from typing import Any

from trl_ext.collect.episode_config import LoopConfig
from trl_ext.errors import InputError, require_choice, require_count, require_flag, require_number
from trl_ext.fields import setting, use_plain_numbers

MOST_SAMPLES = 65_536
_SHAPING_SAMPLES = (
    *("max_completion_length", "temperature", "top_p", "top_k", "min_p", "chat_template_kwargs", "seed"),
    *("max_turns", "max_turn_length", "max_observation_length", "dtype", "load_in_4bit", "vllm_max_model_length"),
    *("system_prompt", "chat_template_path"),
)


@dataclass(kw_only=True)
class EvalConfig(LoopConfig):
    num_samples: int = setting(8, "Samples of each problem: the n of pass@k, for k up to n.")
    max_completion_length: int = setting(1024, "The most tokens after the prompt.")
    temperature: float = setting(1.0, "0 takes the likeliest token.")
    top_p: float = setting(1.0, "1 turns this filter off.")
    top_k: int = setting(0, "0 turns this filter off.")
    min_p: float = setting(0.0, "0 turns this filter off.")
    seed: int = setting(0, "Of the sampling.")
    chat_template_path: str | None = setting(None, "A Jinja file, as for a base model that has no chat template.")
    chat_template_kwargs: dict[str, Any] | None = setting(None, "As YAML, such as `{enable_thinking: false}`.")
    pass_threshold: float = setting(1.0, "The reward from which a sample is correct.")
    batch_size: int | None = setting(None, "Samples drawn and saved together; by default 64, or 2,048 with vLLM.")
    disable_tqdm: bool = setting(False, "Show no progress bar.")

    eval_size: int | None = setting(None, "The first so many problems of each set; by default all, or 64 states.")
    dataset_split: str | None = setting(None, "Of a Hub dataset; by default the one held out.")
    dataset_config: str | None = setting(None, "The configuration of a Hub dataset.")
    prompt_column: str | None = setting(None, "For a layout that is not recognised.")
    answer_column: str | None = setting(None, "For a layout that is not recognised.")
    prompt_template: str | None = setting(None, "Builds each problem from columns, as in `{passage} {question}`.")
    answer_format: str | None = setting(None, "How to read answers that are numbers, if the loader asks.")
    system_prompt: str | None = setting(None, "Opens each prompt.")
    split_by: str | None = setting(None, "A column, such as `data_source`, whose values are reported apart.")

    model_revision: str | None = setting(None, "A branch, tag or commit on the Hub.")
    trust_remote_code: bool = setting(False, "Run the model's own code.")
    dtype: str | None = setting(None, "By default bfloat16 where the hardware has it, and float32 elsewhere.")
    load_in_4bit: bool = setting(False, "Quantise to NF4. An adapter that records its quantization needs no flag.")
    use_cpu: bool = setting(False, "Even if there is an accelerator.")
    use_vllm: bool = setting(False, "Generate with vLLM.")
    vllm_server_base_url: str | None = setting(None, "Generate with the vLLM server there, which must run the model.")
    vllm_tensor_parallel_size: int | None = setting(None, "How many GPUs share the model.")
    vllm_gpu_memory_utilization: float | None = setting(None, "The share of each GPU that vLLM takes.")
    vllm_max_model_length: int | None = setting(None, "A shorter context than the model's.")

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        super().__post_init__()
        for name in ("num_samples", "max_completion_length"):
            require_count(name, getattr(self, name))
        for name in ("batch_size", "eval_size", "vllm_tensor_parallel_size", "vllm_max_model_length"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for name in ("top_k", "seed"):
            require_count(name, getattr(self, name), 0)
        for name in ("disable_tqdm", "trust_remote_code", "load_in_4bit", "use_cpu", "use_vllm"):
            require_flag(name, getattr(self, name))
        require_number("num_samples", self.num_samples, 1, MOST_SAMPLES)
        require_number("temperature", self.temperature, 0)
        require_number("top_p", self.top_p, 1e-6, 1)
        require_number("min_p", self.min_p, 0, 1)
        require_number("pass_threshold", self.pass_threshold)
        if self.dtype is not None:
            require_choice("dtype", self.dtype, ("float32", "bfloat16", "float16"))
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise InputError("`chat_template_kwargs` must be a mapping, such as `{enable_thinking: false}`.")
        if self.temperature == 0:
            self.refuse("with `temperature` 0", "top_p", "top_k", "min_p")
        if self.vllm_server_base_url:
            self.use_vllm = True
            engine = ("vllm_tensor_parallel_size", "vllm_gpu_memory_utilization", "vllm_max_model_length")
            self.refuse("with `vllm_server_base_url`, where the server decides it", "dtype", "seed", *engine)
        if self.use_vllm:
            self.refuse("with `use_vllm`", "load_in_4bit", "use_cpu")
        else:
            self.refuse("without `use_vllm`", *(f.name for f in fields(self) if f.name.startswith("vllm_")))

    def refuse(self, circumstance: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(EvalConfig, name):
                raise InputError(f"`{name}` has no effect {circumstance}. Remove it.")

    def of_samples(self) -> dict[str, Any]:
        """The settings that must stay the same for saved samples to be used again, in the form that is stored."""
        return json.loads(json.dumps({name: getattr(self, name) for name in _SHAPING_SAMPLES}, default=str))
