"""The Go module for routers."""

import shutil

from installation import Installation
from measure import HERE, Bench, Contenders, Unavailable, run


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

        contenders: Contenders = {
            "semaphore.AddValue, synced to disk": lambda: milliseconds("semaphore"),
            "task.Add, deferred": lambda: milliseconds("task"),
            "/bin/true": lambda: milliseconds("true"),
        }
        semaphore, task, true = bench.compare(contenders, "ms").values()
    bench.at_most("AddValue against /bin/true", semaphore / true, 3)
    bench.at_most("Add against /bin/true", task / true, 3)


ROWS = [go_call]
