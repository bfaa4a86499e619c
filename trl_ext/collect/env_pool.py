"""Runs users' environments side by side, and checks what they return."""

import copy
import random
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np
import torch

from trl_ext.collect.episode import Episode
from trl_ext.collect.episode_config import LoopConfig
from trl_ext.envs.protocol import Env, Info, Malformed, Step, close, reset, step
from trl_ext.errors import InputError, ServiceDown
from trl_ext.random_state import torch_generators_kept
from trl_ext.threads import Worker, settle

_HANGS_RUNNING = 3


class EnvPool:
    """The environments of a batch of episodes. A call that fails ends its episode, and gives no result."""

    def __init__(self, factory: Callable[[], Env], config: LoopConfig, device: torch.device) -> None:
        self.factory, self._config, self._device = factory, config, device
        self._envs: dict[Episode, Any] = {}
        self._threads: dict[Episode, Worker] = {}
        self._owners: dict[int, Episode] = {}
        self._hung: set[Episode] = set()
        self._seeds_globally: bool | None = None

    def reset(self, episodes: Sequence[Episode]) -> dict[Episode, tuple[str, Info]]:
        """Those that seed a global generator, as GEM's do, reset one by one, or a group would not share its state."""
        results: dict[Episode, tuple[str, Info]] = {}
        done = 0
        # An environment that seeds torch would otherwise make every visit to a state sample the same tokens.
        with torch_generators_kept(self._device):
            while done < len(episodes):
                latest = episodes[max(done - _HANGS_RUNNING, 0) : done]
                if len(latest) == _HANGS_RUNNING and self._hung.issuperset(latest):
                    for episode in episodes[done:]:  # each would take the whole time limit
                        episode.failure, episode.is_over = latest[-1].failure, True
                    break
                batch = episodes[done:] if self._seeds_globally is False else episodes[done : done + 1]
                before, done = _global_generators(), done + len(batch)
                results |= self._call("reset", {episode: partial(self._start, episode) for episode in batch})
                self._seeds_globally = bool(self._seeds_globally) or _global_generators() != before
                if self._seeds_globally and len(batch) > 1:  # a mix has shown its first such environment
                    self.close()
                    return self.reset([episode for episode in episodes if not episode.is_over])
        return results

    def step(self, replies: Mapping[Episode, str]) -> dict[Episode, Step]:
        with torch_generators_kept(self._device):
            return self._call("step", {e: partial(step, self._envs[e], text) for e, text in replies.items()})

    def close(self) -> None:
        """A failure to close costs no episode: its rewards are in."""
        futures = {episode: self._submit(episode, partial(close, env)) for episode, env in list(self._envs.items())}
        wait([future for episode, future in futures.items() if episode not in self._hung], self._config.env_timeout)
        for thread in self._threads.values():
            thread.end()
        self._envs, self._threads, self._owners, self._hung = {}, {}, {}, set()

    def _start(self, episode: Episode) -> tuple[str, Info]:
        envs, owners = self._envs, self._owners  # a call that returns after its time limit must not join the next batch
        envs[episode] = env = self.factory()
        part: Any = env
        while hasattr(part, "step"):  # wrappers keep what they wrap as `env`
            if owners.setdefault(id(part), episode) is not episode:
                raise Malformed("`env` returned the same object twice, but each episode needs a fresh environment.")
            part = getattr(part, "__dict__", {}).get("env")
        return reset(env, episode.seed, copy.deepcopy(episode.options))

    def _call(self, method: str, calls: Mapping[Episode, Callable[[], Any]]) -> dict[Episode, Any]:
        futures = {episode: self._submit(episode, call) for episode, call in calls.items()}
        deadline, results = time.monotonic() + self._config.env_timeout, {}
        for episode, future in futures.items():
            if not wait([future], max(deadline - time.monotonic(), 0)).done:
                self._hung.add(episode)
                episode.failure = f"`{method}` gave no answer in {self._config.env_timeout:g} s (`env_timeout`)."
            elif (error := future.exception()) is None:
                results[episode] = future.result()
            elif isinstance(error, Malformed | ServiceDown):
                episode.failure = str(error)
                episode.stops_run = ServiceDown if isinstance(error, ServiceDown) else InputError
            else:
                place = traceback.extract_tb(error.__traceback__)[-1]
                cause = f"{type(error).__name__}: {error!s:.1000}"
                episode.failure = f"`{method}` raised {cause} (at {place.filename}:{place.lineno})"
                if "thread" in cause and self._config.env_threads:
                    episode.failure += " If it needs the main thread, set `env_threads=False`."
            episode.is_over |= episode not in results
        return results

    def _submit(self, episode: Episode, call: Callable[[], Any]) -> Future:
        if not self._config.env_threads:
            return settle(Future(), call, catching=Exception)
        # Each has its own, since connections and simulators often belong to the thread that made them.
        if episode not in self._threads:
            self._threads[episode] = Worker()
        return self._threads[episode].submit(call)


def _global_generators() -> tuple:
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes()
