"""The trainer's end of one sandbox."""

import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from trl_ext.tools.sandbox.mounts import INTERPRETER, mount_arguments

FLOOD_BYTES = 2**20
"""A call that prints more than this on one stream is stopped."""
_START_SECONDS = 120  # importing sympy on a busy machine, from a network drive
_GRACE_SECONDS = 30  # the server enforces the time limit; this only notices a server that hangs


@dataclass(frozen=True)
class Execution:
    stdout: bytes
    """Its start."""
    stderr: bytes
    """Its end."""
    status: int
    """The exit status, or minus the signal."""
    limit: str | None
    """What stopped the call: `time`, `files` or `output`."""
    reusable: bool


def sandbox_command(timeout: float, memory_mb: int, scratch_mb: int, packages: Iterable[str]) -> list[str]:
    if sys.platform != "linux" or (bubblewrap := shutil.which("bwrap")) is None:
        raise OSError("there is no `bwrap` on the PATH")
    from trl_ext.tools.sandbox import server  # needs modules that Windows lacks

    variables = {"HOME": server.SCRATCH, "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # No `--die-with-parent`: it follows the thread that started the sandbox. The server ends with its socket instead.
    return [
        bubblewrap,
        *("--unshare-all", "--unshare-user", "--as-pid-1", "--hostname", "sandbox"),
        *("--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
        *("--size", str(scratch_mb * 2**20), "--tmpfs", server.SCRATCH, "--chdir", server.SCRATCH),
        *mount_arguments(packages),
        *("--remount-ro", "/"),
        *(word for pair in variables.items() for word in ("--setenv", *pair)),
        *(INTERPRETER, "-S", "-B", "-P", "-m", server.__name__, str(timeout), str(memory_mb)),
    ]


class Sandbox:
    """Runs one call at a time. Raises `OSError` when the sandbox fails, and never for what the code does."""

    def __init__(self, command: list[str]) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # An empty environment, since `--clearenv` would leave ours in bubblewrap's memory.
            process = subprocess.Popen(
                command,
                env={},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _stop, process, self._control, os.getpid())
        self._control.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError):
            if self._control.recv(1):
                return
        raise OSError(_last_line(self.close() or b""))

    def run(self, code: str, timeout: float, keep_bytes: int) -> Execution:
        (stdout, their_stdout), (stderr, their_stderr) = socket.socketpair(), socket.socketpair()
        with stdout, stderr:
            with their_stdout, their_stderr:
                socket.send_fds(self._control, [b"+"], [their_stdout.fileno(), their_stderr.fileno()])
            stdout.settimeout(_GRACE_SECONDS)
            stderr.settimeout(_GRACE_SECONDS)
            if not stdout.recv(1):  # the code is sent only once every guard is in place
                raise OSError(_last_line(stderr.recv(65536)))
            with contextlib.suppress(ConnectionError):  # a call can pass a limit while it reads its code
                stdout.sendall(code.encode(errors="replace"))
                stdout.shutdown(socket.SHUT_WR)
            head, tail, flooded = _collect(stdout, stderr, timeout + _GRACE_SECONDS, keep_bytes)
        self._control.settimeout(timeout + _GRACE_SECONDS)
        if not (reply := self._control.recv(1024)):
            raise OSError("the sandbox ended during a call")
        report = json.loads(reply)
        return Execution(head, tail, report["status"], "output" if flooded else report["limit"], report["reusable"])


def _collect(stdout: socket.socket, stderr: socket.socket, seconds: float, keep: int) -> tuple[bytes, bytes, bool]:
    """The start of stdout, the end of stderr, and whether either flooded."""
    deadline = time.monotonic() + seconds
    kept, sizes = {stdout: b"", stderr: b""}, {stdout: 0, stderr: 0}
    with selectors.PollSelector() as selector:
        for stream in kept:
            selector.register(stream, selectors.EVENT_READ, stream)
        while selector.get_map() and max(sizes.values()) <= FLOOD_BYTES:
            if not (events := selector.select(deadline - time.monotonic())):
                raise TimeoutError("the sandbox stopped answering")
            for key, _ in events:
                stream, chunk = key.data, b""
                with contextlib.suppress(ConnectionResetError):
                    chunk = stream.recv(65536)
                if not chunk:
                    selector.unregister(stream)
                sizes[stream] += len(chunk)
                joined = kept[stream] + chunk
                kept[stream] = joined[:keep] if stream is stdout else joined[-keep:]
    return kept[stdout], kept[stderr], max(sizes.values()) > FLOOD_BYTES


def _stop(process: subprocess.Popen[bytes], control: socket.socket, owner: int) -> bytes:
    """Returns what bubblewrap and the server wrote to stderr."""
    control.close()
    if os.getpid() != owner:  # a fork of the trainer, such as a data loader
        return b""
    try:
        return process.communicate(timeout=1)[1]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.communicate()[1]


def _last_line(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip().rpartition("\n")[2] or "the sandbox did not answer"
