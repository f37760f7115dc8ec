"""Several hosts, permits and gates."""

import os
import time
from collections.abc import Callable
from itertools import count as count_up

from installation import Installation, Json
from measure import WORKERS, Bench, numbered_lines, seconds_of, wait_until

LISTEN = ("--listen", "127.0.0.1:0")
TRUE: Json = {"run": ["/bin/true"], "slots": [f"h0:{WORKERS}"]}


def steady_rate(scalebox: Installation, app: str, tasks: int, line: str = "{}") -> Callable[[], float]:
    """Measures tasks a second on an app whose slots are warm, and which may hold tasks that never start."""
    batches = count_up()

    def add_and_finish(count: int) -> None:
        goal = scalebox.succeeded(app) + count
        scalebox.call("task", "add", "--app-id", app, stdin=numbered_lines(count, f"{next(batches)}-{line}"))
        wait_until("the tasks", lambda: scalebox.succeeded(app) >= goal, pause=0.05)

    add_and_finish(100)
    return lambda: tasks / seconds_of(lambda: add_and_finish(tasks))


def remote(bench: Bench) -> None:
    """10,000 runs of /bin/true through an agent over TLS"""
    tasks = bench.scaled(10_000)
    with Installation(bench) as far, Installation(bench) as near:
        far.start_server(*LISTEN)
        far.start_agent("n1")
        far.pids()
        far.call("host", "drain", "h0")
        near.pids()
        rates = bench.compare(
            {
                "over TLS": lambda: far.filter_rate(tasks, "/bin/true"),
                "local": lambda: near.filter_rate(tasks, "/bin/true"),
            },
            "tasks/s",
        )
    bench.at_least("against local", rates["over TLS"] / rates["local"], 0.9)


def permit(bench: Bench) -> None:
    """from the last line of a vtask's tail to the first line of the next one's head"""
    with Installation(bench) as scalebox:
        head = scalebox.script("head", 'stamp heads; echo "tail,$1" > "$WORK_DIR/sink-tasks.txt"')
        modules = {
            "head": head | {"parameters": {"vtask_role": "head", "vtask_size": 1}},
            "tail": scalebox.script("tail", "stamp tails") | {"parameters": {"vtask_role": "tail"}},
        }
        scalebox.start_app(modules, numbered_lines(bench.scaled(200)), wait=True)
        pairs = zip(scalebox.stamps("tails"), scalebox.stamps("heads")[1:], strict=False)
    bench.at_most("median", bench.figure("scalebox", [(head - tail) * 1e3 for tail, head in pairs], "ms"), 10, "ms")


def beside(
    bench: Bench, burden: str, modules: Json, add_burden: Callable[[Installation, str], object], line: str
) -> None:
    """Compares two installations that run the same app, one of them with the burden."""
    tasks = bench.scaled(10_000)
    with Installation(bench) as burdened, Installation(bench) as free:
        apps = burdened.start_app(modules), free.start_app(modules)
        bench.figure("setting it up", [seconds_of(lambda: add_burden(burdened, apps[0]))], "s")
        contenders = {
            f"with {burden}": steady_rate(burdened, apps[0], tasks, line),
            "without": steady_rate(free, apps[1], tasks, line),
        }
        with_it, without = bench.compare(contenders, "tasks/s").values()
    bench.at_least("against without", with_it / without, 0.9)


def gated(bench: Bench) -> None:
    """dispatch beside a million tasks that a gate holds"""

    def add_held(scalebox: Installation, app: str) -> None:
        scalebox.call("semaphore", "decrement", "--app-id", app, "vtask_size:held")
        scalebox.call("task", "add", "--app-id", app, stdin=numbered_lines(bench.scaled(1_000_000), "held,{}"))

    beside(bench, "held tasks", {"work": TRUE, "held": TRUE | {"parameters": {"vtask_size": 1}}}, add_held, "{}")


def bound(bench: Bench) -> None:
    """dispatch beside a million tasks of the same module that are bound to other hosts"""

    def add_bound(scalebox: Installation, app: str) -> None:
        lines = (f'{number},{{"to_host":"n{number % 100}"}}\n' for number in range(bench.scaled(1_000_000)))
        scalebox.call("task", "add", "--app-id", app, stdin="".join(lines))

    module = TRUE | {"slots": [f".:{WORKERS}"], "parameters": {"task_dist_mode": "HOST-BOUND"}}
    beside(bench, "bound tasks", {"work": module}, add_bound, '{},{{"to_host":"h0"}}')


def quota(bench: Bench) -> None:
    """dispatch with a million files under a directory quota"""
    tasks, files = bench.scaled(10_000), bench.scaled(1_000_000)
    with Installation(bench) as scalebox:
        for number in range(files):
            directory = scalebox.dir / "full" / str(number // 1_000)
            if number % 1_000 == 0:
                directory.mkdir(parents=True)
            os.mknod(directory / str(number))
        os.sync()

        def rate_under(name: str) -> float:
            limit = {"parameters": {"dir_quota_gb": {str(scalebox.dir / name): 100}}}
            app = scalebox.start_app({"work": TRUE | limit})
            rate = steady_rate(scalebox, app, tasks)()
            scalebox.call("app", "delete", app)
            return rate

        rates = bench.compare(
            {"with the files": lambda: rate_under("full"), "without": lambda: rate_under("empty")}, "tasks/s"
        )
    bench.at_least("against without", rates["with the files"] / rates["without"], 0.9)


def lost_host(bench: Bench) -> None:
    """from the host timeout of a killed agent until its vtask runs on another host"""
    timeout = 2

    def milliseconds() -> float:
        with Installation(bench) as scalebox:
            scalebox.start_server(*LISTEN, "--host-timeout", str(timeout))
            doomed = scalebox.start_agent("n1")
            settings = {"vtask_role": "head", "vtask_size": 1, "task_dist_mode": "HOST-BOUND"}
            head = scalebox.script("head", 'stamp "$HOST_NAME"; [[ $HOST_NAME == n2 ]] || sleep 600')
            scalebox.start_app({"head": head | {"slots": ["n[12]"], "parameters": settings}}, "item\n")
            wait_until("the head task", lambda: scalebox.stamps("n1"))
            scalebox.start_agent("n2")
            doomed.kill()
            killed = time.time()
            wait_until("the head task elsewhere", lambda: scalebox.stamps("n2"))
            return (scalebox.stamps("n2")[0] - killed - timeout) * 1e3

    bench.at_most("median", bench.compare({"scalebox": milliseconds}, "ms")["scalebox"], 1_000, "ms")


def across(bench: Bench) -> None:
    """100,000 tasks from one server's outbox into an app on another"""
    tasks = bench.scaled(100_000)

    def rate() -> float:
        with Installation(bench) as near, Installation(bench) as far:
            far.start_server(*LISTEN)
            sink, app = far.start_app({"sink": TRUE}), near.start_app({"source": TRUE})
            far.call("app", "pause", sink)
            (near.dir / "token").write_text(far.call("token", "create", "--role", "remote"))
            near.call("cluster", "add-remote", "far", "--join-file", "token")
            near.call("app", "add-remote", "--app-id", app, "far", sink)
            add = ["task", "add", "--app-id", app, "--remote-cluster", "far"]
            lines = numbered_lines(tasks)
            return tasks / seconds_of(lambda: near.call(*add, stdin=lines) + near.call("app", "wait", app))

    bench.at_least(
        "submitted and delivered", bench.compare({"scalebox": rate}, "tasks/s")["scalebox"], 10_000, "tasks/s"
    )


ROWS = [remote, permit, gated, bound, quota, lost_host, across]
