"""Adds pass@k, avg@n and majority vote to `evaluate()`."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, override

import trl.rewards
from accelerate.utils import gather_object, is_peft_model

from trl_ext.data.checks import column_of, first_row
from trl_ext.engine.cycle import Cycle
from trl_ext.errors import InputError, require_choice, require_number
from trl_ext.measures import Tally, problem_key, reaches, scores_by_problem, tally
from trl_ext.models.adapter_base import complete_adapter_folder
from trl_ext.rewards import REWARDS, unreadable_golds, vote_labels
from trl_ext.rewards.golds import unbound
from trl_ext.trainer.diagnostics import DiagnosingTrainer
from trl_ext.trainer.episodes import env

_FORMAT_REWARDS = (REWARDS["think_format"], trl.rewards.think_format_reward)
_GRADERS = (*(f for f in REWARDS.values() if f not in _FORMAT_REWARDS), trl.rewards.accuracy_reward)
_GRADERS += (trl.rewards.reasoning_accuracy_reward,)
_GOLDS_LISTED = 10
_READ_BY_VOTES = {"prompts": "prompt", "options": "options", "still_thinking": "still_thinking"}


class _Sample(NamedTuple):
    key: str
    rewards: list[float]
    """Of the functions that decide."""
    success: bool | None
    completion: Any
    row: dict[str, Any]


class EvaluatingTrainer(DiagnosingTrainer):
    def _set_up_evaluation(self, pass_reward: str | None, pass_threshold: float) -> None:
        require_number("pass_threshold", pass_threshold)
        self._pass_threshold = pass_threshold
        self._tallies: dict[str, list[Tally]] = defaultdict(list)
        functions = [unbound(each)[0] for each in self.reward_funcs]
        if pass_reward is not None:
            require_choice("pass_reward", pass_reward, self.reward_func_names)
            if self.reward_func_names.count(pass_reward) > 1:
                raise InputError(f"`pass_reward` is `{pass_reward}`, the name of several functions. Rename one.")
            self._deciding = [self.reward_func_names.index(pass_reward)]
        else:
            graders = [index for index, each in enumerate(functions) if each in _GRADERS or each is env]
            self._deciding = graders[:1] or [i for i, each in enumerate(functions) if each not in _FORMAT_REWARDS]
        self._check_best_metric()
        self._list_unreadable_golds()

    def _check_best_metric(self) -> None:
        """Or it would fail only at the first evaluation."""
        metric, n = self.args.metric_for_best_model, self.num_generations_eval
        if self.args.load_best_model_at_end and metric in ("loss", "eval_loss"):
            self._say_once(
                "The best model will be chosen by the loss, which in GRPO does not say how good it is. Set "
                "`metric_for_best_model` to `reward` or `pass@1`."
            )
        if not (found := re.search(r"(pass|avg|maj)@(\d+)$", metric or "")):
            return
        if not self._deciding:
            raise InputError(f"`{metric}` needs a reward function that grades answers. Add one, or set `pass_reward`.")
        if found[1] == "maj" and self._env is not None:
            raise InputError(f"`metric_for_best_model` is `{metric}`, but episodes have no answers to vote for.")
        if not (1 <= int(found[2]) <= n if found[1] == "pass" else int(found[2]) == n):
            raise InputError(
                f"`metric_for_best_model` is `{metric}`, but evaluation draws {n} samples of a problem. Set "
                "`num_generations_eval`, or choose another metric."
            )

    def _list_unreadable_golds(self) -> None:
        ours = [f for f in self.reward_funcs if unbound(f)[0] in REWARDS.values()]
        for name, dataset in self._named_datasets().items() if ours and self.accelerator.is_main_process else ():
            if "answer" not in first_row(dataset, name):
                continue
            answers = column_of(dataset, "answer")
            for function in ours:
                if rows := unreadable_golds(function, answers):
                    listed = ", ".join(f"row {row} ({answers[row]!r:.60})" for row in rows[:_GOLDS_LISTED])
                    more = f", and {len(rows) - _GOLDS_LISTED:,} more" * (len(rows) > _GOLDS_LISTED)
                    grader = self.reward_func_names[self.reward_funcs.index(function)]
                    self._say_once(
                        f"`{grader}` cannot read, and will not score, these answers of the {name}: {listed}{more}."
                    )

    def _plan(self, micro_batches: list[dict[str, Any]]) -> Cycle:
        cycle = super()._plan(micro_batches)
        if not self.model.training and self._deciding:
            samples, size = gather_object(self._own_samples()), self._group_size
            for start in range(0, len(samples), size):
                if found := self._tally(samples[start : start + size]):
                    self._tallies[samples[start].key].append(found)
                else:
                    self._say_once(f"pass@k leaves out the problems that get no score from {self._deciding_names}.")
        return cycle

    @property
    def _deciding_names(self) -> str:
        return ", ".join(f"`{self.reward_func_names[index]}`" for index in self._deciding)

    def _own_samples(self) -> list[_Sample]:
        round_ = self._round
        first = self.accelerator.process_index * len(round_.rows)
        rewards = round_.rewards_per_function[first : first + len(round_.rows), self._deciding].tolist()
        if self._env is None:
            rows = zip(round_.rows, rewards, round_.completions, round_.scored_rows, strict=True)
            return [_Sample(problem_key(row), scores, None, text, shown) for row, scores, text, shown in rows]
        by_success = [self.reward_funcs[index] for index in self._deciding] == [env]
        return [
            _Sample(
                problem_key(e.options | {"noise_seed": None}),
                scores,
                self._success(e) if by_success else None,
                None,
                {},
            )
            for e, scores in zip(self._episodes, rewards, strict=True)
        ]

    def _tally(self, group: list[_Sample]) -> Tally | None:
        # A function that gives `None` does not apply to the row.
        lowest = [min((r for r in sample.rewards if not math.isnan(r)), default=None) for sample in group]
        correct = [
            reward is not None and (reaches(reward, self._pass_threshold) if sample.success is None else sample.success)
            for reward, sample in zip(lowest, group, strict=True)
        ]
        if self._env is not None:
            return tally(lowest, correct)
        columns = {name: [sample.row.get(column) for sample in group] for name, column in _READ_BY_VOTES.items()}
        votes = vote_labels(self.reward_funcs[self._deciding[0]], [sample.completion for sample in group], **columns)
        return tally(lowest, correct, votes)

    @override
    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._tallies.clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if len(self._deciding) > 1:
            self._say_once(
                f"For pass@k, a sample is correct if each of {self._deciding_names} gives it {self._pass_threshold:g} "
                "or more. To let one of them decide, set `pass_reward`."
            )
        if self._tallies:
            # Repeats come from the dataset, and from filling the last batch of several processes.
            scores = scores_by_problem(list(map(_pooled, self._tallies.values())), self.num_generations_eval)
            del scores["reward"]
            output.metrics.update({f"{metric_key_prefix}_{name}": float(each.mean()) for name, each in scores.items()})
            output.metrics[f"{metric_key_prefix}_problems"] = len(self._tallies)
        return output

    @override
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if is_peft_model(model := self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
            complete_adapter_folder(model, output_dir or self.args.output_dir, state_dict, self.args.trust_remote_code)


def _pooled(tallies: list[Tally]) -> Tally:
    votes = [each.majority for each in tallies if each.majority is not None]
    samples, correct = sum(each.samples for each in tallies), sum(each.correct for each in tallies)
    return replace(tallies[0], samples=samples, correct=correct, majority=fmean(votes) if votes else None)
