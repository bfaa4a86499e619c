"""Turns SIGTERM and Ctrl-C into an exception, at a moment when the run can bear one."""

import os
import signal
import threading
import time
from typing import Any, Self

# A scheduler signals each process, and a launcher then passes its own signal on. That is one request, not two.
ECHO_SECONDS = 1.0


class Interrupted(KeyboardInterrupt):
    """No `except Exception` in a reward or an environment catches it."""


class Signals:
    """Holds the first signal until `release()` or the end of its block. A second one ends the program at once.

    At the end of the block, Ctrl-C becomes `KeyboardInterrupt` and SIGTERM becomes `SystemExit`. Outside the main
    thread, which alone receives signals in Python, it does nothing.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.is_repeated = False
        self._is_held, self._received_at, self._process = True, 0.0, os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # `None`: set outside Python
                    self._previous[number] = signal.signal(number, self._handle)
        if (
            isinstance(outer := getattr(self._previous.get(signal.SIGTERM), "__self__", None), Signals)
            and outer.received
        ):
            self.note(outer.received)
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is None or isinstance(error, Exception | SystemExit):
            return
        if callable(handler := self._previous.get(self.received)) and handler is not signal.default_int_handler:
            handler(self.received, None)
        raise (KeyboardInterrupt() if self.received == signal.SIGINT else SystemExit(128 + self.received)) from None

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        """Raises `Interrupted` if a signal has come, and otherwise as soon as one does."""
        self._is_held = False
        if self.received is not None:
            self.hold()
            raise Interrupted

    def note(self, number: int) -> None:
        """Counts a signal as received, as when another process got it."""
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()

    def _handle(self, number: int, _frame: Any) -> None:
        is_fork = os.getpid() != self._process  # such as a worker of a reward's pool, which is ended by SIGTERM
        if self.received is None and not is_fork:
            self.note(number)
            if not self._is_held:
                self.release()
        elif is_fork or time.monotonic() - self._received_at > ECHO_SECONDS:
            self.is_repeated = True
            if number == signal.SIGINT:  # a notebook's kernel must live on
                raise KeyboardInterrupt
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
