"""Plays a batch as episodes, and hands them to TRL as it would take them from a `rollout_func`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import batched, compress
from operator import not_
from typing import Any, override

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn

from trl_ext.data import checks as dataset_checks
from trl_ext.engine.decoder import Dialogue
from trl_ext.envs.protocol import Env
from trl_ext.episodes.chat import ChatFormat, Messages
from trl_ext.episodes.config import EpisodeConfig
from trl_ext.episodes.episode import Episode, Turn
from trl_ext.episodes.failures import FailureWatch, Outcome
from trl_ext.episodes.hosting import Hosts
from trl_ext.episodes.loop import EpisodeLoop, Insert, Speak
from trl_ext.episodes.seeds import FIRST_HELD_OUT_SEED, checked_seed, drawn_seed, noise_in_evaluation
from trl_ext.errors import InputError
from trl_ext.plugin import History, Plugin
from trl_ext.trainer.generation import Round
from trl_ext.trainer.turns import TurnTakingTrainer


def env(episode_return: list[float | None], **_: Any) -> list[float | None]:
    """The reward function for the environment's return. Metrics take its name."""
    return episode_return


def rows_for_new_states(args: Any) -> Dataset:
    """Empty rows that drive TRL's loop in a run without a dataset."""
    if args is None or args.max_steps <= 0:
        raise InputError("With `env` and no `train_dataset`, nothing else ends the run: set `max_steps`.")
    # Whole optimizer steps an epoch, and few epochs.
    cycle = args.steps_per_generation * args.num_iterations
    generations = math.lcm(args.gradient_accumulation_steps, cycle) // cycle * min(args.max_steps, 1000)
    return Dataset.from_dict({"seed": [None] * (generations * args.generation_batch_size // args.num_generations)})


class EpisodeTrainer(TurnTakingTrainer):
    _env: Callable[[], Env] | None
    _episode_config: EpisodeConfig
    _episodes: list[Episode]
    """This process's part of the latest batch."""
    reward_funcs: list[Any]
    reward_func_names: list[str]
    reward_processing_classes: list[Any]
    reward_weights: Tensor

    def _set_up_episodes(self, eval_env: Callable[[], Env] | None) -> None:
        assert self._env is not None
        if self.processing_class.chat_template is None and self.chat_template is None:
            raise InputError(
                "`env` needs a chat template. Use an instruction-tuned model, or set one on the tokenizer."
            )
        if env not in self.reward_funcs:
            self.reward_funcs = [*self.reward_funcs, env]
            self.reward_func_names = [*self.reward_func_names, env.__name__]
            self.reward_processing_classes = [*self.reward_processing_classes, None]
            self.reward_weights = torch.cat([self.reward_weights, torch.ones(1)])
        stop_ids = self._stop_token_ids()
        # TRL adds the template's closing token only if the dataset holds messages.
        self.eos_token_ids[:] = dict.fromkeys([*self.eos_token_ids, *stop_ids])
        if not self.use_vllm:
            self.generation_config.eos_token_id = list(self.eos_token_ids)
        self.rollout_func = self._play
        config = self._episode_config
        factories = {"train": self._env, "eval": eval_env or self._env}
        self._hosts = {mode: Hosts(factory, config, self.accelerator.device) for mode, factory in factories.items()}
        self._failures = {mode: FailureWatch() for mode in factories}
        context = min(filter(None, (self._context_length, self._vllm_context_length())), default=None)
        if not (context or self.max_completion_length):
            raise InputError("`env` needs `max_completion_length`, since the model states no context length.")
        chat = ChatFormat(self._tokenizer, self._render, stop_ids)
        self._loop = EpisodeLoop(chat, config, stop_ids, self.max_completion_length, context)

    def _render(self, messages: Messages) -> str:
        options = {"chat_template": self.chat_template, "add_generation_prompt": True, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options, **self.chat_template_kwargs)

    def _check_columns(self, dataset: Any, row: dict[str, Any], name: str, functions: dict[str, Any]) -> None:
        if self._env is None:
            super()._check_columns(dataset, row, name, functions)
        else:
            dataset_checks.check_columns(row | dict.fromkeys(dataset_checks.EPISODE_COLUMNS), name, functions)

    def _prompt_ids_of(self, row: dict[str, Any]) -> tuple[int, ...]:
        """An episode's prompt is not known until its environment is reset."""
        return super()._prompt_ids_of(row) if self._env is None else ()

    def _prompts_are_messages(self) -> bool:
        return self._env is not None or super()._prompts_are_messages()

    @override
    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Rows without a seed get one by their place, so that every evaluation meets the same states."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if self._env is None or dataset is None or "seed" in dataset_checks.first_row(dataset, "evaluation set"):
            return super().get_eval_dataloader(eval_dataset)
        seeded = dataset.map(lambda _, index: {"seed": FIRST_HELD_OUT_SEED + index}, with_indices=True)
        return super().get_eval_dataloader(seeded)

    @override
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        if self._env is None:
            return super()._generate_and_score_completions(inputs)
        first = self._rows_before + self.accelerator.process_index * len(inputs)
        kind = self._group_size, self.model.training
        self._episodes = episodes = [
            self._new_episode(row, place, *kind) for place, row in enumerate(inputs, start=first)
        ]
        hosts = self._hosts[self._mode]
        try:
            with self._meter.phase("generate"):
                self._loop.begin(episodes, hosts)
            blank = [{"role": "user", "content": ""}]
            rows = [{**row, "prompt": e.opening or blank} for row, e in zip(inputs, episodes, strict=True)]
            batch = super()._generate_and_score_completions(rows)
        finally:
            hosts.close()
        width = batch["completion_ids"].size(1)
        batch["turn_rewards"] = _padded([e.per_token(_reward_on_last_token) for e in episodes], width)
        if self._stages.using("insert"):
            batch["inserted_mask"] = _padded([e.inserted_mask for e in episodes], width).bool()
            if self._round.decoded:
                batch["sampled_entropies"] = _padded(
                    [e.per_token(lambda t: t.sample.entropies) for e in episodes], width
                )
        return batch

    def play(self, rows: Iterable[Mapping[str, Any]], num_samples: int = 1) -> Iterator[list[Episode]]:
        """Each row's episodes, without training or plugins. Several processes each yield their share of the rows."""
        if self._env is None:
            raise InputError("`play` needs a trainer with `env`.")
        if self._is_sharded and not self._has_trained:
            raise InputError(
                "FSDP and DeepSpeed set a model up only in `train()`, so it cannot play before that. Launch with DDP."
            )
        processes, process = self.accelerator.num_processes, self.accelerator.process_index
        at_once = max(self.args.generation_batch_size // processes // num_samples, 1) * processes
        hosts = self._hosts["train"]
        for chunk in batched(enumerate(rows), at_once, strict=False):
            groups = [
                [
                    self._new_episode(row, index * num_samples + member, num_samples, True)
                    for member in range(num_samples)
                ]
                for index, row in chunk[process::processes]
            ]
            self._episodes, self._round = [episode for group in groups for episode in group], Round([])
            try:
                self._loop.begin(self._episodes, hosts)
                self._run_episodes(hosts, None)
            finally:
                hosts.close()
            yield from groups

    def _new_episode(self, row: Mapping[str, Any], place: int, group_size: int, is_training: bool) -> Episode:
        group, member = divmod(place, group_size)
        generation = self._generation_index
        seed = row.get("seed")
        seed = drawn_seed(f"state {generation} {group}", self.args.seed) if seed is None else checked_seed(seed)
        noise = {"noise_seed": drawn_seed(f"noise {generation} {place}", self.args.seed), "evaluation": False}
        columns = {name: value for name, value in row.items() if name != "seed" or value is not None}
        return Episode(seed, columns | (noise if is_training else noise_in_evaluation(member, seed)), member)

    @property
    def _generation_index(self) -> int:
        return self._step // (self.args.steps_per_generation * self.num_iterations)

    @override
    def _generate(self, prompts: list[Any]) -> Any:
        if self._env is None:
            return super()._generate(prompts)
        # Given messages, TRL would parse a whole episode as one reply.
        prompt_ids, completion_ids, mask, _, *rest = super()._generate([""] * len(prompts))
        return prompt_ids, completion_ids, mask, [episode.messages for episode in self._episodes], *rest

    def _play(self, *_: Any) -> dict[str, Any]:
        episodes = self._episodes
        inserting = self._stages.using("insert") if self.model.training else []
        self._run_episodes(self._hosts[self._mode], partial(self._insert, inserting[0]) if inserting else None)
        self._round.entropies = [value for e in episodes for turn in e.turns for value in turn.sample.entropies]
        has_logps = self._round.decoded or self.use_vllm
        return {
            "prompt_ids": [e.tokens[: e.prompt_length] for e in episodes],
            "completion_ids": [e.tokens[e.prompt_length :] for e in episodes],
            "env_mask": [e.per_token(lambda turn: [1] * len(turn.sample.token_ids)) for e in episodes],
            "logprobs": [list(map(float, e.per_token(lambda t: t.sample.logps))) for e in episodes]
            if has_logps
            else None,
            "episode_return": [episode.reward for episode in episodes],
            "episode_info": [episode.info for episode in episodes],
        }

    def _run_episodes(self, hosts: Hosts, insert: Insert | None) -> None:
        # One context keeps the cast weights from turn to turn. A colocated vLLM has a precision of its own.
        with nullcontext() if self.use_vllm else self.accelerator.autocast():
            self._loop.play(self._episodes, hosts, self._speaker(), insert)
        self._check_failures()

    def _insert(self, plugin: Plugin, histories: Sequence[History]) -> Sequence[str | None]:
        with self._meter.phase("insert"), torch.autocast(self.accelerator.device.type, enabled=False):
            return plugin.insert(histories)

    def _speaker(self) -> Speak:
        decoder = self._decoder()
        self._round.decoded = decoder is not None
        if decoder is not None:
            dialogue = Dialogue(self.accelerator.unwrap_model(self.model, keep_torch_compile=False), decoder.sampler)
            return lambda requests: dialogue.reply(requests) if requests else None
        return partial(self._sample_turn, context_length=self._loop.context_length)

    def _check_failures(self) -> None:
        """Every process sees every failure, so that they all stop together."""
        outcomes = gather_object([Outcome(e.seed, e.failure, e.stops_run) for e in self._episodes])
        is_first = self.model.training and self.state.global_step == 0
        for kind, warning in self._failures[self._mode].see(outcomes, is_first):
            self._say_once(warning, key=kind)

    @override
    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        if self._env is None:
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        pairs = zip(completion_ids_list, self._episodes, strict=True)
        without_insertions = [list(compress(ids, map(not_, e.inserted_mask))) for ids, e in pairs]
        # A reward function could not read a failed episode. A whole one stands in, and that score is discarded.
        whole = [row for row, episode in enumerate(self._episodes) if not episode.failure]
        shown = [whole[0] if e.failure and whole else row for row, e in enumerate(self._episodes)]
        rows = [inputs[row] | {"episode_return": e.reward} for row, e in zip(shown, self._episodes, strict=True)]
        others = ([values[row] for row in shown] for values in (prompts, completions, without_insertions))
        functions = self.reward_funcs
        if not whole:  # reward models still run: under ZeRO-3, the other processes need this one's shards
            self.reward_funcs = [each if isinstance(each, nn.Module) else env for each in functions]
        try:
            rewards = super()._calculate_rewards(rows, *others)
        finally:
            self.reward_funcs = functions
        rewards = rewards.masked_fill(rewards[:, functions.index(env), None].isnan(), torch.nan)
        self._round.rewards_per_function = rewards.cpu()
        return rewards


def _reward_on_last_token(turn: Turn) -> list[float]:
    return [0.0] * (len(turn.sample.token_ids) - 1) + [turn.reward]


def _padded(rows: Sequence[Sequence[float]], width: int) -> Tensor:
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=torch.float32)
