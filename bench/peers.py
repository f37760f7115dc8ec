"""The other tools, each in a network namespace that has only loopback. Every figure is tasks a second."""

import importlib.util
import shutil
import sys
from functools import partial
from pathlib import Path

from measure import HERE, WORKERS, Bench, Contenders, numbered_lines, run

HYPERQUEUE = "HyperQueue (hq)" if shutil.which("hq") else "HyperQueue (Python package)"
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The namespace is set up before the clock starts.
TIMED = ["bash", "-c", 'start=${EPOCHREALTIME/[.,]}; "$@" >&2 && echo $((${EPOCHREALTIME/[.,]} - start))', "bash"]


def rate_of(bench: Bench, count: int, script: str, *arguments: str | Path) -> float:
    """The script prints its seconds last."""
    output = run([*ISOLATED, sys.executable, HERE / script, *arguments], cwd=bench.scratch)
    return count / float(output.splitlines()[-1])


def hyperqueue(bench: Bench, shape: str, count: int, program: str | Path, jobs: int = 1) -> Contenders:
    """`shape` is `array`, `chain`, `stencil` or `jobs`."""
    if not bench.with_peers:
        return {}
    if not shutil.which("hq") and not importlib.util.find_spec("hyperqueue"):
        print("  HyperQueue is not measured: put `hq` on PATH, or `pip install hyperqueue`")
        return {}
    return {HYPERQUEUE: partial(rate_of, bench, count, "hyperqueue_job.py", shape, str(count), program, str(jobs))}


def nomad(bench: Bench, count: int, program: str | Path) -> Contenders:
    if not bench.with_peers:
        return {}
    if not shutil.which("nomad"):
        print("  Nomad is not measured: put `nomad` on PATH")
        return {}
    tasks = count // 50 + 1
    return {"Nomad (a fiftieth of the tasks)": partial(rate_of, bench, tasks, "nomad_job.py", str(tasks), program)}


def ray(bench: Bench, count: int) -> Contenders:
    if not bench.with_peers:
        return {}
    if not importlib.util.find_spec("ray"):
        print("  Ray is not measured: `pip install ray`")
        return {}
    return {"Ray": partial(rate_of, bench, count, "ray_job.py", str(count))}


def shell_tools(bench: Bench, count: int, program: str | Path) -> Contenders:
    def rate(tasks: int, *command: str) -> float:
        return tasks * 1e6 / float(run([*ISOLATED, *TIMED, *command, program], numbered_lines(tasks)))

    tools: Contenders = {"xargs": partial(rate, count, "xargs", "-n1", f"-P{WORKERS}")}
    if shutil.which("parallel"):
        tools["GNU parallel (a tenth of the tasks)"] = partial(rate, count // 10 + 1, "parallel", f"-j{WORKERS}")
    return tools if bench.with_peers else {}
