"""Runs that outlast many allocations, on a Slurm of the benchmark's own."""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from installation import Installation, Json
from measure import Bench, Unavailable, numbered_lines, run, wait_until

NODES, CPUS = ("a", "b", "c"), 2
JOB_SECONDS, ITEM_SECONDS = 20, 3
ITEMS = 12 * CPUS * (JOB_SECONDS // ITEM_SECONDS)
DAEMONS_PATH = os.environ["PATH"] + ":/usr/sbin"


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def configuration(directory: str) -> str:
    machine = socket.gethostname().split(".")[0]
    controller, *ports = free_ports(1 + len(NODES))
    nodes = [
        f"NodeName={name} NodeHostname={machine} NodeAddr=127.0.0.1 Port={port} CPUs={CPUS}"
        for name, port in zip(NODES, ports, strict=True)
    ]
    settings = f"""ClusterName=bench SlurmctldHost={machine}(127.0.0.1) SlurmctldPort={controller} SlurmUser=root
        AuthInfo=socket={directory}/munge.socket StateSaveLocation={directory} SlurmdSpoolDir={directory}/spool-%n
        SlurmctldPidFile={directory}/controller.pid SlurmdPidFile={directory}/%n.pid MinJobAge=3600
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none MailProg=/bin/true
        SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1"""
    return "\n".join([*settings.split(), *nodes, "PartitionName=main Nodes=ALL Default=YES State=UP", ""])


@contextmanager
def slurm(scalebox: Installation) -> Iterator[None]:
    """Starts a controller and node daemons on loopback, and points the installation's commands at them."""
    if os.geteuid() != 0 or not shutil.which("slurmctld", path=DAEMONS_PATH):
        raise Unavailable("it needs root, slurmctld, slurmd and munge")
    directory = scalebox.dir / "slurm"
    directory.mkdir()
    (directory / "slurm.conf").write_text(configuration(str(directory)))
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(64))
    scalebox.env |= {"SLURM_CONF": str(directory / "slurm.conf"), "PATH": DAEMONS_PATH, "SLURM_TIME_FORMAT": "%s"}
    with ExitStack() as stack, (directory / "log").open("wb") as log:

        def start(*command: str) -> None:
            daemon = stack.enter_context(subprocess.Popen(command, env=scalebox.env, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        start(
            "munged", "--foreground", "--force", *(f"--{name}={directory}/munge.{end}" for name, end in files.items())
        )
        wait_until("munge", (directory / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--format=%t:%D"]
        wait_until("the nodes", lambda: run(idle, env=scalebox.env) == f"idle:{len(NODES)}\n", pause=0.2)
        # The server ends its jobs while Slurm can still hear it.
        stack.callback(scalebox.call, "server", "stop")
        yield


def job_seconds(scalebox: Installation) -> list[int]:
    """How long each job that has started ran, by Slurm's own account."""
    lines = run(["squeue", "--noheader", "--states=all", "--format=%S %e %N"], env=scalebox.env).splitlines()
    return [int(words[1]) - int(words[0]) for words in map(str.split, lines) if len(words) == 3]


def item_seconds(item: int) -> int:
    """The same as `sleep(ITEM_SECONDS)` gives."""
    return ITEM_SECONDS - 1 + item * item // 7 % 3


def sleep(mean_seconds: int) -> str:
    """A shell line that takes a second less than the mean, the mean or a second more, by its item's number."""
    return f"sleep $(({mean_seconds - 1} + $1 * $1 / 7 % 3))"


def pipeline() -> Json:
    def stage(role: str, line: str, sink: str | None) -> Json:
        emit = f'; echo "{sink},$1" > "$WORK_DIR/sink-tasks.txt"' if sink else ""
        size = {"vtask_size": CPUS} if role == "head" else {}
        parameters = {"vtask_role": role, "task_dist_mode": "HOST-BOUND"} | size
        return {"run": f'{line}; touch "$VTASK_DIR/{role}"{emit}', "cluster": "hpc", "parameters": parameters}

    return {
        "head": stage("head", "sleep 0.5", "core"),
        "core": stage("core", sleep(ITEM_SECONDS - 1), "tail"),
        "tail": stage("tail", "sleep 0.5", None),
    }


def allocations(bench: Bench) -> None:
    """the share of allocated CPU time that is useful, for items that sleep 2 to 4 s in a dozen Slurm jobs of 20 s"""
    items = bench.scaled(ITEMS)

    def useful_percent(modules: Json) -> float:
        with Installation(bench) as scalebox, slurm(scalebox):
            scalebox.start_server("--listen", "127.0.0.1:0")
            backend = f"{{type: slurm, time_limit: {JOB_SECONDS}s, max_nodes: {len(NODES)}}}"
            (scalebox.dir / "cluster.yaml").write_text(f"clusters: {{hpc: {{backend: {backend}}}}}")
            scalebox.call("cluster", "create", "cluster.yaml")
            scalebox.start_app(modules, numbered_lines(items), wait=True)
            wait_until("the jobs to end", lambda: not run(["squeue", "--noheader"], env=scalebox.env), pause=0.5)
            return 100 * sum(map(item_seconds, range(items))) / (CPUS * sum(job_seconds(scalebox)))

    apps = {"plain tasks": {"work": {"run": sleep(ITEM_SECONDS), "cluster": "hpc"}}, "three-stage vtasks": pipeline()}
    shares = bench.compare({name: partial(useful_percent, modules) for name, modules in apps.items()}, "%")
    bench.at_least("the lower", min(shares.values()), 90, "%")


ROWS = [allocations]
