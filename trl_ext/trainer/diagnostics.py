"""Measures episodes and reasoning, saves samples, and warns of collapse."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, override

import torch
from accelerate.utils import gather_object

from trl_ext.engine.cycle import Cycle
from trl_ext.engine.objective import Layout
from trl_ext.episodes.collapse import CollapseWatch
from trl_ext.episodes.config import EpisodeConfig
from trl_ext.episodes.episode import Episode
from trl_ext.episodes.reasoning import reasoning_span
from trl_ext.episodes.transcripts import write_samples
from trl_ext.functional import reasoning_information, reward_std
from trl_ext.rollout import Group, Rollout
from trl_ext.trainer.episodes import EpisodeTrainer

# Each reasoning is scored under every context, so the cost grows with their product.
_MOST_GROUPS_COMPARED = 8

type Reasoning = tuple[tuple[int, ...], list[int]]
"""The context up to the opening tag, and the tokens inside the tags."""


class DiagnosingTrainer(EpisodeTrainer):
    _watch: CollapseWatch | None
    _spreads: list[float]
    _successes: list[float]
    _examined: list[Episode]
    """This process's episodes of a generation's first round."""

    def _set_up_diagnostics(self) -> None:
        is_watched = self._env is not None or isinstance(self.args, EpisodeConfig)
        self._watch = CollapseWatch() if is_watched else None
        self._env_names: set[str] = set()
        self._reporting_success: set[tuple[int, str | None]] = set()
        """Environments, by their factory and name. Many report success only as an episode ends by it."""

    def _gather_groups(self, micro_batches: list[dict[str, Any]]) -> tuple[list[Group], Layout]:
        """Called for each round of a generation."""
        gathered = super()._gather_groups(micro_batches)
        self._spreads += map(reward_std, self._round.own_rewards.view(-1, self._group_size))
        if self._env is not None:
            self._successes += self._log_episodes()
            self._examined = self._examined or self._episodes
        return gathered

    def _plan(self, micro_batches: list[dict[str, Any]]) -> Cycle:
        self._spreads, self._successes, self._examined = [], [], []
        cycle = super()._plan(micro_batches)
        spread, success = fmean(self._spreads), fmean(self._successes) if self._successes else None
        self._log_value("reward_group_std", spread)
        if self._watch is None:
            return cycle
        every = self._episode_config.diagnostics_steps
        is_due = every and self._generation_index % every == 0
        if self._env is not None and (is_due if self.model.training else every):
            self._save_samples()
        if self.model.training:
            self._heed(
                self._watch.see_generation(spread, success, self._sampled_entropy.get("train"), len(cycle.groups))
            )
            if self._env is not None and is_due:
                self._measure_reasoning(self._watch)
        return cycle

    @override
    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        successes = self._metrics["eval"].get("episodes/success")
        if successes and self._watch is not None and self.is_in_train:
            self._watch.see_evaluation(fmean(successes))
            self._heed(None)
            self.control.should_training_stop |= self._meter.ends_run
        super().log(logs, *args, **kwargs)

    def _heed(self, warning: str | None) -> None:
        if warning:
            self._say_once(f"Step {self.state.global_step + 1}: {warning}")
        if self._watch and self._watch.verdict and self._episode_config.stop_on_collapse:
            self._say_once(f"The run stops early, by `stop_on_collapse`: {self._watch.verdict}.")
            self._meter.ends_run = True

    def _log_episodes(self) -> list[float]:
        """Returns whether each succeeded, if the environment says."""
        names = gather_object([episode.name for episode in self._episodes if "success" in episode.info])
        self._reporting_success |= {(id(self._hosts[self._mode].factory), name) for name in names}
        measured = gather_object([(e.name, list(self._measures(e))) for e in self._episodes])
        for warning in gather_object([e.info["warning"] for e in self._episodes if "warning" in e.info]):
            self._say_once(warning, key=warning.partition(":")[0])
        self._env_names |= {name for name, _ in measured if name}
        pairs = [pair for _, measures in measured for pair in measures]
        for metric, value in pairs:
            self._log_value(f"episodes/{metric}", value)
        for name, measures in measured if len(self._env_names) > 1 else ():
            for metric, value in measures:
                if name and metric in ("success", "return"):
                    self._log_value(f"episodes/{name}/{metric}", value)

        counts = Counter(metric for metric, value in pairs if value)
        if counts["overflowed"] > len(measured) / 2:
            self._say_once(
                "Most episodes ran out of tokens (see `episodes/overflowed`). `max_completion_length` bounds all of an "
                "episode's replies and observations together: raise it, or set `max_turn_length`."
            )
        if counts["observation_cut"]:
            self._say_once("An observation was cut at `max_observation_length` (see `episodes/observation_cut`).")
        return [value for metric, value in pairs if metric == "success"]

    def _measures(self, episode: Episode) -> Iterator[tuple[str, float]]:
        yield "failed", bool(episode.failure)
        yield "overflowed", episode.overflowed
        yield "observation_cut", episode.was_cut
        if episode.reward is None:
            return
        yield "return", episode.reward
        yield "turns", len(episode.turns)
        yield from episode.info.get("metrics", {}).items()
        if self._success(episode) is not None:
            yield "success", float(episode.info.get("success", 0))
        for turn in episode.turns:
            yield "reasoning_length", len(reasoning_span(self._tokenizer, turn))
            if "invalid_action" in turn.info:
                yield "invalid_actions", float(turn.info["invalid_action"])

    def _success(self, episode: Episode) -> bool | None:
        is_reported = (id(self._hosts[self._mode].factory), episode.name) in self._reporting_success
        return bool(episode.info.get("success")) if is_reported else None

    def _save_samples(self) -> None:
        if self.accelerator.is_main_process:
            name = f"{self._mode}-{self.state.global_step:06d}.txt"
            write_samples(Path(self.args.output_dir, "episodes", name), self._examined)

    def _measure_reasoning(self, watch: CollapseWatch) -> None:
        reasonings = self._sampled_reasonings()
        contexts = list(dict.fromkeys(context for _, (context, _) in reasonings))
        if len(contexts) < 2:
            return
        # A group is one draw of a context, so one that two groups share counts twice.
        columns = list(dict.fromkeys((group, context) for group, (context, _) in reasonings))
        limit = self._loop.context_length or torch.inf
        reasonings = [pair for pair in reasonings if len(pair[1][1]) + max(map(len, contexts)) <= limit]
        if len(reasonings) < 2:
            return
        crossed = [{context: _as_rollout(context, ids) for context in contexts} for _, (_, ids) in reasonings]
        logps = self._score(self.model, [rollout for row in crossed for rollout in row.values()])
        measures = reasoning_information(
            torch.tensor([[logps[row[context]].sum() for _, context in columns] for row in crossed]),
            torch.tensor([[context == own for _, context in columns] for _, (own, _) in reasonings]),
            torch.tensor([len(ids) for _, (_, ids) in reasonings]),
        )
        for name, value in measures.items():
            self._log_value(f"reasoning/{name}", value)
        names = ("retrieval_accuracy", "retrieval_chance", "conditional_entropy")
        self._heed(watch.see_reasoning(*(measures[name] for name in names)))

    def _sampled_reasonings(self) -> list[tuple[int, Reasoning]]:
        """First turns with their groups, evenly over the groups."""
        found: Sequence[Reasoning | None] = gather_object([self._first_reasoning(e) for e in self._examined])
        placed = [(*divmod(place, self._group_size), reasoning) for place, reasoning in enumerate(found) if reasoning]
        groups = list(dict.fromkeys(group for group, _, _ in placed))[:_MOST_GROUPS_COMPARED]
        placed.sort(key=lambda entry: entry[1])
        return [(g, reasoning) for g, _, reasoning in placed if g in groups][: self._episode_config.diagnostics_samples]

    def _first_reasoning(self, episode: Episode) -> Reasoning | None:
        span = range(0) if episode.failure else reasoning_span(self._tokenizer, episode.turns[0])
        return (tuple(episode.tokens[: span.start]), episode.tokens[span.start : span.stop]) if span else None


def _as_rollout(context: tuple[int, ...], ids: list[int]) -> Rollout:
    return Rollout(context, torch.tensor(ids), torch.ones(len(ids), dtype=torch.bool), reward=0.0)
