"""Which settings are refused, and which take a slower path."""

from typing import Any

from trl_ext.collect.episode_config import EpisodeConfig
from trl_ext.envs.factory import require_factory
from trl_ext.errors import InputError, require_choice
from trl_ext.learn.objective import AVERAGE_BY_LOSS_TYPE
from trl_ext.learn.stages import Stages
from trl_ext.models.scoring import Scorer
from trl_ext.models.support import packing_obstacle
from trl_ext.trainer.trl_adapter import is_overridden, trl_sampling_reason

_REGROUPING_STAGES = ("choose", "screen", "extend", "select")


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
        str(trl_sampling_reason(trainer)): (trl_sampling_reason(trainer), ["propose"]),
        "a sampler or a data loader of your own": (_loads_in_its_own_way(trainer), ["choose"]),
        "`remove_unused_columns=True`": (args.remove_unused_columns, ["propose"]),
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
    return is_overridden(trainer, "_get_train_sampler") or is_overridden(trainer, "get_train_dataloader")


def _check_episode_settings(trainer: Any) -> None:
    args, chosen = trainer.args, trainer.args.generation_kwargs or {}
    conflicts = {
        trl_sampling_reason(trainer): trl_sampling_reason(trainer),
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


def check_critic(trainer: Any) -> None:
    for setting, active in {"ZeRO-3": trainer._dist.is_zero3, "`fp16`": trainer.args.fp16}.items():
        if active:
            raise InputError(f"A critic cannot be combined with {setting}. Use DDP, FSDP or ZeRO-2, and `bf16`.")


def update_path(trainer: Any) -> tuple[Scorer, bool]:
    """The scorer, and whether the update must keep TRL's micro-batches whole."""
    if reason := padding_reason(trainer):
        trainer._reporter.warn(f"The update takes the padded path: {reason}.")
    if statistic := micro_batch_statistic(trainer, trainer._stages):
        if trainer._max_tokens_per_pass:
            raise InputError(f"`max_tokens_per_pass` cannot be combined with {statistic}. Remove one of them.")
        trainer._reporter.warn(f"The update keeps TRL's micro-batches and skips no row: {statistic} depends on them.")
    return Scorer(trainer.accelerator, packed=reason is None), statistic is not None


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
