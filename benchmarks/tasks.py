"""Time and memory to read task files of growing size. The last line printed is the result, as JSON."""

import argparse
import csv
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etude.data import read_tasks

FORMATS = ["jsonl", "json", "parquet", "csv"]


def write_tasks(path: Path, count: int) -> None:
    tasks = [
        {
            "question": f"How many orders did customer {number} place in the year before their last one?",
            "db_id": f"shop_{number % 200}",
            "answer": f"SELECT count(*) FROM orders WHERE customer_id = {number}",
        }
        for number in range(count)
    ]
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(tasks), path, row_group_size=10_000)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([tasks[0], *(task.values() for task in tasks)])
        elif path.suffix == ".json":
            file.write(json.dumps(tasks))
        else:
            file.writelines(json.dumps(task) + "\n" for task in tasks)


def measure(path: Path) -> dict[str, float]:
    started = time.process_time()
    count = len(read_tasks(path))
    cpu_s = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"tasks": count, "cpu_s": round(cpu_s, 2), "peak_mb": round(peak / 1e6)}


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that one step's peak memory is not another's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = parser.parse_args().sizes
    results: dict[str, list[dict[str, float]]] = {suffix: [] for suffix in FORMATS}
    with tempfile.TemporaryDirectory() as folder:
        for suffix in FORMATS:
            path = Path(folder, f"tasks.{suffix}")
            for size in sizes:
                in_new_process(write_tasks, path, size)
                results[suffix].append(in_new_process(measure, path))
                print(suffix, results[suffix][-1], file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
