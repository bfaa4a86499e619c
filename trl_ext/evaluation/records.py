"""Has a collector sample and score a dataset's problems, and gives the results as an evaluation's records."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from transformers import TrainerState

from trl_ext.collect.batch import Completion
from trl_ext.collect.collector import Collector
from trl_ext.collect.env_pool import EnvPool
from trl_ext.collect.episode import Episode
from trl_ext.collect.failures import FailureLimit
from trl_ext.collect.multi_turn import MultiTurn
from trl_ext.collect.replies import ReplyParser, text_of
from trl_ext.collect.reward_functions import RewardFunctions
from trl_ext.collect.seeds import held_out_episode
from trl_ext.collect.single_turn import SingleTurn
from trl_ext.data.checks import check_columns, check_prompts
from trl_ext.envs.protocol import Env
from trl_ext.evaluation.evaluated_model import EvaluatedModel
from trl_ext.evaluation.folder import Record
from trl_ext.evaluation.identity import name_of
from trl_ext.evaluation.problems import ProblemSet
from trl_ext.reporting import Reporter
from trl_ext.samplers.protocol import Sampler

type Wanted = tuple[str, int]
"""A problem's key, and which of its samples."""


class Recorder:
    def __init__(
        self, policy: EvaluatedModel, problems: ProblemSet, env: Callable[[], Env] | None, context_length: int | None
    ) -> None:
        self._problems, self._has_env = problems, env is not None
        template, parser, config = policy.template, ReplyParser(policy.tokenizer), policy.config
        limits, name = (config.max_completion_length, context_length), name_of(problems.reward)
        turns: SingleTurn | MultiTurn
        if env is None:
            rows, where = problems.rows, f"dataset {problems.name}"
            check_columns(rows[0], where, {name: problems.reward})
            used = rows.select([places[0] for places in problems.places.values()], keep_in_memory=True)
            check_prompts(used, where, template.encode, context_length)
            stops = template.stops(template.stop_ids(is_chat=not isinstance(rows[0]["prompt"], str)))
            turns = SingleTurn(template, parser, stops, *limits, Reporter())
        else:
            pool = EnvPool(env, config, torch.accelerator.current_accelerator(True) or torch.device("cpu"))
            turns = MultiTurn(template, parser, pool, config, *limits, FailureLimit(), Reporter())
        unlogged = dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
        rewards = RewardFunctions([problems.reward], [name], {"trainer_state": TrainerState(), **unlogged})
        self._collector = Collector(turns, rewards, torch.ones(1))

    def sample(self, sampler: Sampler, wanted: Sequence[Wanted]) -> list[Record]:
        """An episode comes with its return. A reply has no reward until `scored` gives it one."""
        completions = self._collector.sample(sampler, 0, list(map(self._episode, wanted)), group_size=1).completions
        return list(map(self._record, wanted, completions, strict=True))

    def scored(self, records: Sequence[Record]) -> Sequence[Record]:
        if self._has_env:
            return records
        episodes = [self._episode((record.problem, record.sample)) for record in records]
        batch = self._collector.score(self._collector.restore(episodes, [record.token_ids or [] for record in records]))
        pairs = zip(records, batch.rollouts, strict=True)
        return [replace(record, reward=rollout.reward if rollout.is_scored else None) for record, rollout in pairs]

    def _episode(self, wanted: Wanted) -> Episode:
        key, member = wanted
        row = self._problems.row(key)
        return held_out_episode(row, self._problems.places[key][0], member) if self._has_env else Episode(row)

    def _record(self, wanted: Wanted, completion: Completion) -> Record:
        episode, tokens = completion.episode, completion.token_ids
        if not self._has_env:
            reply, thinking = text_of(completion.reply), completion.still_thinking
            return Record(
                *wanted, reply, None, len(tokens), completion.is_cut, still_thinking=thinking, token_ids=tokens
            )
        return Record(
            *wanted,
            completion=[*episode.opening, *episode.messages],
            reward=episode.reward,
            tokens=sum(len(turn.sample.token_ids) for turn in episode.turns),
            cut_off=episode.overflowed,
            success=bool(episode.info["success"]) if "success" in episode.info else None,
            env=episode.name,
            failure=episode.failure,
        )
