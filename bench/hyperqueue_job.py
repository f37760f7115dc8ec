"""`hyperqueue_job.py array|chain COUNT PROGRAM` prints the seconds from submitting to the end, on a warm worker.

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

from measure import WORKERS, run, seconds_of, wait_until


def with_binary(is_chain: bool, count: int, program: str, scratch: Path) -> float:
    hq = ["hq", "--server-dir", str(scratch)]
    submit = [*hq, "submit", "--stdout=none", "--stderr=none", "--wait"]
    with ExitStack() as stack:

        def start(*arguments: str) -> None:
            child = subprocess.Popen([*hq, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.enter_context(child)
            stack.callback(child.terminate)

        start("server", "start", "--host", "localhost", "--journal", str(scratch / "journal"))
        info = [*hq, "server", "info"]
        wait_until("the server", lambda: subprocess.run(info, capture_output=True, check=False).returncode == 0)
        start("worker", "start", f"--cpus={WORKERS}")
        run([*submit, program])
        if not is_chain:
            return seconds_of(lambda: run([*submit, f"--array=1-{count}", program]))
        task = '[[task]]\nid = {}\ncommand = ["{}"]\nstdout = "none"\nstderr = "none"\ndeps = {}\n'
        job = scratch / "chain.toml"
        job.write_text("".join(task.format(hop, program, [hop - 1] if hop else []) for hop in range(count)))
        return seconds_of(lambda: (run([*hq, "job", "submit-file", job]), run([*hq, "job", "wait", "last"])))


def with_package(is_chain: bool, count: int, program: str, scratch: Path) -> float:
    clusters, jobs = (importlib.import_module(f"hyperqueue.{name}") for name in ("cluster", "job"))

    end = scratch / "end"

    def job_of(tasks: int) -> object:
        job = jobs.Job()
        for _ in range(tasks):
            job.program([program], stdout=None, stderr=None, deps=job.tasks[-1:] if is_chain else [])
        # The package looks for the end only once a second, so a last task notes the true time.
        job.program(["touch", str(end)], stdout=None, stderr=None, deps=job.tasks[-1:], priority=-1)
        return job

    with clusters.LocalCluster(str(scratch), clusters.WorkerConfig(cores=WORKERS)) as cluster:
        client = cluster.client()
        client.wait_for_jobs([client.submit(job_of(1))])
        job = job_of(count)
        started = time.time()
        client.wait_for_jobs([client.submit(job)])
        return end.stat().st_mtime - started


def main() -> None:
    shape, count, program = sys.argv[1:]
    measure = with_binary if shutil.which("hq") else with_package
    with tempfile.TemporaryDirectory() as scratch:
        print(measure(shape == "chain", int(count), program, Path(scratch)))


if __name__ == "__main__":
    main()
