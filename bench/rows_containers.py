"""Container slots and the stock image."""

import shutil
import tarfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from installation import Installation, Json
from measure import WORKERS, Bench, Unavailable, run, seconds_of
from rows_hosts import TRUE, steady_rate


@contextmanager
def busybox_image(bench: Bench, busybox: str) -> Iterator[str]:
    """An image that has the host's static busybox at the same path, so that both sides run the same program."""
    archive = bench.scratch / "busybox.tar"
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in (busybox, "/bin/sh"):
            tar.add(busybox, path)
    image = f"{bench.scratch.name.replace('_', '0')}:latest"
    run(["docker", "import", archive, image])
    try:
        yield image
    finally:
        run(["docker", "rmi", "--force", image])


def container(bench: Bench) -> None:
    """10,000 runs of `busybox true` in two warm Docker slots"""
    busybox = shutil.which("busybox")
    if not busybox or not shutil.which("docker"):
        raise Unavailable("it needs Docker and a static busybox")
    tasks, one_offs = bench.scaled(10_000), bench.scaled(20)
    module = TRUE | {"run": [busybox, "true"]}
    with busybox_image(bench, busybox) as image, Installation(bench) as scalebox, ThreadPoolExecutor(WORKERS) as pool:
        # The engine's storage driver decides what a program in the image costs to start, so both run one mounted file.
        mounted = module | {"base_image": image, "volumes": [f"{busybox}:{busybox}:ro"]}
        contenders = {
            "in containers": steady_rate(scalebox, scalebox.start_app({"work": mounted}), tasks),
            "from the image's own layer": steady_rate(
                scalebox, scalebox.start_app({"work": module | {"base_image": image}}), tasks
            ),
            "plain processes": steady_rate(scalebox, scalebox.start_app({"work": module}), tasks),
        }
        if bench.with_peers:
            commands = [["docker", "run", "--rm", "--network=none", image, busybox, "true"]] * one_offs
            contenders["docker run per task"] = lambda: one_offs / seconds_of(lambda: list(pool.map(run, commands)))
        rates = bench.compare(contenders, "tasks/s")
    bench.at_least("against plain processes", rates["in containers"] / rates["plain processes"], 0.9)


def stock(bench: Bench) -> None:
    """from `scalebox run` on a running server to the first line of a script in a new slot"""
    with Installation(bench) as scalebox:
        scalebox.pids()
        module = scalebox.script("work", 'echo "${EPOCHREALTIME/,/.}"')

        def milliseconds(image: Json) -> float:
            started = time.time()
            app = scalebox.start_app({"work": module | image}, "once\n", wait=True)
            return (float(scalebox.call("app", "output", app)) - started) * 1e3

        times = bench.compare(
            {
                "stock image": lambda: milliseconds({"base_image": "scalebox/agent"}),
                "plain process": lambda: milliseconds({}),
            },
            "ms",
        )
    bench.at_most("stock image", times["stock image"], 50, "ms")


ROWS = [container, stock]
