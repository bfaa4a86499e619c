"""The first half of a step: TRL generates and rewards a batch, and we read it as groups of rollouts."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.data_utils import is_conversational

from trl_ext.data import checks as dataset_checks
from trl_ext.engine.decoder import Decoder
from trl_ext.engine.loss_inputs import to_rollouts
from trl_ext.engine.objective import Layout, MicroBatch
from trl_ext.engine.sampling import Sampler
from trl_ext.engine.thinking import still_thinking
from trl_ext.errors import InputError
from trl_ext.rollout import Group, Problem, Rollout, Source
from trl_ext.trainer import reward_checks, settings
from trl_ext.trainer.metrics import StepMeter, sample_metrics
from trl_ext.trainer.vllm import VLLMTrainer

logger = logging.getLogger("trl_ext")

type Metrics = dict[str, list[float]]

_LOGPS_COMPUTED_LATER = ("old_per_token_logps", "ref_per_token_logps")


@dataclass
class Round:
    """What TRL's steps produce on this process but do not return."""

    rows: list[dict[str, Any]]
    supplied: dict[int, list[int]] = field(default_factory=dict)
    problems: list[Problem] | None = None
    prompt_ids: list[list[int]] = field(default_factory=list)
    completion_ids: list[list[int]] = field(default_factory=list)
    scored_rows: list[dict[str, Any]] = field(default_factory=list)
    completions: list[Any] = field(default_factory=list)
    """As the reward functions saw them, like `scored_rows`."""
    rewards: list[float] = field(default_factory=list)
    """Of every process's rows, as is the next."""
    rewards_per_function: Tensor = field(default_factory=lambda: torch.empty(0))
    own_rewards: Tensor = field(default_factory=lambda: torch.empty(0))
    """NaN for supplied rows."""
    decoded: bool = False
    entropies: list[float] = field(default_factory=list)


