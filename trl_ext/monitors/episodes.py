"""Measures episodes, and saves a few of them to read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override

from trl_ext.collect.batch import Batch
from trl_ext.collect.episode import Episode
from trl_ext.monitors.monitor import BatchEvent, Monitor
from trl_ext.monitors.reasoning_span import reasoning_span
from trl_ext.monitors.transcripts import write_samples


@dataclass
class Successes:
    """Many environments report success only as an episode ends by it. Their silence then means failure."""

    has_one_env: bool
    """Whether evaluation plays training's."""
    _reporting: set[tuple[bool, str | None]] = field(default_factory=set)

    def of(self, event: BatchEvent) -> list[bool | None]:
        """For each row: `None` if its environment has never reported success, or if its episode failed in training."""
        env = self.has_one_env or event.is_training
        seen = event.batch.gather(lambda c: (c.episode.name, c.episode.info.get("success"), c.has_failed))
        self._reporting |= {(env, name) for name, success, _ in seen if success is not None}
        return [
            None
            if (env, name) not in self._reporting or (failed and event.is_training)
            else bool(success and not failed)
            for name, success, failed in seen
        ]


@dataclass(eq=False)
class EpisodeMonitor(Monitor):
    successes: Successes
    tokenizer: Any
    folder: Path
    every: int
    """Generations between saved episodes; 0 for none."""
    _env_names: set[str] = field(default_factory=set)

    @override
    def on_batch(self, event: BatchEvent) -> None:
        self._log(event)
        self._pass_on_warnings(event.batch)
        is_due = self.every and not (event.is_training and event.generation % self.every)
        if is_due and self.reporter.is_main_process:
            name = f"{'train' if event.is_training else 'eval'}-{event.step:06d}.txt"
            write_samples(self.folder / name, [each.episode for each in event.batch.own.values()])

    def _log(self, event: BatchEvent) -> None:
        measured = event.batch.gather(lambda c: (c.episode.name, list(self._measures(c.episode))))
        self._env_names |= {name for name, _ in measured if name}
        counts: Counter[str] = Counter()
        for (name, measures), success in zip(measured, self.successes.of(event), strict=True):
            for metric, value in [*measures, *([] if success is None else [("success", success)])]:
                self.reporter.log(f"episodes/{metric}", value)
                counts[metric] += bool(value)
                if name and len(self._env_names) > 1 and metric in ("success", "return"):
                    self.reporter.log(f"episodes/{name}/{metric}", value)
        if counts["overflowed"] > len(measured) / 2:
            self.reporter.warn(
                "Most episodes ran out of tokens (see `episodes/overflowed`). `max_completion_length` bounds all of an "
                "episode's replies and observations together: raise it, or set `max_turn_length`."
            )
        if counts["observation_cut"]:
            self.reporter.warn("An observation was cut at `max_observation_length` (see `episodes/observation_cut`).")

    def _pass_on_warnings(self, batch: Batch) -> None:
        for warning in filter(None, batch.gather(lambda completion: completion.episode.info.get("warning"))):
            self.reporter.warn(warning, key=warning.partition(":")[0])

    def _measures(self, episode: Episode) -> Iterator[tuple[str, float]]:
        yield "failed", bool(episode.failure)
        yield "overflowed", episode.overflowed
        yield "observation_cut", episode.was_cut
        if episode.reward is None:
            return
        yield "return", episode.reward
        yield "turns", len(episode.turns)
        yield from episode.info.get("metrics", {}).items()
        for turn in episode.turns:
            yield "reasoning_length", len(reasoning_span(self.tokenizer, turn))
            if "invalid_action" in turn.info:
                yield "invalid_actions", float(turn.info["invalid_action"])
