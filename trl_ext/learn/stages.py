"""Runs a set of plugins through the stages, in an order that does not depend on how they were listed."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from trl_ext.errors import InputError
from trl_ext.functional import centred_rewards
from trl_ext.learn.advantages import advantage_divisors
from trl_ext.plugin import Plugin, Run
from trl_ext.rollout import Group, Problem, Rollout


class Stages:
    def __init__(self, plugins: Iterable[Plugin]) -> None:
        self.plugins = sorted(plugins, key=lambda plugin: (type(plugin).__name__, type(plugin).__module__))
        for index, plugin in enumerate(self.plugins):
            if not isinstance(plugin, Plugin):
                raise InputError(
                    f"`plugins` takes instances of `trl_ext.Plugin`, such as `ExternalTraces()`: {plugin!r}."
                )
            if type(plugin) in map(type, self.plugins[:index]):
                raise InputError(f"{type(plugin).__name__} is given twice, counting the config's own. Keep one.")
        for stage in ("choose", "propose", "insert", "estimate"):
            if len(self.using(stage)) > 1:
                raise InputError(f"Only one plugin may `{stage}`, but {self.names(stage)} do. Keep one.")

    def using(self, *stages: str) -> list[Plugin]:
        """The plugins that override any of these stages."""
        return [p for p in self.plugins if any(getattr(type(p), s) is not getattr(Plugin, s) for s in stages)]

    def names(self, *stages: str) -> str:
        return " and ".join(type(plugin).__name__ for plugin in self.using(*stages))

    def setup(self, run: Run) -> None:
        self._run = run
        for plugin in self.plugins:
            plugin.run = run
            plugin.setup()

    def choose(self, groups: list[Group]) -> list[int]:
        return [row for plugin in self.using("choose") for row in plugin.choose(list(groups))]

    def propose(self, problem: Problem) -> list[list[int]]:
        supplied = [list(ids) for plugin in self.using("propose") for ids in plugin.propose(problem)]
        if len(supplied) >= self._run.args.num_generations or not all(supplied):
            raise ValueError(f"{self.names('propose')} must leave a row to sample, and propose no empty completion.")
        return supplied

    def prepare(self, generated: list[Group]) -> list[Group]:
        """From groups with GRPO's advantages to the groups to train on."""
        groups = self._estimate_changed(self._chain("extend", self._chain("screen", generated)), generated)
        for stage in ("estimate", "shape", "select"):
            groups = self._chain(stage, groups)
        return groups

    def record(self, generated: list[Group]) -> None:
        for plugin in self.using("record"):
            plugin.record(list(generated))

    def token_weights(self, rollout: Rollout, logps: Tensor, old_logps: Tensor) -> Sequence[Tensor]:
        factors = (plugin.reweight(rollout, logps, old_logps) for plugin in self.using("reweight"))
        return [factor.detach() for factor in factors if factor is not None]

    def _chain(self, stage: str, groups: list[Group]) -> list[Group]:
        for plugin in self.using(stage):
            groups = getattr(plugin, stage)(list(groups))
            if not isinstance(groups, list) or not all(isinstance(group, Group) for group in groups):
                raise TypeError(f"{type(plugin).__name__}.{stage} must return a list of `Group`.")
            groups = [group for group in groups if group.rollouts]
        return groups

    def _estimate_changed(self, groups: list[Group], generated: list[Group]) -> list[Group]:
        """GRPO's advantages for the groups that plugins have added or changed."""
        untouched = set(generated)
        if untouched.issuperset(groups):
            return groups
        divisors = dict(zip(groups, advantage_divisors(groups, self._run.args.scale_rewards), strict=True))
        return [g if g in untouched else g.with_advantages(centred_rewards(g.rewards) / divisors[g]) for g in groups]