class GeneratingTrainer(VLLMTrainer):
    """Generates with our decoder and the plugins' rows, and gathers each batch from all processes."""

    _is_generating = False
    _context_length: int | None

    def _set_up_generation(self) -> None:
        self._meter = StepMeter(lambda: self._metrics["train"], self.accelerator.device)
        self.add_callback(self._meter)
        for name, dataset in self._named_datasets().items():
            self._check_dataset(dataset, name)
        self._flat_rewards = reward_checks.FlatRewardWatch(self.reward_func_names)
        self._said: set[str] = set()
        self._sampled_entropy: dict[str, float] = {}
        """By mode: the mean over every token of the latest batch, when our decoder drew them."""

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def _log_value(self, name: str, value: float) -> None:
        self._metrics[self._mode][name].append(float(value))

    def _swap_metrics(self, metrics: Metrics | None = None) -> Metrics:
        """Log into these from now on, or into new ones. Returns those that were in use."""
        replaced = self._metrics[self._mode]
        self._metrics[self._mode] = defaultdict(list) if metrics is None else metrics
        return replaced

    def _say_once(self, message: str, key: str | None = None) -> None:
        if (key or message) not in self._said and self.accelerator.is_main_process:
            logger.warning(message)
        self._said.add(key or message)

    def _named_datasets(self) -> dict[str, Any]:
        named = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
        held_out = {f"evaluation set {name}".strip(): rows for name, rows in named.items() if rows is not None}
        return {"training set": self.train_dataset, **held_out}

    def _check_dataset(self, dataset: Any, name: str) -> None:
        row = dataset_checks.first_row(dataset, name)
        if row.get("image") is not None or row.get("images"):
            dataset_checks.refuse_images(f"The {name}")
        self._check_columns(dataset, row, name, dict(zip(self.reward_func_names, self.reward_funcs, strict=True)))

    def _check_columns(self, dataset: Any, row: dict[str, Any], name: str, functions: dict[str, Any]) -> None:
        # These two build the prompts, and may give the reward functions further arguments.
        if self.rollout_func is None and self.environment_factories is None:
            dataset_checks.check_columns(self._visible_columns(row), name, functions)
            dataset_checks.check_prompts(dataset, name, self._tokenize_prompt, self._context_length)

    def _visible_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"prompt": row["prompt"]} if self.args.remove_unused_columns and "prompt" in row else row

    def _tokenize_prompt(self, prompt: Any) -> list[int]:
        return self._tokenize_prompts([prompt])[0][0]

    def _training_problems(self) -> Iterator[Problem]:
        for row in dataset_checks.rows_of(self.train_dataset):
            yield Problem(self._visible_columns(row), self._prompt_ids_of(row))

    def _prompt_ids_of(self, row: dict[str, Any]) -> tuple[int, ...]:
        return tuple(self._tokenize_prompt(row["prompt"]))

    def _prompts_are_messages(self) -> bool:
        return is_conversational(next(iter(self.train_dataset)))

    def _stop_token_ids(self) -> tuple[int, ...]:
        closing = None
        if self._prompts_are_messages():
            closing = get_chat_template_end_of_turn_token_id(self.processing_class, self.chat_template)
        candidates = (closing, self._tokenizer.eos_token_id, *self.eos_token_ids)
        return tuple(dict.fromkeys(token for token in candidates if token is not None))

    @override
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._round = round_ = Round([dict(row) for row in inputs])
        self._is_generating = True
        try:
            batch = super()._generate_and_score_completions(inputs)
        finally:
            self._is_generating = False
        if "images" in batch:
            dataset_checks.refuse_images("A row")

        per_function, size = round_.rewards_per_function, self._group_size
        rewards, is_tied = reward_checks.total_rewards(per_function, self.reward_weights, size)
        if self.multi_objective_aggregation == "normalize_then_sum":
            is_tied = reward_checks.equal_in_every_function(per_function, size)
        round_.rewards = rewards.tolist()
        rows = torch.arange(len(inputs))
        is_tied = is_tied[self.accelerator.process_index * len(inputs) + rows].to(batch["advantages"].device)
        # TRL shuffles the batch and splits it into micro-batches; the row numbers then show where each row went.
        batch |= {"advantages": batch["advantages"].masked_fill(is_tied, 0.0), "row": rows}
        return {name: value for name, value in batch.items() if name not in _LOGPS_COMPUTED_LATER}

    def _gather_groups(self, micro_batches: list[dict[str, Any]]) -> tuple[list[Group], Layout]:
        """The whole generation batch, as TRL and any subclass left it, and the micro-batch of each row."""
        round_, process = self._round, self.accelerator.process_index
        first = process * len(round_.rows)
        local: dict[int, tuple[Rollout, MicroBatch]] = {}
        for step, batch in enumerate(micro_batches):
            rows = batch["row"].tolist()
            rollouts = to_rollouts(
                batch,
                [round_.completion_ids[row] for row in rows],
                [round_.rewards[first + row] for row in rows],
                [Source.EXTERNAL if row in round_.supplied else Source.POLICY for row in rows],
                logps_are_old=round_.decoded,
            )
            local |= {row: (rollout, MicroBatch(step, process)) for row, rollout in zip(rows, rollouts, strict=True)}
        everyones, places = zip(*gather_object([local[row] for row in sorted(local)]), strict=True)
        self._log_generation(everyones)

        problems, size = round_.problems or self._gather_problems(round_.prompt_ids), self._group_size
        spans = {problem: slice(index * size, (index + 1) * size) for index, problem in enumerate(problems)}
        return [Group(p, everyones[span]) for p, span in spans.items()], {p: places[span] for p, span in spans.items()}

    def _log_generation(self, rollouts: Sequence[Rollout]) -> None:
        round_, per_function = self._round, self._round.rewards_per_function
        own = [row for row, rollout in enumerate(rollouts) if rollout.source is Source.POLICY]
        round_.own_rewards = torch.tensor([r.reward if r.source is Source.POLICY else torch.nan for r in rollouts])
        if len(own) < len(rollouts):
            stop_ids = [*self.eos_token_ids, self._tokenizer.pad_token_id]
            corrected = sample_metrics(
                [rollouts[row] for row in own], per_function[own], self.reward_func_names, stop_ids
            )
            for name, _ in corrected:
                self._metrics[self._mode][name].pop()
            for name, value in corrected:
                self._log_value(name, value)
        if not self.model.training:  # TRL averages the batches' means, which overweights a short last batch
            scores = [rollout.reward for rollout in rollouts if rollout.is_scored]
            self._metrics["eval"]["reward"][-1:] = scores or [torch.nan]
        # Lengths are logged for sampled tokens only: no supplied rows and no tool results.
        mean_length = self._metrics[self._mode]["completions/mean_length"][-1]
        self._meter.totals["tokens/generated"] += round(mean_length * len(own))
        entropy_sums, counts = zip(*gather_object([(sum(round_.entropies), len(round_.entropies))]), strict=True)
        self._sampled_entropy.pop(self._mode, None)
        if sum(counts):
            self._sampled_entropy[self._mode] = sum(entropy_sums) / sum(counts)

        for complaint in self._flat_rewards.observe(per_function[own]) if self.model.training else ():
            self._say_once(f"{complaint} {self._tokenizer.decode(rollouts[own[0]].completion_ids[-200:])!r}")

    def _gather_problems(self, prompt_ids: Sequence[Sequence[int]]) -> list[Problem]:
        """One for each group of the whole batch, from the process that holds the group's first row."""
        size = self._group_size
        first = self.accelerator.process_index * len(prompt_ids)
        leaders = range(-first % size, len(prompt_ids), size)
        rows = self._round.rows
        return gather_object([Problem(rows[i] if self._stages.plugins else {}, tuple(prompt_ids[i])) for i in leaders])

    @override
    def _generate(self, prompts: list[Any]) -> Any:
        with self._meter.phase("generate"):
            generated = super()._generate(prompts)
        self._round.prompt_ids, self._round.completion_ids = generated[:2]
        return generated

    @override
    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> Any:
        if images is not None:
            dataset_checks.refuse_images("A row")
        for ids in prompt_ids:  # a streamed dataset cannot be checked whole in advance
            dataset_checks.check_prompt_length(ids, "A row", self._context_length)
        if not (self.model.training and self._stages.using("propose")):
            return self._sample(prompt_ids, num_generations)

        self._round.problems = self._gather_problems(prompt_ids)
        first = self.accelerator.process_index * len(prompt_ids)
        for index, problem in enumerate(self._round.problems):
            for row, ids in enumerate(self._stages.propose(problem), start=index * num_generations - first):
                if 0 <= row < len(prompt_ids):
                    self._round.supplied[row] = ids
        supplied = self._round.supplied

        # One request a row: asked for whole groups, a vLLM server would take every G-th prompt.
        completions, logps, _ = self._sample([ids for row, ids in enumerate(prompt_ids) if row not in supplied], 1)
        for row, ids in supplied.items():
            completions.insert(row, ids)
            if logps is not None:
                logps.insert(row, [torch.nan] * len(ids))
        return completions, logps, None

    def _sample(self, prompt_ids: list[list[int]], num_generations: int) -> Any:
        """Completions, their log-probs and vLLM's sampling mask, as TRL's `_generate_single_turn` returns them."""
        decoder = self._decoder()
        self._round.decoded = decoder is not None and self.rollout_func is None
        if not prompt_ids and not self.use_vllm:
            if self.is_fsdp_enabled or self._dist.is_zero3:  # the others need this process's shards
                super()._generate_single_turn([[self._tokenizer.pad_token_id]], None, 1)
            return [], None, None
        if decoder is None:
            return super()._generate_single_turn(prompt_ids, None, num_generations)

        if max(map(len, prompt_ids)) + decoder.max_new_tokens > (self._context_length or torch.inf):
            self._say_once(
                f"Some completions will stop at the model's context of {self._context_length} tokens, short of "
                "`max_completion_length`."
            )
        with self.accelerator.autocast():
            samples = decoder.generate(self.accelerator.unwrap_model(self.model, keep_torch_compile=False), prompt_ids)
        self._round.entropies += [entropy for sample in samples for entropy in sample.entropies]
        return [sample.token_ids for sample in samples], [sample.logps for sample in samples], None

    def _decoder(self) -> Decoder | None:
        """Built for each batch, since callbacks may change the generation config."""
        if self.use_vllm:
            return None
        if reason := settings.stock_generation_reason(self):
            self._say_once(f"Generating with TRL's loop, not the fast decoder: {reason}.")
            return None
        config = settings.resolved_generation_config(self)
        sampler = Sampler.from_config(config, scoring_temperature=self.temperature)
        return Decoder(sampler, frozenset(self.eos_token_ids), config.max_new_tokens)

    @override
    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        for name, values in still_thinking(self._tokenizer, self._round.prompt_ids, completion_ids_list).items():
            inputs = [{**row, name: value} for row, value in zip(inputs, values, strict=True)]
        self._round.scored_rows, self._round.completions = inputs, completions
        try:
            with self._meter.phase("reward"), self._flat_rewards.one_unscored_row_shown():
                rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        except Exception as error:
            # The other processes wait for our rewards, on GPUs for many minutes. An overflow makes them ask why.
            shape, device = (len(prompts), len(self.reward_funcs)), self.accelerator.device
            self.accelerator.gather(torch.full(shape, torch.inf, device=device))
            gather_object([f"on process {self.accelerator.process_index}: {error!r}"])
            raise
        self._round.rewards_per_function = rewards.cpu()
        if overflows := (rewards.abs() > reward_checks.LARGEST_REWARD).nonzero().tolist():
            if cause := next(filter(None, gather_object([None])), None):
                raise RuntimeError(f"A reward function failed {cause}")
            row, function = overflows[0]
            raise InputError(
                f"The reward function `{self.reward_func_names[function]}` returned {rewards[row, function]:g} for row "
                f"{row} of the batch, whose prompt is {gather_object(prompts)[row]!r:.200}. Return a number within "
                f"±{reward_checks.LARGEST_REWARD:g}, or `None` to leave the row out."
            )
        return rewards
