"""Remembers a tool's results, since the rollouts of a group often make the same call."""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from trl_ext.errors import InputError, require_count


def cached[**P](function: Callable[P, str], size: int = 10_000, characters: int = 50_000_000) -> Callable[P, str]:
    """`function`, remembering its `size` most recently used results, up to `characters` in all.

    Threads that make the same call at once share one run of it, which `lru_cache` would repeat for each.
    An error is not remembered. Arguments must be hashable.
    """
    require_count("size", size)
    require_count("characters", characters)
    if inspect.iscoroutinefunction(function):
        raise InputError("`cached` takes a plain function, not an `async` one.")
    results: OrderedDict[Hashable, str] = OrderedDict()
    running: dict[Hashable, Future[str]] = {}
    lock = threading.Lock()
    held = 0

    def remember(key: Hashable, result: str) -> None:
        nonlocal held
        if len(str(result)) <= characters:
            results[key] = result
            held += len(str(result))
        while len(results) > size or held > characters:
            held -= len(str(results.popitem(last=False)[1]))

    @functools.wraps(function, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> str:
        key = (args, frozenset(kwargs.items()))
        mine: Future[str] = Future()
        with lock:
            if key in results:
                results.move_to_end(key)
                return results[key]
            first = running.setdefault(key, mine)
        if first is mine:
            try:
                mine.set_result(function(*args, **kwargs))
            except BaseException as error:  # whatever it is, the waiting threads must hear of it
                mine.set_exception(error)
            with lock:
                del running[key]
                if mine.exception() is None:
                    remember(key, mine.result())
        return first.result()

    return call
