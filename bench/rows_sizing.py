"""Requests per task, learned memory, gangs and backfill."""

import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from installation import Installation, Json
from measure import Bench, Unavailable, numbered_lines, seconds_of, thread_seconds, wait_until
from rows_placement import swarm

HOST_CPUS = 16
HOST_MEBIBYTES = 2_048
TASK_MEBIBYTES = 450


def task_line(body: object, headers: Json) -> str:
    return f"{body},{json.dumps({name: str(value) for name, value in headers.items()})}\n"


def sizes(bench: Bench) -> None:
    """300 tasks of 1 to 12 CPUs that sleep for 0.1 to 0.5 s, in one module on a host of 16: the share that is busy"""
    dice = random.Random(1)
    work = [(dice.randint(1, 12), dice.uniform(0.1, 0.5)) for _ in range(bench.scaled(300))]

    def busy(has_limits: bool) -> float:
        lines = [
            task_line(seconds, {"slot_req.cpu": cpus} | ({"task_max_seconds": seconds + 1} if has_limits else {}))
            for cpus, seconds in work
        ]
        with Installation(bench) as scalebox:
            scalebox.pids()
            scalebox.call("host", "set", "h0", f"total.cpu={HOST_CPUS}")
            took = seconds_of(lambda: scalebox.start_app({"m": {"run": ["sleep", "{}"]}}, "".join(lines), wait=True))
        return 100 * sum(cpus * seconds for cpus, seconds in work) / (HOST_CPUS * took)

    shares = bench.compare({"no time limits": partial(busy, False), "with time limits": partial(busy, True)}, "%")
    for (name, share), target in zip(shares.items(), (80, 90), strict=True):
        bench.at_least(name, share, target, "%")


def requests(bench: Bench) -> None:
    """the scheduling thread's CPU time per task, for 100,000 runs of /bin/true with one request and with 1,000"""
    tasks = bench.scaled(100_000)

    def microseconds(kinds: int) -> float:
        lines = [task_line(n, {"slot_req.cpu": 1, "slot_req.mem_gb": (1_000 + n % kinds) / 1e4}) for n in range(tasks)]
        with Installation(bench) as scalebox:
            server, _ = scalebox.pids()
            before = thread_seconds(server)
            scalebox.start_app({"m": {"run": ["/bin/true"]}}, "".join(lines), wait=True)
            return (thread_seconds(server) - before) / tasks * 1e6

    times = bench.compare(
        {"one request": partial(microseconds, 1), "1,000 requests": partial(microseconds, 1_000)}, "µs"
    )
    bench.at_most("1,000 against one", times["1,000 requests"] / times["one request"], 2)


@contextmanager
def memory_limit(mebibytes: int) -> Iterator[Path]:
    """Puts this process, and so those that it starts, in a cgroup of version 1 beneath its own."""
    paths = [line.split(":memory:/")[1] for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line]
    if not paths:
        raise Unavailable("this process is in no memory cgroup of version 1")
    own = Path("/sys/fs/cgroup/memory") / paths[0]
    limited = own / f"scalebox-bench-{time.time_ns()}"
    try:
        limited.mkdir()
    except OSError as error:
        raise Unavailable(f"no cgroup can be made: {error}") from error
    try:
        (limited / "memory.limit_in_bytes").write_text(str(mebibytes << 20))
        (limited / "cgroup.procs").write_text("0")
        yield limited
    finally:
        (own / "cgroup.procs").write_text("0")
        wait_until("the cgroup to empty", lambda: not (limited / "cgroup.procs").read_text())
        limited.rmdir()


def learned(bench: Bench) -> None:
    """20 tasks that hold 450 MiB for 2 s, under a limit of 2 GiB with 16 CPUs: no `mem_gb` against the best one"""
    holds = f"import time; held = b'x' * ({TASK_MEBIBYTES} << 20); time.sleep(2)"
    module: Json = {"run": [sys.executable, "-c", holds]}
    by_hand = module | {"parameters": {"slot_req": {"mem_gb": round(1.05 * TASK_MEBIBYTES / 1024, 3)}}}
    times: dict[str, list[float]] = {"set by hand": [], "first run": [], "second run": []}
    kills = 0
    for _ in range(bench.rounds):
        with memory_limit(HOST_MEBIBYTES) as cgroup, Installation(bench) as scalebox:
            scalebox.pids()
            scalebox.call("host", "set", "h0", f"total.cpu={HOST_CPUS}")
            for name, settings in zip(times, (by_hand, module, module), strict=True):
                lines = numbered_lines(bench.scaled(20))
                times[name].append(seconds_of(partial(scalebox.start_app, {"m": settings}, lines, wait=True)))
            kills += int((cgroup / "memory.oom_control").read_text().split("oom_kill ")[1].split()[0])
    best, first, second = (bench.figure(name, samples, "s") for name, samples in times.items())
    bench.at_most("first run against by hand", first / best, 1.25)
    bench.at_most("second run against by hand", second / best, 1.1)
    bench.at_most("kills by the kernel", kills, 0, "kills")


