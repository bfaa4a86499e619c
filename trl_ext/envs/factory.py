"""Environments as a recipe names them."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import isclass
from typing import Any

from trl_ext.envs.bandit import Bandit
from trl_ext.envs.frozen_lake import FrozenLake
from trl_ext.envs.game import Game
from trl_ext.envs.imports import require_known, resolve
from trl_ext.envs.mix import Mix
from trl_ext.envs.protocol import Env
from trl_ext.envs.reasoning import ReasoningReward
from trl_ext.envs.sokoban import Sokoban
from trl_ext.envs.text_game import TextGame
from trl_ext.envs.tool_factory import tool_env_factory
from trl_ext.errors import InputError, suggest
from trl_ext.rewards import REWARDS
from trl_ext.signatures import signature

_professions = partial(Bandit, names=("Teacher", "Engineer"), test_names=("Librarian", "Trader"))
GAMES: dict[str, Callable[..., Game]] = {
    "bandit": Bandit,
    "bandit_reversed": partial(Bandit, reversed=True),
    "bandit_professions": _professions,
    "bandit_professions_reversed": partial(_professions, reversed=True),
    "frozen_lake": FrozenLake,
    "frozen_lake_no_slip": partial(FrozenLake, slip_probability=0),
    "sokoban": Sokoban,
    "sokoban_large": partial(Sokoban, size=8, boxes=2, depth=10),
    "sokoban_new_vocabulary": partial(Sokoban, vocabulary="W.GBCA@", depth=30),
}
_WRAPPER_KEYWORDS = [keyword for keyword in signature(TextGame).parameters if keyword not in ("game", "name")]


def env_factory(spec: str | Mapping[str, Any] | list[Any]) -> Callable[[], Env]:
    """A function that returns a fresh environment.

    `spec` is a built-in game's name, an import path `package.module:callable`, a mapping with either as its `name` and
    keyword arguments beside it, or a list of these to mix, each with an optional `weight`. A mapping's
    `reasoning_reward` is the import path of a function for `ReasoningReward`.
    """
    if isinstance(spec, list | tuple):
        parts = [dict(part) if isinstance(part, Mapping) else {"name": part} for part in spec]
        weights = [part.pop("weight", 1.0) for part in parts]
        mix = partial(Mix, [env_factory(part) for part in parts], weights)
        mix()  # refuses bad weights now
        return mix
    keywords = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    name, reward_path = keywords.pop("name", None), keywords.pop("reasoning_reward", None)
    if not isinstance(name, str):
        raise InputError(
            "An environment needs a name, as in `sokoban`, `package.module:callable` or `{name: sokoban, size: 8}`."
        )
    if reward_path is not None and ":" not in name and keywords.get("think") is False:
        raise InputError("`reasoning_reward` has nothing to reward with `think: false`. Remove one of them.")
    make = _imported(name, keywords) if ":" in name else _built_in(name, keywords)
    if reward_path is None:
        return make
    reward_fn = resolve(reward_path)
    return lambda: ReasoningReward(make(), reward_fn)


def require_factory(name: str, factory: Any) -> None:
    if factory is not None and (not callable(factory) or (hasattr(factory, "step") and not isclass(factory))):
        raise InputError(
            f"`{name}` is {factory!r:.80}, but must be a function that returns a fresh environment, such as "
            "`lambda: TextGame(Sokoban())` or `trl_ext.envs.env_factory('sokoban')`."
        )


def reward_named(name: str) -> Callable[..., Any]:
    """One of ours, or `package.module:function`."""
    if ":" in name or name.endswith(".py"):
        return resolve(name)
    if (reward := REWARDS.get(name.removesuffix("_reward"))) is None:
        raise InputError(
            f"There is no reward `{name}`.{suggest(name, REWARDS)} Use one of {', '.join(REWARDS)}, or an import path "
            "such as `package.module:function`."
        )
    return reward


def _built_in(name: str, keywords: dict[str, Any]) -> Callable[[], Env]:
    if name == "tools":
        return tool_env_factory(keywords)
    if name not in GAMES:
        raise InputError(
            f"There is no environment `{name}`.{suggest(name, GAMES)} "
            f"Use one of {', '.join(GAMES)}, tools, or an import path such as `package.module:callable`."
        )
    require_known(name, keywords, [*signature(GAMES[name]).parameters, *_WRAPPER_KEYWORDS])
    for_wrapper = {keyword: keywords.pop(keyword) for keyword in _WRAPPER_KEYWORDS if keyword in keywords}

    def make() -> Env:
        return TextGame(GAMES[name](**keywords), name=name, **for_wrapper)

    make().reset(seed=0)  # refuses bad values now, before a model loads
    return make


def _imported(path: str, keywords: dict[str, Any]) -> Callable[[], Env]:
    """Checks the call without making it: a user's environment may be costly to start."""
    function = resolve(path)
    parameters = signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        require_known(path, keywords, parameters)
    try:
        signature(function).bind(**keywords)
    except TypeError as error:
        raise InputError(f"`{path}` cannot be called: {error}. Give it beside `name`.") from None
    return partial(function, **keywords)
