"""One measurement of a `concurrent.futures` executor, printed as a number. Arguments: the executor, the work, a size."""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy
import scalebox
from measure import WORKERS, seconds_of


def same(value: Any) -> Any:
    return value


def map_rate(pool: Executor, count: int) -> float:
    return count / seconds_of(lambda: check(list(pool.map(same, range(count))) == list(range(count))))


def submit_rate(pool: Executor, count: int) -> float:
    def work() -> None:
        futures = [pool.submit(same, number) for number in range(count)]
        check([future.result() for future in futures] == list(range(count)))

    return count / seconds_of(work)


def round_trip_milliseconds(pool: Executor, count: int) -> float:
    return 1000 * statistics.median(seconds_of(lambda: pool.submit(same, 1).result()) for _ in range(count))


def array_seconds(pool: Executor, size: int) -> float:
    array, back = numpy.random.default_rng(1).random(size // 8), []
    seconds = seconds_of(lambda: back.append(pool.submit(same, array).result()))
    check(numpy.array_equal(array, back[0]))
    return seconds


def check(is_right: bool) -> None:
    if not is_right:
        sys.exit("the results are wrong")


def main(name: str, work: str, size: str) -> float:
    works: dict[str, Callable[[Executor, int], float]] = {
        "map": map_rate,
        "submit": submit_rate,
        "round_trip": round_trip_milliseconds,
        "array": array_seconds,
    }
    started = time.perf_counter()
    with (scalebox.Executor if name == "scalebox" else ProcessPoolExecutor)(WORKERS) as pool:
        if work == "first":
            pool.submit(same, 1).result()
            return 1000 * (time.perf_counter() - started)
        # Both workers have started and imported numpy.
        list(pool.map(partial(sleep_then, numpy.zeros), [0.5] * WORKERS))
        return works[work](pool, int(size))


def sleep_then(function: Callable[[int], object], seconds: float) -> object:
    time.sleep(seconds)
    return function(1)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
