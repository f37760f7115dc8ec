"""Many apps and modules that want the same CPUs."""

from dataclasses import dataclass
from functools import partial

import peers
from installation import Installation
from measure import WORKERS, Bench, Contenders, numbered_lines, seconds_of, thread_seconds, wait_until

PROGRAM = "/bin/true"


@dataclass
class Cost:
    """Of one task."""

    seconds: float
    scheduler_seconds: float


def cost_of_sharing(bench: Bench, apps: int, modules: int, tasks_each: int) -> Cost:
    """Every module gets its tasks while the host is drained, and the clock starts when it opens."""
    tasks, names, lines = apps * modules * tasks_each, [f"m{n}" for n in range(modules)], numbered_lines(tasks_each)
    with Installation(bench) as scalebox:
        server, _ = scalebox.pids()
        scalebox.call("host", "set", "h0", f"total.cpu={WORKERS}")
        scalebox.call("host", "drain", "h0")
        for _ in range(apps):
            app = scalebox.start_app({name: {"run": [PROGRAM]} for name in names}, lines)
            for name in names[1:]:
                scalebox.call("task", "add", "--app-id", app, "--sink-module", name, stdin=lines)

        def run_all() -> None:
            scalebox.call("host", "undrain", "h0")
            # Each `status` costs a process, so it is asked only once the youngest app is done.
            scalebox.call("app", "wait", app)
            wait_until("the other apps", lambda: scalebox.rows("status")[0]["tasks"]["succeeded"] == tasks, 0.02)

        before = thread_seconds(server)
        seconds = seconds_of(run_all)
        return Cost(seconds / tasks, (thread_seconds(server) - before) / tasks)


def apps(bench: Bench) -> None:
    """the same 4,000 runs of /bin/true on two CPUs, from 2, 100 and 1,000 apps, and from 1,000 modules of one"""
    tasks, hundred, thousand = bench.scaled(4_000), bench.scaled(100), bench.scaled(1_000)

    def rate(apps: int, modules: int) -> float:
        return 1 / cost_of_sharing(bench, apps, modules, tasks // (apps * modules)).seconds

    contenders: Contenders = {f"{count:,} apps": partial(rate, count, 1) for count in (2, hundred, thousand)}
    contenders[f"{thousand:,} modules"] = partial(rate, 1, thousand)
    for jobs in (2, hundred, thousand):
        theirs = peers.hyperqueue(bench, "jobs", tasks // jobs * jobs, PROGRAM, jobs)
        contenders |= {f"{name}, {jobs:,} jobs": measure for name, measure in theirs.items()}
    rates = bench.compare(contenders, "tasks/s")
    for name, target in ((f"{hundred:,} apps", 0.8), (f"{thousand:,} apps", 0.5), (f"{thousand:,} modules", 0.5)):
        bench.at_least(f"{name} against 2 apps", rates[name] / rates["2 apps"], target)


def waiting_apps(bench: Bench) -> None:
    """the scheduling thread's CPU time per task, with 1,000 and with 10,000 apps of one task"""

    def microseconds(apps: int) -> float:
        return cost_of_sharing(bench, apps, 1, 1).scheduler_seconds * 1e6

    fewer, more = bench.scaled(1_000), bench.scaled(10_000)
    times = bench.compare({f"{count:,} apps": partial(microseconds, count) for count in (fewer, more)}, "µs")
    bench.at_most("ten times the apps", times[f"{more:,} apps"] / times[f"{fewer:,} apps"], 2)


ROWS = [apps, waiting_apps]
