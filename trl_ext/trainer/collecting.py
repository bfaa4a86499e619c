"""Builds a trainer's collectors, and has them sample and score its rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn

from trl_ext.collect.batch import Batch
from trl_ext.collect.collector import Collector
from trl_ext.collect.env_pool import EnvPool
from trl_ext.collect.episode import Episode
from trl_ext.collect.failures import FailureLimit
from trl_ext.collect.multi_turn import MultiTurn
from trl_ext.collect.reward_functions import RewardFunctions, RewardModel, Score, checked_scores, env
from trl_ext.collect.seeds import held_out_episode, training_episode
from trl_ext.collect.single_turn import SingleTurn
from trl_ext.envs.protocol import Env
from trl_ext.errors import InputError
from trl_ext.learn.advantages import with_grpo_advantages
from trl_ext.overriding import overridden
from trl_ext.plugin import History
from trl_ext.trainer.sampling import reply_limits
from trl_ext.trainer.trl_adapter import is_overridden, sampled_by_trl, trl_sampling_reason


def set_up_episodes(trainer: Any, eval_env: Callable[[], Env] | None) -> dict[str, MultiTurn]:
    """For training, for evaluation, and for `play`."""
    if env not in trainer.reward_funcs:
        trainer.reward_funcs = [*trainer.reward_funcs, env]
        trainer.reward_func_names = [*trainer.reward_func_names, env.__name__]
        trainer.reward_processing_classes = [*trainer.reward_processing_classes, None]
        trainer.reward_weights = torch.cat([trainer.reward_weights, torch.ones(1)])
    if not (trainer._context_length or trainer.max_completion_length):
        raise InputError("`env` needs `max_completion_length`, since the model states no context length.")
    # TRL saves the template's closing token as a stop token only if the dataset holds messages.
    trainer.eos_token_ids[:] = dict.fromkeys([*trainer.eos_token_ids, *trainer._template.stop_ids(is_chat=True)])

    def turns(factory: Callable[[], Env], is_training: bool, insert: Any = None) -> MultiTurn:
        return MultiTurn(
            trainer._template,
            trainer._parser,
            EnvPool(factory, trainer._episode_config, trainer.accelerator.device),
            trainer._episode_config,
            trainer.max_completion_length,
            trainer._context_length,
            FailureLimit(lambda: is_training and trainer.state.global_step == 0),
            trainer._reporter,
            trainer._processes,
            insert,
        )

    insert = partial(_insert, trainer) if trainer._stages.using("insert") else None
    played = {"train": turns(trainer._env, True, insert), "play": turns(trainer._env, True)}
    return played | {"eval": turns(eval_env or trainer._env, False)}


def collected(trainer: Any, rows: list[dict[str, Any]], rows_before: int = 0) -> Batch:
    """This process's rows of one round, as scored groups with GRPO's advantages."""
    is_training, args = trainer.model.training, trainer.args
    size = trainer.num_generations if is_training else trainer.num_generations_eval
    collector = _collector(trainer, "train" if is_training else "eval", rows[0])
    with trainer._reporter.timed("generate"):
        if trl_sampling_reason(trainer):
            sampled = sampled_by_trl(trainer, collector, rows, size)
        else:
            places = enumerate(rows, start=rows_before + trainer._processes.index * len(rows))
            episodes = [_episode(trainer, row, place, size, is_training) for place, row in places]
            propose = trainer._stages.propose if is_training and trainer._stages.using("propose") else None
            sampled = collector.sample(trainer._sampler(), trainer.state.global_step, episodes, size, propose)
    with trainer._reporter.timed("reward"):
        batch = collector.score(sampled)
    scaling = trainer.reward_weights, trainer.scale_rewards, args.multi_objective_aggregation
    return replace(batch, groups=with_grpo_advantages(batch.groups, batch.rewards, *scaling))


def played(trainer: Any, rows: Iterable[Mapping[str, Any]], num_samples: int) -> Iterator[list[Episode]]:
    processes, collector = trainer._processes, _collector(trainer, "play", {})
    at_once = max(trainer.args.generation_batch_size // processes.count // num_samples, 1) * processes.count
    for chunk in batched(enumerate(rows), at_once, strict=False):
        groups = [
            [_episode(trainer, row, index * num_samples + n, num_samples, True) for n in range(num_samples)]
            for index, row in chunk[processes.index :: processes.count]
        ]
        episodes = [episode for group in groups for episode in group]
        collector.sample(trainer._sampler(), trainer.state.global_step, episodes, num_samples)
        yield from groups


def _episode(trainer: Any, row: Mapping[str, Any], place: int, group_size: int, is_training: bool) -> Episode:
    if trainer._env is None:
        return Episode(dict(row))
    if is_training:
        return training_episode(row, place, group_size, trainer._generation_index, trainer.args.seed)
    return held_out_episode(row, 0, place % group_size)  # its loader has given it a seed


def _collector(trainer: Any, purpose: str, row: Mapping[str, Any]) -> Collector:
    template = trainer._template
    if (turns := trainer._multi_turn.get(purpose)) is None:
        stops, most = reply_limits(trainer, template, template.stop_ids(isinstance(row.get("prompt"), list)))
        turns = SingleTurn(template, trainer._parser, stops, most, trainer._context_length, trainer._reporter)
    masks, shares_rows = trainer.mask_truncated_completions, bool(trainer._stages.plugins)
    return Collector(turns, _rewards(trainer), trainer.reward_weights, trainer._processes, masks, shares_rows)


def _rewards(trainer: Any) -> Score:
    def with_override(rows: list[dict[str, Any]], replies: list[Any], ids: list[list[int]], failed: bool) -> Tensor:
        functions = [env if failed and not isinstance(each, nn.Module) else each for each in trainer.reward_funcs]
        with overridden(trainer, reward_funcs=functions):
            rewards = trainer._calculate_rewards(rows, [row["prompt"] for row in rows], replies, ids).float().cpu()
        prompts = trainer._processes.gather([row["prompt"] for row in rows])
        for name, values in zip(trainer.reward_func_names, rewards.T.tolist(), strict=True):
            checked_scores(name, values, prompts, first_row=0)
        return rewards

    if is_overridden(trainer, "_calculate_rewards"):
        return with_override
    options = trainer.chat_template_kwargs, trainer.accelerator.device
    functions = [
        RewardModel(function, tokenizer, *options) if isinstance(function, nn.Module) else function
        for function, tokenizer in zip(trainer.reward_funcs, trainer.reward_processing_classes, strict=True)
    ]
    given = {
        "trainer_state": trainer.state,
        "log_extra": trainer._log_completion_extra,
        "log_metric": trainer._log_metric,
    }
    event_loop = getattr(trainer, "async_loop", None)
    return RewardFunctions(functions, trainer.reward_func_names, given, trainer._processes, event_loop)


def _insert(trainer: Any, histories: Sequence[History]) -> Sequence[str | None]:
    with trainer._reporter.timed("insert"), torch.autocast(trainer.accelerator.device.type, enabled=False):
        return trainer._stages.using("insert")[0].insert(histories)
