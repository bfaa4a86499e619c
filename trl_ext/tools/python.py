"""A tool that runs model-written Python, isolated from the machine and from other calls."""

import os
import signal
import textwrap
import threading
from collections.abc import Sequence
from typing import Self

from trl_ext.errors import InputError, ServiceDown, require_count, require_number
from trl_ext.tools.sandbox.process import Execution, Sandbox, sandbox_command

_REMEDY = (
    "It needs Linux with user namespaces, bubblewrap 0.7 or later and libseccomp: run `apt install bubblewrap "
    "libseccomp2` or `conda install -c conda-forge bubblewrap libseccomp`. A container must allow user namespaces."
)
_MOST_DEFAULT_WORKERS = 16  # each holds an interpreter, and every rank has its own


class PythonTool:
    """A function from code to what it prints, or to the end of its error. Threads may share it.

    Args:
        timeout: Seconds of wall time for a call. Waiting for a worker does not count.
        memory_mb: A call's address space, of which the interpreter with sympy and numpy takes about 150.
        scratch_mb: The size of a call's working folder, the only place where it can write.
        max_output_chars: Longer output is cut.
        packages: Import names of installed packages to offer beside sympy and numpy, with those that they need.
        workers: Calls that run at once. By default the number of cores, up to 16.
    """

    limits_its_own_time = True
    """So that `ToolEnv` does not count the wait for a worker."""

    def __init__(
        self,
        timeout: float = 10.0,
        memory_mb: int = 1024,
        *,
        scratch_mb: int = 16,
        max_output_chars: int = 2000,
        packages: Sequence[str] = (),
        workers: int | None = None,
    ) -> None:
        require_number("timeout", timeout, least=0.01, most=86400)
        require_count("memory_mb", memory_mb, least=256)
        require_count("scratch_mb", scratch_mb)
        require_count("max_output_chars", max_output_chars)
        if workers is not None:
            require_count("workers", workers)
        if isinstance(packages, str):
            raise InputError(f"`packages` is {packages!r}, but must be a list, such as [{packages!r}].")
        self.timeout, self.memory_mb, self.max_output_chars = timeout, memory_mb, max_output_chars
        self._idle: list[Sandbox] = []
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._command = sandbox_command(timeout, memory_mb, scratch_mb, ["sympy", "mpmath", "numpy", *packages])
            self._run(Sandbox(self._command), "")
        except OSError as error:
            raise InputError(f"The Python tool cannot isolate code here ({error}). {_REMEDY}") from error
        self.workers = workers or min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_WORKERS)
        self._turns = threading.Semaphore(self.workers)

    def __call__(self, code: str) -> str:
        code = textwrap.dedent(code).strip()
        with self._turns:
            with self._lock:
                if self._closed:
                    raise ServiceDown("The Python tool was called after `close()`.")
                warm = self._idle.pop() if self._idle else None
            if warm is not None:
                try:
                    return self._observation(self._run(warm, code))
                except OSError:
                    pass  # something killed it; a call has no effects, so it can run again
            try:
                return self._observation(self._run(Sandbox(self._command), code))
            except OSError as error:
                raise ServiceDown(f"The Python tool can no longer isolate code ({error}). {_REMEDY}") from error

    def close(self) -> None:
        """Ends the sandboxes. One that is running a call ends with that call."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, sandbox: Sandbox, code: str) -> Execution:
        """Runs the code, then keeps the sandbox or closes it."""
        try:
            outcome = sandbox.run(code, self.timeout, keep_bytes=4 * (self.max_output_chars + 1))  # UTF-8 at its widest
        except BaseException:
            sandbox.close()
            raise
        with self._lock:
            if outcome.reusable and not self._closed:
                self._idle.append(sandbox)
                return outcome
        sandbox.close()
        return outcome

    def _observation(self, outcome: Execution) -> str:
        most = self.max_output_chars
        stdout, stderr = (stream.decode(errors="replace") for stream in (outcome.stdout, outcome.stderr))
        stdout = stdout.rstrip() if len(stdout.removesuffix("\n")) <= most else f"{stdout[:most]}\n[output cut]"
        stderr = stderr.rstrip()[-most:]
        if outcome.limit == "time":
            return f"TimeoutError: the code ran for more than {self.timeout:g} seconds."
        if outcome.limit == "files":
            return "OSError: the code made too many files."
        if outcome.limit == "output":
            return f"{stdout}\nThe code was stopped for printing too much.".lstrip("\n")
        if outcome.status == 0:
            return stdout
        if outcome.status < 0:
            return f"The code crashed: {signal.strsignal(-outcome.status)}."
        if "MemoryError" in stderr.rpartition("\n")[2]:
            return f"{stderr}\nThe memory limit is {self.memory_mb} MB."
        return stderr or f"The code exited with status {outcome.status}."
