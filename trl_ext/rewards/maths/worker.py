"""The process that does the algebra. It answers each line of JSON on its input with one line.

It loads SymPy once and then forks. The kernel kills the fork when a job has used up its processor time, even within
C code, and the next fork is ready at once.
"""

import json
import logging
import os
import resource
import select
import signal
import sys
from typing import Any

from trl_ext.rewards.maths import algebra
from trl_ext.rewards.maths.finished import is_as_finished, is_finished
from trl_ext.rewards.maths.matching import Matcher

_SPARE_MEMORY = 2**29


def _is_right(gold: str, given: str) -> bool:
    return algebra.equivalent(gold, given) and is_as_finished(gold, given)


def _fingerprint(text: str) -> str:
    """An unfinished answer has none, since it is graded apart from the finished one."""
    return algebra.fingerprint(text) if is_finished(text, closed_forms=True) else ""


_JOBS: dict[str, Any] = {"matches": Matcher(_is_right).matches, "fingerprint": _fingerprint}


def serve() -> None:
    results = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints is no result
    logging.disable()
    sys.set_int_max_str_digits(0)
    for inherited in (signal.SIGPROF, signal.SIGCHLD, signal.SIGPIPE):
        signal.signal(inherited, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # The parser builds its tables and SymPy loads modules on first use, which no answer should pay for.
    algebra.equivalent(r"\frac{\sqrt{2} (x^{2} + 1)}{3} - \pi", r"2 \sin(x)")
    if sys.platform == "linux":  # macOS does not enforce it
        with open("/proc/self/statm") as pages:
            most = int(pages.read().split()[0]) * resource.getpagesize() + _SPARE_MEMORY
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (most if hard < 0 else min(most, hard), hard))
    os.write(results, b'"ready"\n')
    while _fork_and_watch(results) == -signal.SIGPROF:
        os.write(results, b"null\n")


def _fork_and_watch(results: int) -> int:
    """The fork's exit code. It is killed as soon as our input closes, as it does when the program dies."""
    ended, alive = os.pipe()
    if not (child := os.fork()):
        try:
            _answer_jobs(results)
        finally:
            os._exit(0)
    os.close(alive)
    hang_ups = select.poll()
    for pipe in (0, ended):
        hang_ups.register(pipe, select.POLLHUP)
    if 0 in dict(hang_ups.poll()):
        os.kill(child, signal.SIGKILL)
    os.close(ended)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _answer_jobs(results: int) -> None:
    with open(results, "w", closefd=False) as output:
        for line in sys.stdin:
            name, arguments, seconds = json.loads(line)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                result = _JOBS[name](*arguments)
            except Exception:  # SymPy raises errors of every kind on nonsense
                result = False
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(result), file=output, flush=True)
