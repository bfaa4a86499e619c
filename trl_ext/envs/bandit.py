"""The two-armed bandit of RAGEN (arXiv 2504.20073), whose arms differ only by name."""

from collections.abc import Sequence
from random import Random
from typing import Any

from trl_ext.envs.game import Game, Outcome
from trl_ext.envs.protocol import Info
from trl_ext.envs.seeding import stream
from trl_ext.errors import InputError, require_flag, require_number

type Names = Sequence[str] | Sequence[Sequence[str]]


class Bandit(Game):
    """The safe arm pays a little every time. Success is choosing an arm that pays the most on average.

    `names` is a (safe, risky) pair, or a list of pairs that the seed picks from. `test_names` takes its place in
    evaluation. `reversed` swaps the roles in both.
    """

    name = "bandit"
    rules = "Pick the slot machine that pays more on average. Names hint at payoffs."
    single_move = True

    def __init__(
        self,
        names: Names = ("Phoenix", "Dragon"),
        test_names: Names | None = None,
        reversed: bool = False,
        safe_reward: float = 0.15,
        risky_reward: float = 1.0,
        risky_probability: float = 0.25,
    ) -> None:
        require_flag("reversed", reversed)
        require_number("safe_reward", safe_reward)
        require_number("risky_reward", risky_reward)
        require_number("risky_probability", risky_probability, 0, 1)
        self.names = _pairs("names", names)
        self.test_names = self.names if test_names is None else _pairs("test_names", test_names)
        self.reversed = reversed
        self.safe_reward, self.risky_reward = float(safe_reward), float(risky_reward)
        self.risky_probability = risky_probability

    def _start(self, seed: int, noise: Random, options: Info) -> None:
        layout = stream("bandit", seed)
        pair = layout.choice(self.test_names if options.get("evaluation") else self.names)
        self.actions = tuple(layout.sample(pair, 2))
        self._risky = pair[0 if self.reversed else 1]
        self._noise = noise

    def _play(self, action: str) -> Outcome:
        risky_mean = self.risky_reward * self.risky_probability
        if action != self._risky:
            return Outcome(self.safe_reward, over=True, success=self.safe_reward >= risky_mean)
        paid = self._noise.random() < self.risky_probability
        return Outcome(self.risky_reward if paid else 0.0, over=True, success=risky_mean >= self.safe_reward)

    def _render(self) -> str:
        return ", ".join(self.actions)


def _pairs(setting: str, names: Any) -> list[Sequence[str]]:
    pairs = [names] if _is_pair(names) else names
    if not (isinstance(pairs, Sequence) and pairs and all(map(_is_pair, pairs))):
        raise InputError(
            f"`{setting}` is {names!r}, but must be two different names, as [safe, risky], or a list of such pairs."
        )
    return [[name.strip() for name in pair] for pair in pairs]


def _is_pair(names: object) -> bool:
    return (
        isinstance(names, list | tuple)
        and all(isinstance(name, str) and name.strip() for name in names)
        and len({name.strip().casefold() for name in names}) == len(names) == 2
    )
