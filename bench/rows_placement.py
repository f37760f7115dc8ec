"""Slots that the scheduler places."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from installation import Installation, Json
from measure import WORKERS, Bench, Unavailable, numbered_lines, seconds_of, wait_until

HOSTS = 1_000
HOST_CPUS = 16


@contextmanager
def swarm(bench: Bench, scalebox: Installation, *options: str, hosts: int = 0) -> Iterator[Iterator[str]]:
    """Starts a server with make-believe hosts as its only ones, and gives the lines that their generator prints."""
    program = bench.binary.with_name("scalebox-loadgen")
    if not program.exists():
        raise Unavailable(f"{program} has not been built")
    scalebox.start_server("--listen", "127.0.0.1:0")
    scalebox.pids()
    scalebox.call("host", "drain", "h0")
    env = {**os.environ, "SCALEBOX_JOIN": scalebox.call("server", "join-token").strip()}
    command = [str(program), "--hosts", str(hosts or bench.scaled(HOSTS)), "--cpu", str(HOST_CPUS), *options]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as generator:
        try:
            assert generator.stdout
            if generator.stdout.readline() != "joined\n":
                raise RuntimeError("the load generator could not join its hosts")
            yield generator.stdout
        finally:
            generator.terminate()


def service(replicas: int, cpu: float, mem_gb: float) -> Json:
    return {"run": ["serve"], "parameters": {"replicas": replicas, "slot_req": {"cpu": cpu, "mem_gb": mem_gb}}}


def elastic(bench: Bench) -> None:
    """three stages of short tasks on two CPUs: elastic slots against hand-sized ones"""
    items = bench.scaled(3_000)
    starts: list[float] = []

    def rate(slots: list[str]) -> float:
        with Installation(bench) as scalebox:
            scalebox.pids()
            scalebox.call("host", "set", "h0", f"total.cpu={WORKERS}")
            modules = {}
            for name, sink in (("a", ["b"]), ("b", ["c"]), ("c", [])):
                lines = 'echo "$1" > "$WORK_DIR/sink-tasks.txt"' if sink else ":"
                modules[name] = scalebox.script(name, lines) | {"slots": slots, "sink_modules": sink}
                (scalebox.dir / name / "setup.sh").write_text(f'date +%s >> "{scalebox.dir}/starts"\n')
            seconds = seconds_of(lambda: scalebox.start_app(modules, numbered_lines(items), wait=True))
            if not slots:
                starts.append(len(scalebox.stamps("starts")))
            return 3 * items / seconds

    rates = bench.compare(
        {
            "elastic": lambda: rate([]),
            "one slot a stage": lambda: rate(["h0:1"]),
            "two slots a stage": lambda: rate([f"h0:{WORKERS}"]),
        },
        "tasks/s",
    )
    bench.at_least("against the better hand-sized", rates.pop("elastic") / max(rates.values()), 0.7)
    bench.at_most("elastic slots started", max(starts), 3 * WORKERS, "slots")


def placements(bench: Bench) -> None:
    """16,000 slots of four sizes onto 1,000 hosts, from the submission until the agents have them all"""
    each = bench.scaled(HOSTS) * HOST_CPUS // 4
    sizes = [(0.5, 1), (0.5, 6), (1, 2), (1.5, 4)]

    def rate() -> float:
        with Installation(bench) as scalebox, swarm(bench, scalebox, "--report-slots", str(4 * each)) as lines:
            modules = {f"s{number}": service(each, *size) for number, size in enumerate(sizes)}
            return 4 * each / seconds_of(lambda: (scalebox.start_app(modules), next(lines)))

    bench.at_least("durable placements", bench.compare({"scalebox": rate}, "slots/s")["scalebox"], 10_000, "slots/s")


def explain(bench: Bench) -> None:
    """`explain` for a request that fits none of 1,000 partly filled hosts"""
    hosts = bench.scaled(HOSTS)
    with Installation(bench) as scalebox, swarm(bench, scalebox):
        filler = service(8 * hosts, 1, 2)
        filler["parameters"]["max_per_host"] = 8
        scalebox.start_app({"filler": filler})
        wait_until("the replicas", lambda: scalebox.rows("status")[0]["slots_on"] == 8 * hosts)
        scalebox.start_app({"large": {"run": ["/bin/true"], "parameters": {"slot_req": {"cpu": 12}}}}, "task\n")
        if "fragmentation" not in scalebox.call("explain"):
            raise RuntimeError("explain does not name the fragmentation")
        times = bench.compare({"scalebox": lambda: 1e3 * seconds_of(lambda: scalebox.call("explain"))}, "ms")
    bench.at_most("median", times["scalebox"], 100, "ms")


ROWS = [elastic, placements, explain]
