"""The Go module for routers."""

import shutil
from functools import partial

from installation import Installation
from measure import HERE, Bench, Contenders, Unavailable, run

KINDS = {
    "semaphore.AddValue, synced to disk": "semaphore",
    "semagroup.Increment, synced to disk": "group",
    "variable.Set, synced to disk": "variable",
    "vtask.AddSubtask, synced to disk": "subtask",
    "task.Add, deferred": "task",
    "/bin/true": "true",
}


def go_call(bench: Bench) -> None:
    """a Go router's calls inside a task, beside /bin/true run from Go"""
    if not shutil.which("go"):
        raise Unavailable("go is not on PATH")
    program, calls = bench.scratch / "go_call", bench.scaled(1_000)
    run(["go", "build", "-buildvcs=false", "-o", program], cwd=HERE / "go_call")
    with Installation(bench) as scalebox:

        def milliseconds(kind: str) -> float:
            modules = {"caller": {"run": [str(program), kind, str(calls)]}, "sink": {"slots": ["h0"]}}
            return float(scalebox.call("app", "output", scalebox.start_app(modules, "once\n", wait=True)))

        contenders: Contenders = {name: partial(milliseconds, kind) for name, kind in KINDS.items()}
        times = bench.compare(contenders, "ms")
    true = times.pop("/bin/true")
    for name, time in times.items():
        bench.at_most(f"{name.partition(',')[0]} against /bin/true", time / true, 3)


ROWS = [go_call]
