"""Starts the functions of `resume_children` in processes that are forked from one warm server."""

import multiprocessing
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from harness import free_port

PATIENCE = 200
forks = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")


def _run(name, environment, *args):
    import resume_children

    os.environ.update(environment)
    getattr(resume_children, name)(*args)


@contextmanager
def children(count, name, *args, environment=None):
    """The processes of one job, each with its pipe. No launcher ends the others when one fails."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["resume_children", __name__])
    job = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"GLOO_SOCKET_IFNAME": "lo"} if os.uname().sysname == "Linux" else {}
    started = []
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("PYTHONPATH", str(Path(__file__).parent), os.pathsep)
        for rank in range(count):
            variables = (job | {"RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}) | (environment or {})
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(
                target=_run, args=(name, {k: str(v) for k, v in variables.items()}, theirs, *args)
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            started.append((process, ours))
        assert started[0][1].poll(PATIENCE)
        yield started


@contextmanager
def child(name, *args):
    with children(1, name, *args) as (only,):
        yield only


def folders():
    return sorted(path.name for path in Path("out").iterdir() if path.is_dir())