def gang_start(bench: Bench) -> None:
    """gangs of 4 that follow each other on four agents: from the end of one until all members of the next run"""
    members, gangs = 4, bench.scaled(40)
    with Installation(bench) as scalebox:
        scalebox.start_server("--listen", "127.0.0.1:0")
        scalebox.pids()
        scalebox.call("host", "drain", "h0")
        for number in range(members):
            scalebox.start_agent(f"n{number}", "--resource", "cpu=1")
        module = scalebox.script("m", 'stamp "start$1"; sleep 0.05; stamp "end$1"') | {"parameters": {"gang": members}}
        scalebox.start_app({"m": module}, numbered_lines(gangs), wait=True)
        gaps = [max(scalebox.stamps(f"start{n + 1}")) - max(scalebox.stamps(f"end{n}")) for n in range(gangs - 1)]
    bench.at_most("median", bench.figure("scalebox", [1e3 * gap for gap in gaps], "ms"), 50, "ms")


def huge_gang(bench: Bench) -> None:
    """a gang of 1,000 on 1,000 generated hosts, whose members end at once: from its submission to its end"""
    module = {"run": ["work"], "parameters": {"gang": bench.scaled(1_000), "spread": "host"}}

    def seconds() -> float:
        with Installation(bench) as scalebox, swarm(bench, scalebox):
            return seconds_of(lambda: scalebox.start_app({"m": module}, "task\n", wait=True))

    bench.at_most("median", bench.compare({"scalebox": seconds}, "s")["scalebox"], 1, "s")


def mixed_requests(count: int, hosts: int, load: float, has_limits: bool) -> str:
    """A tenth are gangs of whole hosts, up to half of all. They run for 10 to 1,000 s, and overstate that up to twice."""
    dice = random.Random(1)
    shapes = [
        (8, dice.randint(2, hosts // 2)) if dice.random() < 0.1 else (dice.randint(1, 4), 1) for _ in range(count)
    ]
    times = [round(10 * 100 ** dice.random()) for _ in shapes]
    work = statistics.mean(cpus * gang * seconds for (cpus, gang), seconds in zip(shapes, times, strict=True))
    rows, now = ["name,cpu,gang,arrive_s,run_s,task_max_seconds"], 0.0
    for number, ((cpus, gang), seconds) in enumerate(zip(shapes, times, strict=True)):
        now += dice.expovariate(8 * hosts * load / work)
        limit = round(seconds * (1 + dice.random()))
        rows.append(f"r{number},{cpus},{gang},{now:.1f},{seconds},{limit if has_limits else ''}")
    return "\n".join(rows)


def backfill(bench: Bench) -> None:
    """`simulate` on 10,000 gangs and single tasks that keep 32 hosts 70% busy, against strict first-come order"""
    hosts, count = 32, bench.scaled(10_000)
    with Installation(bench) as scalebox:
        (scalebox.dir / "hosts.csv").write_text("name,cpu\n" + numbered_lines(hosts, "n{},8"))
        for name, has_limits in (("with time limits", True), ("no time limits", False)):
            (scalebox.dir / "requests.csv").write_text(mixed_requests(count, hosts, 0.7, has_limits))
            command = ["simulate", "--hosts", "hosts.csv", "--requests", "requests.csv"]
            ours, strict = (scalebox.rows(*command, *option)[0]["policies"][0] for option in ([], ["--first-come"]))
            for order, outcome in ((name, ours), ("first come", strict)):
                bench.figure(f"{order}: mean wait", [outcome["wait_mean_s"]], "s")
                bench.figure(f"{order}: longest wait", [outcome["wait_max_s"]], "s")
            bench.at_most("mean wait against first come", ours["wait_mean_s"] / strict["wait_mean_s"], 0.5)
            bench.at_most("never started, or delayed by backfill", ours["rejections"] + ours["holders_delayed"], 0, "")


ROWS = [sizes, requests, learned, gang_start, huge_gang, backfill]
