"""Which settings are refused, and which take a slower path."""

from typing import Any

import trl
from transformers import AutoConfig

from trl_ext.engine.objective import AVERAGE_BY_LOSS_TYPE
from trl_ext.engine.sampling import unimplemented_settings
from trl_ext.engine.stages import Stages
from trl_ext.engine.support import packing_obstacle
from trl_ext.envs.factory import require_factory
from trl_ext.episodes.config import EpisodeConfig
from trl_ext.errors import InputError, require_choice

_REGROUPING_STAGES = ("choose", "screen", "extend", "select")


def check_model_name(name: str, args: Any) -> None:
    init_kwargs = getattr(args, "model_init_kwargs", None) or {}
    trusted = init_kwargs.get("trust_remote_code", getattr(args, "trust_remote_code", False))
    try:
        AutoConfig.from_pretrained(name, revision=init_kwargs.get("revision"), trust_remote_code=trusted)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the model {name!r}. Give a Hub id (run `hf auth login` for a private one) or a folder with "
            f"a config.json. The cause: {str(error).strip().splitlines()[0]}"
        ) from error


def check_settings(trainer: Any, stages: Stages) -> None:
    args = trainer.args
    require_choice("loss_type", args.loss_type, AVERAGE_BY_LOSS_TYPE)
    require_choice("scale_rewards", args.scale_rewards, ("group", "batch", "none"))
    if not args.temperature > 0:
        raise InputError(f"`temperature` is {args.temperature}, but must be above 0: the loss divides logits by it.")

    if trainer._env is not None:
        _check_episode_settings(trainer)
    elif stages.using("insert"):
        raise InputError(
            f"{stages.names('insert')} needs `env`, and cannot reach into TRL's own tool loop. For tools, pass "
            "`env=lambda: trl_ext.envs.ToolEnv({'search': function})`."
        )

    conflicts = {
        "`env`": (trainer._env is not None, ["propose"]),
        "`rollout_func`": (trainer.rollout_func is not None, ["propose"]),
        "a sampler or a data loader of your own": (_loads_in_its_own_way(trainer), ["choose"]),
        "`remove_unused_columns=True`": (args.remove_unused_columns, ["propose"]),
        "`tools` or `environment_factory`": (trainer.tools or trainer.environment_factories, ["propose"]),
        "`importance_sampling_level='sequence'`": (args.importance_sampling_level == "sequence", ["reweight"]),
        "`multi_objective_aggregation='normalize_then_sum'`": (
            args.multi_objective_aggregation == "normalize_then_sum",
            ["choose", "extend", "estimate"],
        ),
        "structured outputs under vLLM's importance sampling correction": (
            args.use_vllm and trainer.vllm_generation.return_sampling_mask,
            ["propose", "extend"],
        ),
    }
    if statistic := micro_batch_statistic(trainer, stages):
        conflicts[statistic] = (True, list(_REGROUPING_STAGES))
    for setting, (active, affected) in conflicts.items():
        if active and stages.using(*affected):
            raise InputError(f"{stages.names(*affected)} cannot be combined with {setting}. Remove one of them.")


def _loads_in_its_own_way(trainer: Any) -> bool:
    methods = ("_get_train_sampler", "get_train_dataloader")
    return any(getattr(type(trainer), name) is not getattr(trl.GRPOTrainer, name) for name in methods)


def _check_episode_settings(trainer: Any) -> None:
    args, chosen = trainer.args, trainer.args.generation_kwargs or {}
    conflicts = {
        "`rollout_func`": trainer.rollout_func is not None,
        "`tools` or `environment_factory`": trainer.tools or trainer.environment_factories,
        "`remove_unused_columns=True`": args.remove_unused_columns,
        "structured outputs": args.vllm_structured_outputs_regex or "structured_outputs" in chosen,
        "a length or a stop in `generation_kwargs` (use `max_turn_length` and `info['stop']`)": chosen.keys()
        & {"max_new_tokens", "max_tokens", "eos_token_id", "stop_token_ids", "stop", "stop_strings"},
    }
    for setting, active in conflicts.items():
        if active:
            raise InputError(f"`env` cannot be combined with {setting}. Remove one of them.")


def episode_config(args: Any, given: Any, env: Any, eval_env: Any) -> EpisodeConfig:
    """The loop's settings, from the trainer's argument or from a config that has their fields."""
    require_factory("env", env)
    require_factory("eval_env", eval_env)
    if env is None and (given is not None or eval_env is not None):
        raise InputError("`eval_env` and episode settings such as `max_turns` need `env`. Add it, or remove them.")
    if given is None:
        return args if isinstance(args, EpisodeConfig) else EpisodeConfig()
    if isinstance(args, EpisodeConfig) or not isinstance(given, EpisodeConfig):
        raise InputError("`episodes` takes an `EpisodeConfig`, unless `args` has its fields, as `StarPOConfig` does.")
    return given


def micro_batch_statistic(trainer: Any, stages: Stages) -> str | None:
    """The setting, if any, that makes the loss depend on which rows share a micro-batch."""
    if trainer.aux_loss_enabled:
        return "the router's auxiliary loss (`router_aux_loss_coef`)"
    if trainer.top_entropy_quantile < 1:
        return "`top_entropy_quantile`"
    # Once plugins add or drop rows there is no TRL update to match, and the bonus is a mean over the kept tokens.
    if trainer._entropy_bonus_enabled and not stages.using(*_REGROUPING_STAGES):
        return "an entropy bonus (`entropy_coef`, `use_adaptive_entropy`)"
    return None


def padding_reason(trainer: Any) -> str | None:
    """Why the update cannot pack its rows."""
    if trainer.aux_loss_enabled:
        return "the router's auxiliary loss counts each row's prompt (`router_aux_loss_coef=0` turns it off)"
    if trainer.args.neftune_noise_alpha:
        return "`neftune_noise_alpha` scales its noise by the row's length"
    if trainer.args.torch_compile:
        return "`torch_compile` would compile each pack anew"
    return packing_obstacle(trainer.model)


def resolved_generation_config(trainer: Any) -> Any:
    """TRL's sampling settings over the model's own, as `generate` would merge them."""
    return trainer.model._prepare_generation_config(trainer.generation_config)[0]


def stock_generation_reason(trainer: Any) -> str | None:
    """Why our decoder cannot generate, in a run without vLLM."""
    if trainer.use_transformers_continuous_batching:
        return "`use_transformers_continuous_batching` is set"
    if trainer.is_fsdp_enabled or trainer._dist.is_zero3:
        return "the weights are sharded"
    if obstacle := packing_obstacle(trainer.model):
        return obstacle
    config = resolved_generation_config(trainer)
    if settings := unimplemented_settings(config):
        return f"it does not implement {', '.join(f'`{name}`' for name in settings)}"
    if config.eos_token_id != trainer.eos_token_ids:
        return "`generation_kwargs` sets `eos_token_id`"
    if config.max_new_tokens is None and trainer._env is None:
        return "`max_completion_length` is not set"
    return None
