"""CPU seconds and peak memory of `load_problems`, by format and size: python benchmarks/loading.py"""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet

from trl_ext.data import load_problems

FORMATS = ("jsonl", "json", "csv", "parquet")


def rows(size: int) -> Iterator[dict[str, str]]:
    """In GSM8K's layout, about 250 bytes each."""
    for n in range(size):
        question = f"A shop has {n} apples in its store room, and a van brings 17 more. How many apples has it now?"
        answer = f"The van adds to what is in the store room, so it has {n} + 17 = <<{n}+17={n + 17}>>{n + 17} apples."
        yield {"id": f"row-{n}", "question": question, "answer": f"{answer}\n#### {n + 17}"}


def write(file: Path, size: int) -> None:
    if file.suffix == ".parquet":
        each, schema = rows(size), pyarrow.Table.from_pylist(list(rows(1))).schema
        with pyarrow.parquet.ParquetWriter(file, schema) as table:
            for group in batched(each, 100_000, strict=False):
                table.write_table(pyarrow.Table.from_pylist(list(group)))
        return
    with file.open("w", encoding="utf-8", newline="") as text:
        if file.suffix == ".csv":
            writer = csv.DictWriter(text, ["id", "question", "answer"])
            writer.writeheader()
            writer.writerows(rows(size))
        elif file.suffix == ".jsonl":
            text.writelines(f"{json.dumps(row)}\n" for row in rows(size))
        else:
            text.writelines(f"{',' if n else '['}{json.dumps(row)}" for n, row in enumerate(rows(size)))
            text.write("]")


def measure(file: Path, size: int) -> str:
    datasets.config.HF_DATASETS_CACHE = file.parent
    sys.stdout = sys.stderr  # the loader's line is no part of the table
    before, start = peak_megabytes(), time.process_time()
    problems = load_problems(file)
    seconds, peak = time.process_time() - start, peak_megabytes()
    assert (len(problems), problems[-1]["answer"]) == (size, str(size + 16))
    del problems
    start = time.process_time()
    load_problems(file)
    return f"{seconds:.1f} | {time.process_time() - start:.1f} | {peak:.0f} | {peak - before:.0f}"


def peak_megabytes() -> float:
    """On Linux. It includes the pages of the mapped dataset that have been touched."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    print("| Format | Rows | File, MB | CPU seconds | Again, from the cache | Peak MB | Above the imports |")
    # A process for each job, so that each has its own peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for suffix in options.formats:
            for size in options.sizes:
                with tempfile.TemporaryDirectory() as folder:
                    file = Path(folder, f"problems.{suffix}")
                    pool.submit(write, file, size).result()
                    figures = pool.submit(measure, file, size).result()
                    print(f"| {suffix} | {size:,} | {file.stat().st_size / 2**20:.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
