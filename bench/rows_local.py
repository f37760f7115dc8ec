"""One machine: throughput, latency, idling and recovery."""

import os
import re
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import peers
from installation import Installation
from measure import WORKERS, Bench, Contenders, numbered_lines, run, seconds_of, wait_until

LIMIT = "posix_spawn loop"
NEXT_HOP = 'echo "hop,$(($1 - 1))" > "$WORK_DIR/sink-tasks.txt"'


def spawners(bench: Bench, scalebox: Installation, count: int, program: str) -> Contenders:
    scalebox.filter_rate(WORKERS, program)
    return {
        "scalebox": lambda: scalebox.filter_rate(count, program),
        # A task passes its body, and GNU's `true` loads its locale when it has one argument, so the loop passes one too.
        LIMIT: lambda: count / float(run([bench.spawn_loop, str(WORKERS), str(count), program, "1"])),
        **peers.hyperqueue(bench, "array", count, program),
        **peers.nomad(bench, count, program),
        **peers.shell_tools(bench, count, program),
    }


def spawn(bench: Bench) -> None:
    """10,000 runs of /bin/true on two slots, from submitting to the end"""
    with Installation(bench) as scalebox:
        rates = bench.compare(spawners(bench, scalebox, bench.scaled(10_000), "/bin/true"), "tasks/s")
    bench.at_least("against the limit", rates["scalebox"] / rates[LIMIT], 0.75)
    if peers.HYPERQUEUE in rates:
        bench.at_least("against HyperQueue", rates["scalebox"] / rates[peers.HYPERQUEUE], 2.5)


def bare(bench: Bench) -> None:
    """the same from an app file, with no argument for /bin/true on either side"""
    count = bench.scaled(10_000)
    with Installation(bench) as scalebox:
        scalebox.pids()
        modules = {"true": {"run": ["/bin/true"], "slots": [f"h0:{WORKERS}"]}}
        contenders: Contenders = {
            "scalebox": lambda: (
                count / seconds_of(lambda: scalebox.start_app(modules, numbered_lines(count), wait=True))
            ),
            LIMIT: lambda: count / float(run([bench.spawn_loop, str(WORKERS), str(count), "/bin/true"])),
        }
        rates = bench.compare(contenders, "tasks/s")
    bench.at_least("against the limit", rates["scalebox"] / rates[LIMIT], 0.75)


def script(bench: Bench) -> None:
    """4,000 runs of an empty bash script on two slots"""
    program = bench.scratch / "empty.sh"
    program.write_text("#!/bin/bash\n")
    program.chmod(0o755)
    with Installation(bench) as scalebox:
        rates = bench.compare(spawners(bench, scalebox, bench.scaled(4_000), str(program)), "tasks/s")
    bench.figure("= against the limit", [rates["scalebox"] / rates[LIMIT]], "x")


def synced(bench: Bench) -> None:
    """4,000 tasks on two slots that each write a file of 4 kB"""
    count = bench.scaled(4_000)
    with Installation(bench) as scalebox:

        def rate(sync_outputs: bool) -> float:
            outputs = tempfile.mkdtemp(dir=scalebox.dir)
            write = ["dd", "if=/dev/zero", f"of={outputs}/{{}}", "bs=4096", "count=1", "status=none"]
            module = {"run": write, "slots": [f"h0:{WORKERS}"], "parameters": {"sync_outputs": sync_outputs}}
            # Neither side pays for what the other has left unwritten.
            os.sync()
            return count / seconds_of(lambda: scalebox.start_app({"write": module}, numbered_lines(count), wait=True))

        scalebox.pids()
        contenders: Contenders = {"scalebox": lambda: rate(True), "sync_outputs: no": lambda: rate(False)}
        with_sync, without = bench.compare(contenders, "tasks/s").values()
    bench.at_least("against no sync", with_sync / without, 0.7)


def chain(bench: Bench) -> None:
    """a chain of 300 tasks, each emitted by the last"""
    hops = bench.scaled(300)
    with Installation(bench) as scalebox:

        def rate(emit: str) -> float:
            modules = {"hop": scalebox.script("hop", f"(($1 == 1)) || {emit}")}
            return hops / seconds_of(lambda: scalebox.start_app(modules, f"{hops}\n", wait=True))

        scalebox.pids()
        ours: Contenders = {
            "scalebox": lambda: rate(NEXT_HOP),
            "scalebox, through `task add`": lambda: rate("scalebox task add --sink-module hop $(($1 - 1))"),
        }
        rates = bench.compare(ours | peers.hyperqueue(bench, "chain", hops, "/bin/true"), "hops/s")
    if peers.HYPERQUEUE in rates:
        bench.at_least("against HyperQueue", rates["scalebox"] / rates[peers.HYPERQUEUE], 10)


