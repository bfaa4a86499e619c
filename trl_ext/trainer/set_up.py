"""Gives a new trainer its model and its monitors, and its plugins their view of the run."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from trl.data_utils import is_conversational

from trl_ext.collect.episode_config import EpisodeConfig
from trl_ext.collect.reward_functions import env as env_reward
from trl_ext.data import checks as dataset_checks
from trl_ext.learn.value_model import ValueModel
from trl_ext.models.loading import SavedModel
from trl_ext.monitors.collapse_monitor import CollapseMonitor
from trl_ext.monitors.completions_table import CompletionsTable
from trl_ext.monitors.episodes import EpisodeMonitor, Successes
from trl_ext.monitors.pass_at_k import PassAtKMonitor
from trl_ext.monitors.pass_rates import PassRates
from trl_ext.monitors.rewards import RewardMonitor
from trl_ext.monitors.sampler_gap import SamplerGapMonitor
from trl_ext.monitors.step_meter import StepMeter
from trl_ext.plugin import Run
from trl_ext.trainer import datasets, settings

logger = logging.getLogger("trl_ext")


def model_for_trl(model: Any, args: Any, kwargs: dict[str, Any], has_tokenizer: bool) -> tuple[Any, dict[str, Any]]:
    """The model and the keywords for TRL's constructor, which cannot load an adapter by its name."""
    options = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    options |= getattr(args, "model_init_kwargs", None) or {}
    if not isinstance(model, str) or (saved := SavedModel(model, **options)).adapter is None:
        return model, kwargs
    kwargs = dict(kwargs)
    if kwargs.pop("peft_config", None) is not None:
        logger.warning(
            f"{model} is an adapter, and goes on training as it is. The settings for a new one do not apply."
        )
    if quantization := kwargs.pop("quantization_config", None):
        options["quantization_config"] = quantization
    if args is None or (args.world_size == 1 and args.device.type != "cpu"):
        options.setdefault("device_map", "auto")
    if not (has_tokenizer or kwargs.get("processing_class")):
        kwargs["processing_class"] = saved.processor(padding_side="left", truncation_side="left")
    return saved.load(is_trainable=True, **{"dtype": "float32", **options}), kwargs


def add_monitors(trainer: Any, has_one_env: bool, pass_reward: str | None, pass_threshold: float) -> None:
    args, reporter, names, config = trainer.args, trainer._reporter, trainer.reward_func_names, trainer._episode_config
    successes = Successes(has_one_env) if trainer._env else None
    scales_by_batch = args.scale_rewards == "batch" or args.multi_objective_aggregation == "normalize_then_sum"
    table_rows = args.generation_batch_size * trainer.log_completions
    trainer._meter = StepMeter(reporter)
    trainer._table = CompletionsTable(
        reporter, names, table_rows, trainer._pending_extra_logs, trainer._pending_metrics
    )
    trainer._pass_at_k = PassAtKMonitor(reporter, _pass_rates(trainer, pass_reward, pass_threshold), successes)
    trainer._collapse = CollapseMonitor(reporter, config, trainer._tokenizer, trainer._context_length, successes)
    monitors = [trainer._meter, RewardMonitor(reporter, names, trainer._tokenizer, scales_by_batch), trainer._table]
    monitors += [trainer._pass_at_k, *[SamplerGapMonitor(reporter)] * trainer.use_vllm]
    if successes:
        folder = Path(args.output_dir, "episodes")
        monitors.append(EpisodeMonitor(reporter, successes, trainer._tokenizer, folder, config.diagnostics_steps))
    if successes or isinstance(args, EpisodeConfig):
        monitors.append(trainer._collapse)
    for monitor in monitors:
        trainer.add_callback(monitor)


def _pass_rates(trainer: Any, pass_reward: str | None, pass_threshold: float) -> PassRates:
    rates = PassRates(
        trainer.reward_funcs,
        trainer.reward_func_names,
        pass_reward=pass_reward,
        pass_threshold=pass_threshold,
        env_reward=trainer._env and env_reward,
        warn=trainer._reporter.warn,
    )
    args = trainer.args
    rates.check_best_metric(args.metric_for_best_model, trainer.num_generations_eval, args.load_best_model_at_end)
    for name, dataset in datasets.named_datasets(trainer).items() if trainer.accelerator.is_main_process else ():
        if "answer" in dataset_checks.first_row(dataset, name):
            rates.list_unreadable_golds(name, partial(dataset_checks.column_of, dataset, "answer"))
    return rates


def run_for_plugins(trainer: Any, dataset: Any) -> Run:
    def new_value_model(learning_rate: float) -> ValueModel:
        settings.check_critic(trainer)
        return ValueModel(
            trainer.model, trainer._scorer, lambda: trainer._learner().planner(), trainer.args, learning_rate
        )

    is_chat = trainer._env is not None or is_conversational(next(iter(trainer.train_dataset)))
    return Run(
        args=trainer.args,
        tokenizer=trainer._tokenizer,
        stop_token_ids=trainer._template.stop_ids(is_chat),
        context_length=trainer._context_length,
        samples_per_group=trainer.num_generations - bool(trainer._stages.using("propose")),
        dataset=dataset,
        problems=lambda: datasets.training_problems(trainer),
        held_out_questions=lambda: dataset_checks.questions_of(trainer.eval_dataset),
        entropies=lambda rollouts: trainer._learner().entropies(rollouts),
        log=trainer._reporter.log,
        warn=trainer._reporter.warn,
        step=lambda: trainer.state.global_step,
        rng=trainer._rng,
        new_value_model=new_value_model,
    )
