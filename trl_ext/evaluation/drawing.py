"""Draws and grades a batch of samples: single replies, or episodes."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformers import TrainerState

from trl_ext.data.checks import check_columns, check_prompts
from trl_ext.engine.decoder import Request
from trl_ext.engine.thinking import still_thinking
from trl_ext.envs.protocol import Env
from trl_ext.episodes.chat import ChatFormat
from trl_ext.episodes.episode import Episode
from trl_ext.episodes.failures import FailureWatch, Outcome
from trl_ext.episodes.hosting import Hosts
from trl_ext.episodes.loop import EpisodeLoop
from trl_ext.episodes.seeds import FIRST_HELD_OUT_SEED, checked_seed, noise_in_evaluation
from trl_ext.errors import InputError
from trl_ext.evaluation.folder import Record
from trl_ext.evaluation.identity import name_of
from trl_ext.evaluation.policy import Policy
from trl_ext.evaluation.problems import ProblemSet
from trl_ext.evaluation.speakers import Speaker

logger = logging.getLogger("trl_ext")

type Wanted = tuple[str, int]
"""A problem's key, and which of its samples."""


class Replies:
    def __init__(self, policy: Policy, problems: ProblemSet) -> None:
        self._policy, self._problems = policy, problems
        rows, name = problems.rows, f"dataset {problems.name}"
        check_columns(rows[0], name, {name_of(problems.reward): problems.reward})
        used = rows.select([places[0] for places in problems.places.values()], keep_in_memory=True)
        check_prompts(used, name, policy.encode, policy.context_length)
        self._is_chat = not isinstance(rows[0]["prompt"], str)
        self._stop_ids = policy.stop_ids(self._is_chat)

    def draw(self, speaker: Speaker, wanted: Sequence[Wanted], seed: int) -> list[Record]:
        policy = self._policy
        rows = {key: self._problems.row(key) for key in dict(wanted)}
        prompts = {key: policy.encode(row["prompt"]) for key, row in rows.items()}
        requests = {index: self._request(prompts[key]) for index, (key, _) in enumerate(wanted)}
        with speaker.batch(seed, has_one_turn=True) as speak:
            samples = speak(requests) or {}
        ids = [samples[index].token_ids for index in requests]
        texts = policy.tokenizer.batch_decode(ids, skip_special_tokens=True)

        thinking = still_thinking(policy.tokenizer, [prompts[key] for key, _ in wanted], ids)
        return [
            Record(
                *wanted[i],
                completion=texts[i],
                reward=None,
                tokens=len(ids[i]),
                cut_off=ids[i][-1] not in self._stop_ids,
                still_thinking=thinking["still_thinking"][i] if thinking else None,
                token_ids=list(ids[i]),
            )
            for i in requests
        ]

    def grade(self, records: Sequence[Record]) -> list[float | None]:
        rows = {key: self._problems.row(key) for key in {record.problem for record in records}}
        columns = {name: [rows[r.problem][name] for r in records] for name in self._problems.rows.column_names}
        if any(record.still_thinking is not None for record in records):
            columns["still_thinking"] = [record.still_thinking for record in records]
        texts = [record.completion for record in records]
        arguments = {
            "prompts": columns.pop("prompt"),
            "completions": [[{"role": "assistant", "content": text}] if self._is_chat else text for text in texts],
            "completion_ids": [record.token_ids for record in records],
        }
        return self._rewards(columns | arguments)

    def _request(self, prompt: list[int]) -> Request:
        room = (self._policy.context_length or math.inf) - len(prompt)
        most = int(min(self._policy.config.max_completion_length, room))
        return Request(prompt, most, lambda ids: ids[-1] in self._stop_ids)

    def _rewards(self, arguments: dict[str, Any]) -> list[float | None]:
        function, count = self._problems.reward, len(arguments["completions"])
        assert function is not None
        unlogged = dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
        rewards = function(**arguments | unlogged | {"trainer_state": TrainerState()})
        if inspect.iscoroutine(rewards):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread runs a loop already
                rewards = thread.submit(asyncio.run, rewards).result()
        complaint = f"The reward function `{name_of(function)}` must return {count} finite numbers or `None`s"
        try:
            values = [None if reward is None or math.isnan(reward) else float(reward) for reward in rewards]
        except TypeError as error:
            raise InputError(f"{complaint}, and gave {rewards!r:.80}.") from error
        if len(values) != count or math.inf in map(abs, filter(None, values)):
            raise InputError(f"{complaint}, and gave {len(values)} values: {values!r:.80}.")
        return values


class Episodes:
    def __init__(self, policy: Policy, problems: ProblemSet, env: Callable[[], Env]) -> None:
        self._problems, self._env, self._config = problems, env, policy.config
        stop_ids = policy.stop_ids(is_chat=True)
        chat = ChatFormat(policy.tokenizer, policy.render, stop_ids)
        self._loop = EpisodeLoop(
            chat, self._config, stop_ids, self._config.max_completion_length, policy.context_length
        )
        self._failures, self._said = FailureWatch(), set[str]()

    def draw(self, speaker: Speaker, wanted: Sequence[Wanted], seed: int) -> list[Record]:
        episodes = [self._episode(*each) for each in wanted]
        hosts = Hosts(self._env, self._config, speaker.device)
        try:
            with speaker.batch(seed, has_one_turn=False) as speak:
                self._loop.begin(episodes, hosts)
                self._loop.play(episodes, hosts, speak)
        finally:
            hosts.close()
        outcomes = [Outcome(episode.seed, episode.failure, episode.stops_run) for episode in episodes]
        for kind, warning in self._failures.see(outcomes, is_first=False):
            if kind not in self._said:
                logger.warning(warning)
            self._said.add(kind)
        return [
            Record(
                *each,
                completion=[*episode.opening, *episode.messages],
                reward=episode.reward,
                tokens=sum(len(turn.sample.token_ids) for turn in episode.turns),
                cut_off=episode.overflowed,
                success=bool(episode.info["success"]) if "success" in episode.info else None,
                env=episode.name,
                failure=episode.failure,
            )
            for each, episode in zip(wanted, episodes, strict=True)
        ]

    def _episode(self, key: str, member: int) -> Episode:
        """As in the trainer's own evaluation, so that the two meet the same states and noise."""
        row = self._problems.row(key)
        by_place = FIRST_HELD_OUT_SEED + self._problems.places[key][0]
        seed = by_place if row.get("seed") is None else checked_seed(row["seed"])
        return Episode(seed, row | {"seed": seed} | noise_in_evaluation(member, seed), member)
