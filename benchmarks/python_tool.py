"""What a call of the Python tool costs."""

import resource
import statistics
import time
from itertools import pairwise

from trl_ext.tools.python import PythonTool

CASES = {
    "print(1)": ("print(1)", 200),
    "numpy": ("import numpy as np\nnp.arange(9).sum()", 200),
    "import sympy": ("from sympy import *\nsqrt(8)", 200),
    "sympy.solve": ("from sympy import *\nx = Symbol('x')\nsolve(x**2 - 5 * x + 6)", 100),
    "writes a file": ("open('a', 'w').write('x')", 3),
}


def cpu_seconds() -> float:
    """Of this process and of the sandboxes that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def measure(code: str, calls: int) -> tuple[float, list[float], float]:
    """The wall time of the start and of each call, and the CPU time of it all."""
    cpu, times = cpu_seconds(), [time.perf_counter()]
    with PythonTool() as tool:
        times.append(time.perf_counter())
        for _ in range(calls):
            tool(code)
            times.append(time.perf_counter())
    start, *walls = (after - before for before, after in pairwise(times))
    return start, walls, cpu_seconds() - cpu


def python_tool():
    """The median wall time and mean CPU time of a call, and of starting the tool."""

    def row(label, wall, cpu):
        return {"Case": label, "Wall time": f"{1000 * wall:.1f} ms", "CPU time": f"{1000 * cpu:.1f} ms"}

    for label in ("first start", "later start"):
        start, _, start_cpu = measure("", 0)
        yield row(label, start, start_cpu)
    for label, (code, calls) in CASES.items():
        _, walls, cpu = measure(code, calls)
        yield row(label, statistics.median(walls), (cpu - start_cpu) / calls)