def call(bench: Bench) -> None:
    """`scalebox semaphore increment` inside a task, synced to disk"""
    calls = bench.scaled(1_000)
    with Installation(bench) as scalebox:

        def milliseconds(command: str) -> float:
            lines = f'scalebox semaphore create calls 0; "{bench.spawn_loop}" 1 {calls} {command}'
            app = scalebox.start_app({"caller": scalebox.script("caller", lines)}, "once\n", wait=True)
            return float(scalebox.call("app", "output", app)) / calls * 1e3

        contenders: Contenders = {
            "scalebox semaphore increment": lambda: milliseconds('"$(command -v scalebox)" semaphore increment calls'),
            "/bin/true": lambda: milliseconds("/bin/true"),
        }
        ours, true = bench.compare(contenders, "ms").values()
    bench.at_most("against /bin/true", ours / true, 2.5)


def first(bench: Bench) -> None:
    """the first command in a new home, until its task has ended"""

    def milliseconds() -> float:
        with Installation(bench) as scalebox:
            return 1e3 / scalebox.filter_rate(1, "/bin/true")

    bench.at_most(
        "median", bench.figure("scalebox", [milliseconds() for _ in range(3 * bench.rounds)], "ms"), 150, "ms"
    )


def idle(bench: Bench) -> None:
    """an idle server and agent, after some work"""

    def total(pids: list[int], field: str, files: str) -> int:
        texts = [path.read_text() for pid in pids for path in Path(f"/proc/{pid}").glob(files)]
        return sum(int(value) for text in texts for value in re.findall(field + r"\s*(\d+)", text))

    seconds = 20 * bench.scale
    with Installation(bench) as scalebox:
        scalebox.filter_rate(bench.scaled(1_000), "/bin/true")
        pids = scalebox.pids()
        time.sleep(seconds / 5)
        counters = [("ctxt_switches:", "task/*/status"), ("^", "task/*/schedstat")]
        before = [total(pids, *counter) for counter in counters]
        time.sleep(seconds)
        wakeups, nanoseconds = (total(pids, *counter) - then for counter, then in zip(counters, before, strict=True))
        bench.figure("wake-ups", [wakeups / seconds * 60], "a minute")
        bench.figure("CPU time", [nanoseconds / 1e6 / seconds * 60], "ms a minute")
        bench.at_most("resident memory together", total(pids, "VmRSS:", "status") * 1024 / 1e6, 30, "MB")


def retry(bench: Bench) -> None:
    """from a script's failure to the first line of its retry"""
    with Installation(bench) as scalebox:
        retries = bench.scaled(50)
        module = scalebox.script("flaky", f"stamp runs; ((TASK_ATTEMPT > {retries}))")
        scalebox.start_app({"flaky": module | {"parameters": {"retry_rules": [f"1:{retries}"]}}}, "once\n", wait=True)
        runs = scalebox.stamps("runs")
    gaps = [(later - earlier) * 1e3 for earlier, later in pairwise(runs)]
    bench.at_most("median", bench.figure("scalebox", gaps, "ms"), 20, "ms")


def restart(bench: Bench) -> None:
    """from starting a server that was killed three seconds ago, to the next task of a chain"""
    with Installation(bench) as scalebox:
        servers = [scalebox.start_server()]
        scalebox.filter_rate(bench.scaled(1_000), "/bin/true")
        scalebox.start_app({"hop": scalebox.script("hop", f"stamp hops; {NEXT_HOP}")}, numbered_lines(1))

        def milliseconds() -> float:
            wait_until("the chain", lambda: scalebox.stamps("hops"))
            servers[-1].kill()
            time.sleep(3)
            (scalebox.dir / "hops").unlink()
            started = time.time()
            servers.append(scalebox.start_server())
            wait_until("the next hop", lambda: scalebox.stamps("hops"))
            return (scalebox.stamps("hops")[0] - started) * 1e3

        bench.at_most("median", bench.compare({"scalebox": milliseconds}, "ms")["scalebox"], 1_000, "ms")


ROWS = [spawn, bare, script, synced, chain, call, first, idle, retry, restart]
