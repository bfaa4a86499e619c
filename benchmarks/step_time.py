"""Times whole training steps of stock TRL and of trl-ext, at equal settings. Run it on a quiet machine."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import roofline
import workloads
from workloads import GROUP_SIZE, WORKLOADS

WITH_LIMITS = ("short", "none_equal", "long_prompts", "long_completions", "360m")


def measured(workload, side, python, folder):
    """Each side has processes of its own, so that its memory and caches are its own."""
    fields = json.dumps(asdict(workload))
    path = folder / f"{side}-{hashlib.sha256(fields.encode()).hexdigest()[:12]}.json"
    if not path.exists():
        launcher, environment = [], os.environ.copy()
        if workload.processes > 1:
            launcher = f"-m torch.distributed.run --nproc_per_node {workload.processes} --standalone".split()
            launcher += ["--local_addr", "127.0.0.1"]
            environment["OMP_NUM_THREADS"] = str(max(os.cpu_count() // workload.processes, 1))
        command = [python, *launcher, workloads.__file__, fields, side, path]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    return json.loads(path.read_text())


def rows(workload, stock, ours):
    for title, side, r in ((workload.title, "Stock TRL", stock), ("", "trl-ext", ours)):
        spread = f" ({min(r['steps']):.1f} to {max(r['steps']):.1f})" if len(r["steps"]) > 1 else ""
        lengths = f"{r['prompt']:.0f} + {r['sampled'] / (workload.prompts * GROUP_SIZE):.0f}"
        generated = "in vLLM" if workload.vllm else f"{r['generation_tokens']:,.0f}"
        yield (
            f"| {title} | {side} | {r['step']:.1f} s{spread} | {r['generation']:.1f} s | {r['update']:.1f} s "
            f"| {r['memory']:.1f} GB | {lengths} | {generated}; {r['update_tokens']:,.0f} |"
        )
    step, generation, update = (stock[name] / ours[name] for name in ("step", "generation", "update"))
    is_met = step >= (workload.target or 0) and ours["memory"] <= stock["memory"]
    verdict = f" (target {workload.target}x: {'met' if is_met else 'missed'})" if workload.target else ""
    yield f"| | Speed-up | **{step:.1f}x**{verdict} | {generation:.1f}x | {update:.1f}x | | | |"


def compare(options, folder):
    print("| Workload | Trainer | Step (range) | Generation | Update | Peak memory | Mean lengths | Tokens forwarded |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    changes = {name: value for name in ("model", "steps") if (value := getattr(options, name))}
    with_limits, failed = {}, []
    for name in options.workloads:
        workload = replace(WORKLOADS[name], **changes)
        python = options.vllm_python if workload.vllm else sys.executable
        if python is None:
            print(f"| {workload.title} | Not run: install vLLM, or pass `--vllm_python` | | | | | | |")
            continue
        try:
            stock = measured(workload.for_stock(), "stock", python, folder)
            ours = measured(workload, "ours", python, folder)
        except subprocess.CalledProcessError:
            print(f"| {workload.title} | Failed: see the error above | | | | | | |", flush=True)
            failed.append(name)
            continue
        print(*rows(workload, stock, ours), sep="\n", flush=True)
        if name in WITH_LIMITS:
            with_limits[workload.title] = ours
    if with_limits:
        print("", *roofline.table(with_limits), sep="\n")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", help="in place of each workload's")
    parser.add_argument("--steps", type=int, help="timed steps, in place of each workload's")
    parser.add_argument("--vllm_python", default=find_spec("vllm") and sys.executable, help="a Python that has vLLM")
    parser.add_argument(
        "--output_dir", type=Path, help="keeps each measurement, to go on after a stop; empty it when the code changes"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output_dir or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        compare(options, folder)


if __name__ == "__main__":
    main()
