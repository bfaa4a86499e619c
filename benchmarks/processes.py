"""Runs work in other processes, so that its memory and caches are its own. It imports no torch."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class CommandFailed(Exception):
    pass


def apart(function, *arguments, start="spawn"):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *arguments).result()


def run(*command, **variables):
    """Seconds on the clock, and the peak megabytes of the largest process."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | variables | {"PYTHONPATH": paths}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise CommandFailed(log.read()[-6000:])
    return seconds, megabytes(usage)


def run_python(work, python=(sys.executable,), **variables):
    """Calls `work` in a new interpreter. `python` may go on to name a launcher."""
    return run(*python, "-m", __name__, pickle.dumps(work).hex(), **variables)


def megabytes(usage):
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    pickle.loads(bytes.fromhex(sys.argv[1]))()
