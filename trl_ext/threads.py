"""A thread for users' code, which may hang."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Queue, ShutDown
from typing import Any


class Worker:
    """Runs calls in order. A daemon, unlike a pool's threads, so that a hung call lets the program end."""

    def __init__(self) -> None:
        self._jobs: Queue[tuple[Callable[[], Any], Future]] = Queue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, call: Callable[[], Any]) -> Future:
        future: Future = Future()
        self._jobs.put((call, future))
        return future

    def end(self) -> None:
        """After the calls so far."""
        self._jobs.shutdown()

    def _serve(self) -> None:
        with suppress(ShutDown):
            while True:
                call, future = self._jobs.get()
                settle(future, call, catching=BaseException)


def settle(future: Future, call: Callable[[], Any], catching: type[BaseException]) -> Future:
    try:
        future.set_result(call())
    except catching as error:
        future.set_exception(error)
    return future
