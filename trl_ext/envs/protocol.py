"""What an environment is: Gymnasium's two methods, over text. The functions call them, and check what they return."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, Protocol

from trl_ext.signatures import signature

type Info = dict[str, Any]
type Step = tuple[str, float, bool, bool, Info]  # text, reward, terminated, truncated, info

_TEXT_KEYS, _NUMBER_KEYS = (
    ("system", "prefill", "suffix", "warning"),
    ("success", "invalid_action", "unfinished_reward"),
)


class Env(Protocol):
    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]: ...

    def step(self, reply: str, /) -> Step: ...


class Malformed(Exception):
    """An environment broke the protocol."""


def reset(env: Env, seed: int | None, options: Info | None) -> tuple[str, Info]:
    """Passes `options` only to a `reset` that takes them. GEM's do not."""
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise Malformed(f"`env` returned {reprlib.repr(env)}, but must return an object with `reset` and `step`.")
    parameters = signature(env.reset).parameters
    takes_options = "options" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    result = env.reset(seed=seed, options=options) if takes_options else env.reset(seed=seed)
    if not _has_text_and_info(result, length=2):
        raise Malformed(f"`reset` returned {reprlib.repr(result)}, but must return (text: str, info: dict).")
    return _read(*result)


def step(env: Env, reply: str) -> Step:
    result = env.step(reply)
    if not (_has_text_and_info(result, length=5) and all(map(_is_number, result[1:4]))):
        raise Malformed(
            f"`step` returned {reprlib.repr(result)}, but must return "
            "(text: str, reward: float, terminated: bool, truncated: bool, info: dict)."
        )
    if not math.isfinite(result[1]):
        raise ValueError(f"the reward is {result[1]}")
    text, info = _read(result[0], result[4])
    return text, float(result[1]), bool(result[2]), bool(result[3]), info


def close(env: Env) -> None:
    """`close` is optional."""
    if callable(closer := getattr(env, "close", None)):
        closer()


def _read(text: str, given: Mapping[str, Any]) -> tuple[str, Info]:
    """The info is a copy, since an environment may change one dictionary from turn to turn."""
    ours = (*_TEXT_KEYS, *_NUMBER_KEYS, "name", "stop", "metrics")
    info = {key: value for key, value in given.items() if value is not None or key not in ours}
    if isinstance(info.get("stop"), str):
        info["stop"] = [info["stop"]]
    stops, metrics = info.get("stop", []), info.get("metrics", {})
    are_stops = isinstance(stops, list | tuple) and all(isinstance(stop, str) and stop for stop in stops)
    checks = [
        ("stop", are_stops, "a list of strings that end a reply"),
        ("metrics", isinstance(metrics, Mapping) and all(map(_is_number, metrics.values())), "a mapping to numbers"),
        *((key, isinstance(info.get(key, ""), str), "a string") for key in _TEXT_KEYS),
        *((key, _is_number(info.get(key, 0)), "true or false, or a number") for key in _NUMBER_KEYS),
    ]
    for key, is_right, expected in checks:
        if not is_right:
            raise Malformed(f"`info[{key!r}]` is {reprlib.repr(info[key])}, but must be {expected}.")
    suffix = info.pop("suffix", "")  # where GEM's games show their board
    return f"{text}\n{suffix}" if suffix else text, info


def _has_text_and_info(result: Any, length: int) -> bool:
    is_whole = isinstance(result, tuple | list) and len(result) == length
    return is_whole and isinstance(result[0], str) and isinstance(result[-1], Mapping)


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__")
