"""`scalebox parallel` beside GNU parallel."""

import shutil

from installation import Installation
from measure import WORKERS, Bench, Contenders, numbered_lines, run, seconds_of

GNU = "GNU parallel (a fifth of the jobs)"


def against_gnu(bench: Bench, count: int, *words: str) -> float | None:
    """How many times as fast as GNU parallel, if that is measured. Both sides run bash, and include their start."""
    words = (f"-j{WORKERS}", *words)
    with Installation(bench) as scalebox:
        scalebox.pids()
        scalebox.env["PARALLEL_SHELL"] = "/bin/bash"

        def rate(jobs: int, *command: str) -> float:
            return jobs / seconds_of(lambda: run([*command, *words], numbered_lines(jobs), scalebox.env, scalebox.dir))

        contenders: Contenders = {"scalebox": lambda: rate(count, str(bench.binary), "parallel")}
        if bench.with_peers and shutil.which("parallel"):
            contenders[GNU] = lambda: rate(count // 5 + 1, "parallel")
        rates = bench.compare(contenders, "jobs/s")
    return rates["scalebox"] / rates[GNU] if GNU in rates else None


def parallel(bench: Bench) -> None:
    """10,000 jobs of `parallel -j2 /bin/true`"""
    if ratio := against_gnu(bench, bench.scaled(10_000), "/bin/true"):
        bench.at_least("against GNU parallel", ratio, 4)


def parallel_shell(bench: Bench) -> None:
    """4,000 jobs of `parallel -j2 -k 'echo {}'`, which need a shell and print"""
    if ratio := against_gnu(bench, bench.scaled(4_000), "-k", "echo {}"):
        bench.figure("= against GNU parallel", [ratio], "x")


ROWS = [parallel, parallel_shell]
