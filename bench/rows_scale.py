"""Resident workers, and backlogs and histories of millions."""

import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from itertools import count as count_up
from pathlib import Path

import peers
from installation import Installation, Json
from measure import HERE, WORKERS, Bench, Contenders, numbered_lines, seconds_of, thread_seconds, wait_until
from rows_placement import HOST_CPUS, HOSTS, swarm

EMPTY_WORKER = "import scalebox; scalebox.resident(lambda task: None).serve()"


def empty_resident(batch: int) -> Json:
    return {
        "run": [sys.executable, "-c", EMPTY_WORKER],
        "environments": {"PYTHONPATH": str(HERE.parent / "python")},
        "slots": [f"h0:{WORKERS}"],
        "parameters": {"resident": True, "task_batch_size": batch},
    }


def resident(bench: Bench) -> None:
    """empty tasks through two resident Python workers, from submitting to the end"""
    tasks, rounds = bench.scaled(100_000), count_up()
    with Installation(bench) as scalebox:

        def rate(app: str) -> float:
            add = partial(scalebox.call, "task", "add", "--app-id", app)
            lines = numbered_lines(tasks, f"{next(rounds)}-{{}}")
            return tasks / seconds_of(lambda: add(stdin=lines) + scalebox.call("app", "wait", app))

        apps = [scalebox.start_app({"empty": empty_resident(batch)}, numbered_lines(200), True) for batch in (256, 1)]
        ours: Contenders = {"task_batch_size 256": partial(rate, apps[0]), "one at a time": partial(rate, apps[1])}
        rates = bench.compare(ours | peers.ray(bench, tasks // 10), "tasks/s")
    if "Ray" in rates:
        bench.at_least("batched, against Ray", rates["task_batch_size 256"] / rates["Ray"], 25)
        bench.at_least("one at a time, against Ray", rates["one at a time"] / rates["Ray"], 15)


def dispatch(bench: Bench) -> None:
    """200,000 tasks on one host whose 16 slots run nothing, from submitting to the end"""
    tasks = bench.scaled(200_000)
    lines = numbered_lines(tasks)
    releases = {"this binary": bench} | ({"0.1.0": replace(bench, binary=bench.baseline)} if bench.baseline else {})
    server_us: dict[str, list[float]] = {name: [] for name in releases}

    def rate(name: str) -> float:
        with Installation(releases[name]) as scalebox, swarm(releases[name], scalebox, hosts=1):
            server, _ = scalebox.pids()
            app = scalebox.start_app({"instant": {"run": ["/bin/true"], "slots": [f"^n:{HOST_CPUS}"]}})
            wait_until("the slots", lambda: scalebox.rows("status")[0]["slots_on"] == HOST_CPUS)
            add, before = partial(scalebox.call, "task", "add", "--app-id", app, stdin=lines), thread_seconds(server)
            seconds = seconds_of(lambda: add() + scalebox.call("app", "wait", app))
            server_us[name].append((thread_seconds(server) - before) / tasks * 1e6)
            if scalebox.succeeded(app) != tasks:
                raise RuntimeError(f"not all of the {tasks} tasks have succeeded")
            return tasks / seconds

    rates = bench.compare({name: partial(rate, name) for name in releases}, "tasks/s")
    for name, samples in server_us.items():
        bench.figure(f"{name}, the server's loop", samples, "µs a task")
    if bench.baseline:
        bench.at_least("against 0.1.0", rates["this binary"] / rates["0.1.0"], 2.5)


def paths(first: int, count: int) -> str:
    bits = random.Random(first).getrandbits
    return "".join(f"/data/{bits(20):07}/beam{bits(10):04}/{n:08}.fits\n" for n in range(first, first + count))


def server_megabytes(scalebox: Installation) -> float:
    """The most that it has ever held."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{scalebox.pids()[0]}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def restart_seconds(scalebox: Installation, *options: str) -> float:
    """From a server's start after a kill -9 to its first answer."""
    server = scalebox.children.pop()
    server.send_signal(signal.SIGKILL)
    server.wait()
    return seconds_of(lambda: (scalebox.start_server(*options), scalebox.call("status")))


def backlog(bench: Bench) -> None:
    """submitting 1,000,000 paths in random order from a pipe, then 9,000,000 more; memory and restart"""
    million = bench.scaled(1_000_000)
    with Installation(bench) as scalebox:
        scalebox.start_server()
        app = scalebox.start_app({"waits": {"run": ["/bin/true"]}})
        scalebox.call("app", "pause", app)

        def submit(index: int) -> float:
            lines = paths(index * million, million)
            return million / seconds_of(lambda: scalebox.call("task", "add", "--app-id", app, stdin=lines))

        bench.at_least("the first million, synced", submit(0), 405_000, "tasks/s")
        bench.at_most("memory with a million", server_megabytes(scalebox), 100, "MB")
        bench.at_most("restart with a million", restart_seconds(scalebox), 0.3, "s")
        bench.figure("each further million", [submit(index) for index in range(1, 10)], "tasks/s")
        bench.at_most("memory with ten million", server_megabytes(scalebox), 256, "MB")
        bench.figure("restart with ten million", [restart_seconds(scalebox)], "s")


def history(bench: Bench) -> None:
    """restart and memory after 10,000 and after 10,000,000 finished tasks; deleting them all"""
    million = bench.scaled(1_000_000)
    with Installation(bench) as scalebox:
        scalebox.start_server("--host-timeout", "2")
        # A module with no script starts no process, and leaves the same records.
        app = scalebox.start_app({"forwards": {"slots": ["h0:2"]}}, paths(0, 10_000), wait=True)
        bench.figure("restart after 10,000", [restart_seconds(scalebox)], "s")
        bench.figure("memory after that restart", [server_megabytes(scalebox)], "MB")
        for index in range(1, 11):
            scalebox.call("task", "add", "--app-id", app, stdin=paths(index * million, million))
            scalebox.call("app", "wait", app)
        bench.at_most("restart after ten million", restart_seconds(scalebox), 0.3, "s")
        bench.figure("memory after that restart", [server_megabytes(scalebox)], "MB")
        bench.figure("app delete", [seconds_of(lambda: scalebox.call("app", "delete", app))], "s")
        answers = [seconds_of(lambda: scalebox.call("status")) * 1e3 for _ in range(200)]
        bench.figure("slowest status while its rows go", [max(answers)], "ms")


def thousand(bench: Bench) -> None:
    """1,000 agents with 16,000 slots: tasks, `status` meanwhile, and a restart of the server"""
    hosts, tasks = bench.scaled(HOSTS), bench.scaled(1_000_000)
    with Installation(bench) as scalebox, swarm(bench, scalebox):
        app = scalebox.start_app({"instant": {"run": ["/bin/true"], "slots": [f"^n:{HOST_CPUS}"]}})
        wait_until("the slots", lambda: scalebox.rows("status")[0]["slots_on"] == hosts * HOST_CPUS)
        lines, answers = numbered_lines(tasks), []
        with ThreadPoolExecutor() as pool:
            add = partial(scalebox.call, "task", "add", "--app-id", app, stdin=lines)
            seconds = pool.submit(seconds_of, lambda: add() + scalebox.call("app", "wait", app))
            while not wait([seconds], timeout=0.1).done:
                answers.append(seconds_of(lambda: scalebox.call("status")) * 1e3)
        bench.at_least("from submitting to the end", tasks / seconds.result(), 20_000, "tasks/s")
        bench.at_most("status meanwhile, median", bench.figure("status", answers or [0], "ms"), 50, "ms")
        bench.figure("server memory", [server_megabytes(scalebox)], "MB")
        restart = restart_seconds(scalebox, "--listen", scalebox.rows("status")[0]["server"]["listen"])
        all_up = partial(wait_until, "the hosts", lambda: scalebox.rows("status")[0]["hosts_up"] == hosts + 1)
        bench.figure("restart until all are back", [restart + seconds_of(all_up)], "s")
        lost = [event for event in scalebox.rows("event", "list") if "is lost" in event["text"]]
        bench.at_most("hosts lost", len(lost), 0, "hosts")


ROWS = [resident, dispatch, backlog, history, thousand]
