"""The Python tool. Its guards are tried only on files, variables and servers that these tests make."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.errors import InputError, ServiceDown
from trl_ext.tools.python import PythonTool

REFUSED = "Operation not permitted"


@pytest.fixture(scope="module")
def _isolation():
    """Asks bubblewrap itself, so that a fault of the tool fails the tests instead of skipping them."""
    probe = ["bwrap", "--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "true"]
    if not shutil.which("bwrap") or subprocess.run(probe).returncode:
        pytest.skip("install bubblewrap and allow user namespaces")


@pytest.fixture(scope="module")
def tool(_isolation):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRL_EXT_CANARY", "canary")
        with PythonTool(timeout=20, memory_mb=300, scratch_mb=1, max_output_chars=400, workers=1) as tool:
            yield tool


@pytest.fixture(scope="module")
def hasty(_isolation):
    with PythonTool(timeout=1, workers=1) as tool:
        yield tool


def descendants(pid="self"):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in lists for child in file.read_text().split()]
    return {process for child in children for process in (child, *descendants(child))}


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("print(1)\n1 + 1", "1\n2"),
        ("print('once')", "once"),
        ("x = 3", ""),
        ("", ""),
        ("\n    x = 'é→'\n    x\n", "é→"),
        (" x = 2\nx ", "2"),
        ("import sys\nprint('noise', file=sys.stderr)\nprint(5)\nexit()\nprint(6)", "5"),
        ("if __name__ == '__main__':\n    print('main')", "main"),
        ("import sympy as s\nx = s.Symbol('x')\ns.integrate(2 * x, x)", "x**2"),
        ("import numpy as np\nnp.linalg.solve(2 * np.eye(200), np.ones(200)).sum()", "100.0"),
        ("import decimal, hashlib, statistics, zlib\nstatistics.mean([decimal.Decimal(1), 2])", "1.5"),
        ("import os\nos._exit(3)", "The code exited with status 3."),
        ("import ctypes\nctypes.string_at(0)", "The code crashed: Segmentation fault."),
        ("print('x' * 400)", "x" * 400),
        ("print('😀' * 401)", "😀" * 400 + "\n[output cut]"),
        ("x = 1\n" + "#" * 500_000 + "\nx", "1"),
    ],
    ids=range(16),
)
def test_output(tool, code, expected):
    assert tool(code) == expected


def test_a_failure_gives_the_end_of_its_error(tool):
    lines = tool("print('lost')\n1 / 0").splitlines()
    assert lines[:3] == ["Traceback (most recent call last):", '  File "<python>", line 2, in <module>', "    1 / 0"]
    assert lines[-1] == "ZeroDivisionError: division by zero"
    assert tool("raise ValueError('x' * 9000 + 'end')") == "x" * 397 + "end"
    assert "SyntaxError" in tool("def f(:")
    assert "EOFError" in tool("input()")


@given(text=st.text(max_size=100))
def test_any_text_comes_back(tool, text):
    assert tool(repr(text)) == text.rstrip()


def test_it_reproduces_tora(tool, samples):
    rows = map(json.loads, (samples / "python_trajectories_tora.jsonl").read_text(encoding="utf-8").splitlines())
    pattern = re.compile(r"```python\n(.*?)```\n```output\n(.*?)\n```", re.DOTALL)
    calls = [call for row in rows for call in pattern.findall(row["messages"][-1]["content"])]
    assert len(calls) == 25
    broken, recorded = calls.pop(2)  # it defines `f()` and calls `f(2)`, so it never printed what is recorded
    assert tool(broken).endswith("TypeError: f() takes 0 positional arguments but 1 was given")
    assert tool(broken.replace("def f():", "def f(x):")) == recorded
    assert [tool(code) for code, _ in calls] == [output for _, output in calls]


def test_files_are_out_of_reach(tool, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("canary")
    assert "FileNotFoundError" in tool(f"open({str(secret)!r}).read()")
    assert "FileNotFoundError" in tool(f"open({str(secret)!r}, 'w')")
    assert secret.read_text() == "canary"
    assert tool(f"import os\nos.path.exists({__file__!r})") == "False"
    assert "ModuleNotFoundError" in tool("import pytest")
    assert "ModuleNotFoundError" in tool("import trl_ext.errors")
    assert tool("import os\n[n for n in range(1024) if os.path.exists(n)]") == "[0, 1, 2]"


def test_only_the_scratch_folder_is_writable(tool):
    assert tool("import os\n[top for top, _, _ in os.walk('/') if os.access(top, os.W_OK)]") == "['/tmp']"


@pytest.mark.usefixtures("_isolation")
def test_a_home_or_project_inside_an_offered_package_is_hidden(tmp_path, monkeypatch):
    for name in ("offered/__init__.py", "offered/home/key", "offered/project/key", "beside.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)  # as an editable install does
    monkeypatch.setenv("HOME", str(tmp_path / "offered/home"))
    monkeypatch.chdir(tmp_path / "offered/project")
    with PythonTool(packages=["offered"]) as tool:
        listing = "import offered, os\noffered.value, [f for *_, files in os.walk(offered.__path__[0]) for f in files]"
        assert tool(listing) == "(7, ['__init__.py'])"
        assert "ModuleNotFoundError" in tool("import beside")
        assert "Read-only" in tool("import offered\nopen(offered.__file__, 'w')")


def test_variables_are_out_of_reach(tool):
    assert tool("import os\n'TRL_EXT_CANARY' in os.environ") == "False"
    assert tool("import os\nos.path.exists('/proc/1/environ')") == "False"


def test_the_network_is_out_of_reach(tool):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert REFUSED in tool(f"import socket\nsocket.socket().connect({server.getsockname()})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "code",
    [
        "import os\nos.fork() or os._exit(0)",
        "import subprocess, sys\nsubprocess.run([sys.executable, '-V'])",
        "import os\nos.kill(os.getppid(), 0)",
        "import mmap\nmmap.mmap(-1, 4096)",
        "import os\nos.pipe()",
    ],
)
def test_it_cannot_make_what_its_limits_would_miss(tool, code):
    assert REFUSED in tool(code)


def test_the_memory_cap(tool):
    assert tool("len(bytes(50 * 2**20))") == str(50 * 2**20)
    assert tool("len(bytes(300 * 2**20))").endswith("MemoryError\nThe memory limit is 300 MB.")
    assert tool("import numpy\nnumpy.empty(300 * 2**17).size").endswith("The memory limit is 300 MB.")
    assert "not allowed" in tool("import resource\nresource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_megabytes_of_output_are_not_held(tool, stream):
    tracemalloc.start()
    observation = tool(f"import sys\nfor _ in range(20_000): print('x' * 999, file=sys.{stream})")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert observation.endswith("printing too much.")
    assert len(observation) < 500
    assert peak < 500_000


def test_the_scratch_folder_is_limited_and_private(tool):
    assert tool("open('a', 'w').write('kept')\nopen('a').read()") == "kept"
    assert tool("import os\nos.listdir()") == "[]"
    assert "No space left" in tool("open('a', 'wb').write(bytes(2 * 2**20))")
    assert "too many files" in tool("import time\nfor n in range(1100): open(str(n), 'w')\ntime.sleep(5)")


def test_no_call_sees_the_state_of_another(tool):
    tool("import sympy, os, builtins\nx = builtins.y = sympy.pi = 3\nos.environ['LEFT'] = '1'")
    assert tool("import sympy, os, builtins\n'x' in dir(), 'y' in dir(builtins), sympy.pi, os.getenv('LEFT')") == (
        "(False, False, pi, None)"
    )
    draw = "import random, numpy, sympy\nprint(random.random(), numpy.random.rand(), sympy.randprime(2, 10**12))"
    first, second = tool(draw).split(), tool(draw).split()
    assert len(first) == 3
    assert set(first).isdisjoint(second)


def test_the_time_limit(hasty):
    before, start = descendants(), time.monotonic()
    deaf = "import os, signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nos.closerange(0, 3)\ntime.sleep(9)"
    assert hasty(deaf) == "TimeoutError: the code ran for more than 1 seconds."
    assert 1 <= time.monotonic() - start < 5
    assert descendants() == before
    assert hasty("1") == "1"


def test_threads_take_turns_and_waiting_is_free(hasty):
    code = "import time\nstart = time.monotonic()\ntime.sleep(0.01)\nprint({}, start, time.monotonic())"
    with ThreadPoolExecutor(128) as pool:  # the last waits for longer than the limit
        rows = [list(map(float, text.split())) for text in pool.map(hasty, map(code.format, range(128)))]
    assert [row[0] for row in rows] == list(range(128))
    times = [moment for row in sorted(rows, key=lambda row: row[1]) for moment in row[1:]]
    assert times == sorted(times)


@pytest.mark.usefixtures("_isolation")
def test_a_killed_sandbox_is_replaced_until_none_can_start(tmp_path, monkeypatch):
    (tmp_path / "bwrap").symlink_to(shutil.which("bwrap"))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    others = descendants()
    with PythonTool() as tool:
        for pid in descendants() - others:
            os.kill(pid, signal.SIGKILL)
        assert tool("open('a', 'w').write('x')") == "1"
        (tmp_path / "bwrap").unlink()
        with pytest.raises(ServiceDown, match="bwrap"):
            tool("1")


@pytest.mark.usefixtures("_isolation")
def test_a_sandbox_outlives_its_thread_but_not_close():
    others = descendants()
    with ThreadPoolExecutor(1) as pool:
        tool = pool.submit(PythonTool).result()
    assert tool("import os\nos.getpid()") == "3"  # after the server and the constructor's trial
    tool.close()
    assert descendants() == others
    with pytest.raises(ServiceDown, match="close"):
        tool("1")


@pytest.mark.usefixtures("_isolation")
def test_a_call_ends_with_the_trainer():
    program = "from trl_ext.tools.python import PythonTool as T\nt = T(60)\nprint()\nt('import time; time.sleep(30)')"
    with subprocess.Popen([sys.executable, "-uc", program], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        assert eventually(lambda: len(descendants(trainer.pid)) == 3)  # bubblewrap, the server and the call
        sandbox = descendants(trainer.pid)
        trainer.kill()
    assert eventually(lambda: not any(map(is_running, sandbox)))


def test_it_refuses_to_start_without_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt install bubblewrap"):
        PythonTool()


@pytest.mark.usefixtures("_isolation")
def test_it_says_why_bubblewrap_fails(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(InputError, match=r"No permissions.*user namespaces"):
        PythonTool()


@pytest.mark.usefixtures("_isolation")
@pytest.mark.parametrize(
    "setting", [{"timeout": 0}, {"memory_mb": 10}, {"workers": 0}, {"packages": "scipy"}, {"packages": ["absent_one"]}]
)
def test_bad_settings(setting):
    with pytest.raises(InputError, match=f"`{next(iter(setting))}`|`absent_one`"):
        PythonTool(**setting)
