"""The maths grader's time limit and processes, and replies that are long or degenerate."""

import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paths import ROOT as CHECKOUT

from trl_ext import InputError
from trl_ext.rewards import REWARDS, math_reward, vote_labels
from trl_ext.rewards.maths.pool import POOL

# SymPy tries to factor this number, within C code, so only the time limit stops it.
HANG = r"\boxed{\sqrt{10^{39999}+7}}"
# A gold that is a plain number would need no worker.
ROOT, GOLD, OTHER = r"\boxed{\sqrt{8}}", r"2\sqrt2", r"3\sqrt2"


def workers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [child for child in children if child.status() != "zombie" and "maths.worker" in " ".join(child.cmdline())]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def warning(monkeypatch, caplog):
    monkeypatch.setattr(POOL, "_has_warned", False)
    return lambda: [record.message for record in caplog.records if record.levelno == logging.WARNING]


def test_power_towers_are_refused_without_waiting(warning):
    forms = ["%s", r"\frac{%s - 5}{16}", "(%s)!", r"\sqrt{%s}", "x = %s", r"\sin(%s)", "e^{%s}", "-%s + 1"]
    towers = [r"\boxed{%s}" % (form % "9^{9^{9^{9}}}") for form in forms] + [r"\boxed{x^{x^{x^{x^x}}}}"]
    assert math_reward([*towers, ROOT], [GOLD] * 10) == [0] * 9 + [1]
    assert warning() == []


def test_other_huge_answers_are_refused_without_waiting(warning):
    huge = [r"(10^{9})!", r"\binom{9^{9^9}}{2}", r"\binom{2^{99999}}{9000}", "(" * 60 + "x" + ")" * 60, "(x+y)^{9999}"]
    huge += [r"\sum_{k=1}^{10^{19}} k^k", r"\prod_{k=1}^{10^9} (k^2+1)", r"\int_0^1 e^{\sin(x^9)} \tan(x)^7 dx"]
    assert math_reward([rf"\boxed{{{answer}}}" for answer in huge] + [ROOT], [GOLD] * 9) == [0] * 8 + [1]
    assert warning() == []


def test_a_hang_is_cut_short_from_any_thread(warning):
    def grade(_):
        return math_reward([HANG, ROOT], [GOLD, GOLD], seconds_per_answer=0.2)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(grade, range(3))) == [[0, 1]] * 3
    [message] = warning()
    assert "0.2 s" in message
    assert "39999" in message


def test_the_limit_is_a_setting(monkeypatch, warning):
    monkeypatch.setenv("TRL_EXT_SECONDS_PER_ANSWER", "0.05")
    assert vote_labels(math_reward, [HANG, HANG, "4"]) == [HANG[7:-1], HANG[7:-1], "4"]
    assert "0.05 s" in warning()[0]
    monkeypatch.setenv("TRL_EXT_SECONDS_PER_ANSWER", "soon")
    with pytest.raises(InputError, match="`TRL_EXT_SECONDS_PER_ANSWER` is 'soon'"):
        math_reward(["1"], ["1"])
    with pytest.raises(InputError, match="`seconds_per_answer` is 0"):
        math_reward(["1"], ["1"], seconds_per_answer=0)


def test_waiting_for_a_processor_and_killed_workers_cost_no_reward(monkeypatch):
    monkeypatch.setattr(POOL, "_size", 2)
    for worker in [POOL._take(must_have=True, may_start=True) for _ in range(2)]:
        assert worker.is_ready or worker.receive()
        POOL._release(worker, is_usable=True)
    paused = workers()
    for worker in paused:
        worker.suspend()
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(math_reward, [ROOT], [GOLD], seconds_per_answer=0.2)
        time.sleep(0.5)
        for worker in paused:
            worker.resume()
        assert future.result() == [1]
    for worker in workers():
        worker.kill()
    assert math_reward([ROOT], [GOLD]) == [1]


def test_an_interrupted_call_leaves_no_stale_result():
    math_reward([ROOT], [GOLD])
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        math_reward([HANG], [GOLD], seconds_per_answer=600)
    signal.signal(signal.SIGALRM, previous)
    assert math_reward([ROOT, ROOT], [GOLD, OTHER]) == [1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's limits and mappings")
def test_a_script_with_no_guard_may_fork_and_leaves_no_process_when_killed():
    Path("script.py").write_text(f"""
import os, sys
from trl_ext.rewards import math_reward
print(math_reward([{ROOT!r}], [{GOLD!r}]), "torch" in sys.modules, "sympy" in sys.modules, flush=True)
if not os.fork():
    print(math_reward([{ROOT!r}], [{OTHER!r}]), flush=True)
    sys.exit()
os.wait()
print(math_reward([{ROOT!r}], ["2.828427"]), flush=True)
math_reward([{HANG!r}], [{GOLD!r}], seconds_per_answer=600)
""")
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    with subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, text=True, env=environment) as script:
        try:
            assert [script.stdout.readline() for _ in range(3)] == ["[1.0] False False\n", "[0.0]\n", "[1.0]\n"]
            started = workers(script.pid)
            until(lambda: started[-1].cpu_times().user > 0.3)
            assert 0 < started[-1].rlimit(psutil.RLIMIT_AS)[0] < 2**30
            assert "torch" not in Path(f"/proc/{started[-1].pid}/maps").read_text()
        finally:
            script.kill()
    until(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in started))


UNITS = ["!", "9", " ", "{", "(", "$", "**1", "a", "1,", "A. ", "\\[", r"\boxed{", r"\text{", "<answer>", "answer is "]


@pytest.mark.parametrize("name", REWARDS)
def test_degenerate_replies_score_nothing(name):
    """At this length, quadratic time would take minutes."""
    replies = [form % (unit * (100_000 // len(unit))) for unit in UNITS for form in ("%s", r"\boxed{%s}")]
    assert REWARDS[name](replies, answer=["Z"] * len(replies)) == [0] * len(replies)


COMMANDS = [r"\boxed{", r"\{", r"\}", r"\le", r"\pm", r"\cup", r"\frac", r"\text{", r"\\"]
PIECES = [*"{}()[],=<^_$%.01x-& \n", "or", "cm", "**", *COMMANDS]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["%s", r"\boxed{%s}", "A: %s"]))
def test_any_text_may_be_a_reply_or_a_gold(text, form):
    assert math_reward([form % text, "#### 98765"], ["98765", text]) in ([0, 0], [0, None])
    assert len(set(vote_labels(math_reward, [form % text] * 2))) == 1


def test_eight_power_towers_in_a_batch_of_64():
    completions = [r"\boxed{9^{9^{9^{9}}}}" if n % 8 == 0 else rf"\boxed{{\sqrt{{2}} + {n}}}" for n in range(64)]
    rewards = math_reward(completions, [rf"{n} + \sqrt{{2}}" for n in range(64)], seconds_per_answer=1)
    assert rewards == [float(n % 8 > 0) for n in range(64)]
