"""Chooses and builds the sampler that a trainer's settings ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from trl.models import unwrap_model_for_generation

from trl_ext.collect.chat_template import ChatTemplate
from trl_ext.errors import InputError
from trl_ext.models.support import packing_obstacle
from trl_ext.processes import ALONE
from trl_ext.samplers.decoder import DecoderSampler
from trl_ext.samplers.generate import GenerateSampler
from trl_ext.samplers.logits_processor import LogitsProcessor, unimplemented_settings
from trl_ext.samplers.protocol import Sampler, Stops
from trl_ext.trainer.distributed import let_fsdp_generate
from trl_ext.trainer.vllm import vllm_sampler


def sampler_for(trainer: Any) -> Sampler:
    """Built for each batch, since callbacks may change the generation config."""
    if trainer.use_vllm:
        return vllm_sampler(trainer)
    if reason := generate_reason(trainer):
        trainer._reporter.warn(f"Generating with transformers' `generate`, not the fast decoder: {reason}.")
        return GenerateSampler(
            partial(_generating_model, trainer),
            trainer.generation_config,
            trainer._context_length,
            trainer._processes if _has_sharded_weights(trainer) else ALONE,
            trainer.pad_to_multiple_of,
            trainer.continuous_batching_config,
        )
    return DecoderSampler(
        trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False),
        LogitsProcessor.from_config(_resolved_generation_config(trainer), scoring_temperature=trainer.temperature),
        trainer.accelerator.autocast,
    )


def generate_reason(trainer: Any) -> str | None:
    """Why our decoder cannot sample, in a run without vLLM."""
    if trainer.use_transformers_continuous_batching:
        return "`use_transformers_continuous_batching` is set"
    if _has_sharded_weights(trainer):
        return "the weights are sharded"
    if obstacle := packing_obstacle(trainer.model):
        return obstacle
    if settings := unimplemented_settings(_resolved_generation_config(trainer)):
        return f"it does not implement {', '.join(f'`{name}`' for name in settings)}"
    return None


def reply_limits(trainer: Any, template: ChatTemplate, stop_ids: tuple[int, ...]) -> tuple[Stops, int | None]:
    """What ends a single reply, and its most tokens. `generation_kwargs` can set both, in each backend's words."""
    if trainer.use_vllm:
        chosen = trainer.vllm_generation.generation_kwargs
        most = chosen.get("max_tokens", trainer.vllm_generation.max_completion_length)
        ids, strings = chosen["stop_token_ids"], chosen.get("stop") or chosen.get("stop_strings")
    else:
        chosen, config = {}, _resolved_generation_config(trainer)
        most, ids, strings = config.max_new_tokens, config.eos_token_id, config.stop_strings
    if not most and "max_length" in (trainer.args.generation_kwargs or {}):
        raise InputError("`generation_kwargs` has `max_length`, which counts padding. Set `max_completion_length`.")
    if not (most or trainer._context_length):
        raise InputError("Set `max_completion_length`, since the model states no context length.")
    ids = [*_as_list(ids), *(() if chosen.get("ignore_eos") else stop_ids)]
    return template.stops(ids, _as_list(strings)), most


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, int | str) else list(value or ())


def _has_sharded_weights(trainer: Any) -> bool:
    return trainer.is_fsdp_enabled or trainer._dist.is_zero3


def _resolved_generation_config(trainer: Any) -> Any:
    """TRL's sampling settings over the model's own, as `generate` would merge them."""
    return trainer.model._prepare_generation_config(trainer.generation_config)[0]


@contextmanager
def _generating_model(trainer: Any) -> Iterator[Any]:
    let_fsdp_generate(trainer.model, trainer.accelerator)
    args, wrapped = trainer.args, trainer.model_wrapped
    unwrapped = unwrap_model_for_generation(
        wrapped,
        trainer.accelerator,
        gather_deepspeed3_params=args.ds3_gather_for_generation,
        generation_kwargs=trainer.generation_kwargs | {"stop_strings": None},
        gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs,
    )
    with unwrapped as model, trainer._dist.summon_full_params(wrapped, recurse=False):
        yield model
