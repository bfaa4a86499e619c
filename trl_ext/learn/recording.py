"""Collects the generating weights' log-probs for plugins that keep rollouts, reusing passes that run anyway."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from trl_ext.rollout import Group, Rollout, Source

_Content = tuple[tuple[int, ...], bytes, bytes]


class Recording:
    """Rollouts are matched by their tokens, since the stages hand on copies."""

    def __init__(self, generated: list[Group], needs_old_logps: bool) -> None:
        self._generated = generated
        rollouts = [rollout for group in generated for rollout in group.rollouts] if needs_old_logps else []
        self._wanted = {_content(rollout): rollout for rollout in rollouts if _lacks_logps(rollout)}
        self.logps: dict[_Content, Tensor] = {}

    @property
    def is_complete(self) -> bool:
        return len(self.logps) == len(self._wanted)

    def missing(self, apart_from: Iterable[Rollout]) -> list[Rollout]:
        covered = {*self.logps, *map(_content, apart_from)}
        return [rollout for content, rollout in self._wanted.items() if content not in covered]

    def add(self, logps: Mapping[Rollout, Tensor]) -> None:
        for rollout, values in logps.items():
            if (content := _content(rollout)) in self._wanted:
                self.logps[content] = values[: len(rollout.completion_ids)].clone()

    def merge(self, from_each_process: Sequence[Mapping[_Content, Tensor]]) -> None:
        for logps in from_each_process:
            self.logps.update(logps)

    def groups(self) -> list[Group]:
        if not self._wanted:
            return self._generated

        def filled(rollout: Rollout) -> Rollout:
            return replace(rollout, old_logps=self.logps[_content(rollout)]) if _lacks_logps(rollout) else rollout

        return [replace(group, rollouts=tuple(map(filled, group.rollouts))) for group in self._generated]


def _lacks_logps(rollout: Rollout) -> bool:
    return rollout.source is Source.POLICY and rollout.is_scored and rollout.old_logps is None


def _content(rollout: Rollout) -> _Content:
    return rollout.prompt_ids, rollout.completion_ids.numpy().tobytes(), rollout.action_mask.numpy().tobytes()
