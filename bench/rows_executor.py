"""Python's `Executor` beside `ProcessPoolExecutor`, each with two workers."""

import importlib.util
import os
import sys
from functools import partial

from installation import Installation
from measure import HERE, Bench, Unavailable, run

POOL = "ProcessPoolExecutor"


def compare(bench: Bench, work: str, size: int, unit: str) -> dict[str, float]:
    """Each round has a new home, so that it includes no other round's history."""
    if missing := [name for name in ("cloudpickle", "numpy") if importlib.util.find_spec(name) is None]:
        raise Unavailable(f"this Python lacks {' and '.join(missing)}")

    def measure(executor: str) -> float:
        with Installation(bench) as scalebox:
            (scalebox.dir / "scalebox").symlink_to(bench.binary)
            paths = {"PATH": f"{scalebox.dir}:{os.environ['PATH']}", "PYTHONPATH": str(HERE.parent / "python")}
            job = [sys.executable, str(HERE / "executor_job.py"), executor, work, str(size)]
            figure = float(run(job, env=scalebox.env | paths, cwd=scalebox.dir))
            if (kept := sum(file.stat().st_size for file in scalebox.home.glob("blobs/*/*"))) > 0:
                raise RuntimeError(f"the server still keeps {kept} bytes of values")
            return figure

    return bench.compare({name: partial(measure, name) for name in ("scalebox", POOL)}, unit)


def executor_map(bench: Bench) -> None:
    """`map` of a trivial function over 100,000 numbers"""
    rates = compare(bench, "map", bench.scaled(100_000), "calls/s")
    bench.at_least("against the pool", rates["scalebox"] / rates[POOL], 4)


def executor_submit(bench: Bench) -> None:
    """50,000 calls of `submit`, then all results"""
    rates = compare(bench, "submit", bench.scaled(50_000), "calls/s")
    bench.at_least("against the pool", rates["scalebox"] / rates[POOL], 2)


def executor_call(bench: Bench) -> None:
    """one `submit().result()`, as the median of 1,000"""
    bench.at_most("scalebox", compare(bench, "round_trip", bench.scaled(1_000), "ms")["scalebox"], 2, "ms")


def executor_array(bench: Bench) -> None:
    """an array of 100 MB there and back"""
    seconds = compare(bench, "array", bench.scaled(100_000_000), "s")
    bench.at_least("speed against the pool", seconds[POOL] / seconds["scalebox"], 0.5)


def executor_first(bench: Bench) -> None:
    """from `Executor()` to the first result, with no server running"""
    bench.at_most("scalebox", compare(bench, "first", 1, "ms")["scalebox"], 300, "ms")


ROWS = [executor_map, executor_submit, executor_call, executor_array, executor_first]
