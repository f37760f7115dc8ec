"""`hyperqueue_job.py array|chain|stencil|jobs COUNT PROGRAM JOBS` prints the seconds that COUNT tasks take.

An array, a chain or a stencil is timed from submitting to the end, on a warm worker. With `jobs` the tasks are split
into JOBS jobs, which all wait before the worker starts, and are timed from the first task to the last.

Output is thrown away, which is HyperQueue's fastest setting.
"""

import importlib
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from graph_shapes import STENCIL_WIDTH, stencil
from measure import WORKERS, run, seconds_of, wait_until


def marks(scratch: Path) -> dict[int, Path]:
    """By priority: the files that a first and a last task touch."""
    return {1: scratch / "start", -1: scratch / "end"}


def seconds_between_marks(scratch: Path) -> float:
    start, end = marks(scratch).values()
    return end.stat().st_mtime - start.stat().st_mtime


def parents(shape: str, count: int) -> list[list[int]]:
    """For each task, the numbers of those that it waits for."""
    if shape == "stencil":
        return [line["after"] for line in stencil(STENCIL_WIDTH, -(-count // STENCIL_WIDTH))[:count]]
    return [[number - 1] if shape == "chain" and number else [] for number in range(count)]


def with_binary(shape: str, count: int, program: str, jobs: int, scratch: Path) -> float:
    hq = ["hq", "--server-dir", str(scratch)]
    submit = [*hq, "submit", "--stdout=none", "--stderr=none"]
    with ExitStack() as stack:

        def start(*arguments: str) -> None:
            child = subprocess.Popen([*hq, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.enter_context(child)
            stack.callback(child.terminate)

        start("server", "start", "--host", "localhost", "--journal", str(scratch / "journal"))
        info = [*hq, "server", "info"]
        wait_until("the server", lambda: subprocess.run(info, capture_output=True, check=False).returncode == 0)
        if shape == "jobs":
            for _ in range(jobs):
                run([*submit, f"--array=1-{count // jobs}", program])
            for priority, mark in marks(scratch).items():
                run([*submit, f"--priority={priority}", "touch", mark])
        start("worker", "start", f"--cpus={WORKERS}")
        if shape == "jobs":
            run([*hq, "job", "wait", "all"])
            return seconds_between_marks(scratch)
        run([*submit, "--wait", program])
        if shape == "array":
            return seconds_of(lambda: run([*submit, "--wait", f"--array=1-{count}", program]))
        task = '[[task]]\nid = {}\ncommand = ["{}"]\nstdout = "none"\nstderr = "none"\ndeps = {}\n'
        job = scratch / "graph.toml"
        job.write_text("".join(task.format(n, program, after) for n, after in enumerate(parents(shape, count))))
        return seconds_of(lambda: (run([*hq, "job", "submit-file", job]), run([*hq, "job", "wait", "last"])))


def with_package(shape: str, count: int, program: str, jobs: int, scratch: Path) -> float:
    clusters, job_module = (importlib.import_module(f"hyperqueue.{name}") for name in ("cluster", "job"))

    def job_of(tasks: int, priorities: list[int]) -> object:
        job = job_module.Job()
        for after in parents(shape, tasks):
            job.program([program], stdout=None, stderr=None, deps=[job.tasks[number] for number in after])
        # The package looks for the end only once a second, so tasks note the true times.
        for priority in priorities:
            touch = ["touch", str(marks(scratch)[priority])]
            job.program(touch, stdout=None, stderr=None, deps=job.tasks[-1:], priority=priority)
        return job

    with clusters.LocalCluster(str(scratch)) as cluster:
        client = cluster.client()
        if shape == "jobs":
            waiting = [job_of(count // jobs, []) for _ in range(jobs)] + [job_of(0, [p]) for p in marks(scratch)]
            submitted = [client.submit(job) for job in waiting]
        cluster.start_worker(clusters.WorkerConfig(cores=WORKERS))
        if shape == "jobs":
            client.wait_for_jobs(submitted)
            return seconds_between_marks(scratch)
        client.wait_for_jobs([client.submit(job_of(1, [-1]))])
        job = job_of(count, [-1])
        started = time.time()
        client.wait_for_jobs([client.submit(job)])
        return marks(scratch)[-1].stat().st_mtime - started


def main() -> None:
    shape, count, program, jobs = sys.argv[1:]
    measure = with_binary if shutil.which("hq") else with_package
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(shape, int(count), program, int(jobs), Path(scratch)))


if __name__ == "__main__":
    main()
