"""Hands jobs to worker processes, from any thread.

They are plain subprocesses. `multiprocessing` would either run the user's script again or fork a process that holds
threads and CUDA.
"""

import atexit
import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

_MOST_WORKERS = 4
_SECONDS_BEFORE_HELP = 0.5  # starting a worker costs about a second, so a quick batch does not start another
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from trl_ext.rewards.maths.worker import serve; serve()"

logger = logging.getLogger("trl_ext")


class _Worker:
    def __init__(self) -> None:
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *paths],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # SymPy's steps follow the order of sets
            start_new_session=True,  # Ctrl-C in a terminal or notebook is not meant for it
        )
        self.is_ready = False

    def send(self, job: Any) -> None:
        with suppress(BrokenPipeError):  # its death shows when the result is read
            self.process.stdin.write(json.dumps(job).encode() + b"\n")

    def fileno(self) -> int:
        return self.process.stdout.fileno()

    def receive(self) -> bytes:
        """Its next line, or nothing if it has died."""
        line = self.process.stdout.readline()
        if not (line or self.is_ready):
            code = self.process.wait()
            raise RuntimeError(f"The maths grader's process ended as it started, with code {code}. Its error is above.")
        self.is_ready = True
        return line

    def disconnect(self) -> None:
        self.process.stdin.close()
        self.process.stdout.close()

    def stop(self) -> None:
        self.disconnect()
        if not self.is_ready:
            self.process.kill()
        self.process.wait()


def _with_output(workers: list[Any]) -> list[Any]:
    return wait(workers, _SECONDS_BEFORE_HELP)


class _Pool:
    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._forget_workers()
        self._has_warned = False

    def run(self, name: str, jobs: Sequence[Sequence[Any]], seconds: float) -> list[Any]:
        """Each job's result, or `None` where it ran out of time. Only time on a processor counts."""
        results: list[Any] = [None] * len(jobs)
        waiting, retries = deque(range(len(jobs))), [0] * len(jobs)
        held: dict[_Worker, int | None] = {}  # each one's job, or None while it starts
        help_at = time.monotonic() + _SECONDS_BEFORE_HELP
        try:
            while waiting or any(index is not None for index in held.values()):
                while waiting and (
                    worker := self._take(not held, None not in held.values() and time.monotonic() > help_at)
                ):
                    index = held[worker] = waiting.popleft() if worker.is_ready else None
                    if index is not None:
                        worker.send([name, jobs[index], seconds])
                for worker in _with_output(list(held)):
                    line = worker.receive()
                    index = held.pop(worker)
                    self._release(worker, is_usable=bool(line))
                    if index is None:
                        help_at = time.monotonic() + _SECONDS_BEFORE_HELP
                    elif line:
                        results[index] = json.loads(line)
                    elif retries[index] < _MOST_WORKERS:  # every idle worker may have been killed from outside
                        retries[index] += 1
                        waiting.append(index)
        finally:
            for worker, index in held.items():
                self._release(worker, is_usable=index is None and worker.process.returncode is None)
        self._warn_of_time_outs(jobs, results, seconds)
        return results

    def close(self) -> None:
        while self._idle:
            self._release(self._idle.pop(), is_usable=False)

    def _take(self, must_have: bool, may_start: bool) -> _Worker | None:
        with self._changed:
            while not self._idle:
                if len(self._workers) < (self._size if may_start else 1):
                    self._workers.append(_Worker())
                    return self._workers[-1]
                if not must_have:
                    return None
                may_start = not self._changed.wait(_SECONDS_BEFORE_HELP) or may_start
            self._idle.sort(key=lambda worker: worker.is_ready)
            return self._idle.pop()

    def _release(self, worker: _Worker, is_usable: bool) -> None:
        if not is_usable:
            worker.stop()
        with self._changed:
            if is_usable:
                self._idle.append(worker)
            else:
                self._workers.remove(worker)
            self._changed.notify()

    def _forget_workers(self) -> None:
        """A fork must neither talk to its parent's workers, nor keep them alive by holding their pipes."""
        for worker in self._workers:
            worker.disconnect()
        self._workers = []
        self._idle: list[_Worker] = []
        self._changed = threading.Condition()
        self._size = min(os.process_cpu_count() or 1, _MOST_WORKERS)

    def _warn_of_time_outs(self, jobs: Sequence[Sequence[Any]], results: list[Any], seconds: float) -> None:
        if None in results and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Gave up on the answer {jobs[results.index(None)][-1]!r:.200}, which matches nothing. Each has "
                f"{seconds:g} s of processor time (`seconds_per_answer`). Further ones will not be reported."
            )


POOL = _Pool()
atexit.register(POOL.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL._forget_workers)
