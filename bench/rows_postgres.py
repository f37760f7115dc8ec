"""The state in PostgreSQL: throughput beside SQLite, and fail-over."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from installation import Installation
from measure import WORKERS, Bench, Unavailable, numbered_lines, wait_until


@contextmanager
def database() -> Iterator[str]:
    """The URL of a fresh PostgreSQL with its default settings, on a socket of its own."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if programs is None:
        raise Unavailable("Debian's postgresql is not installed")
    # It refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="scalebox-bench-database-") as directory:
        if user:
            shutil.chown(directory, user)
        initialise = [f"{programs}/initdb", "--username=scalebox", "--encoding=UTF8", "--no-sync", directory]
        subprocess.run(initialise, user=user, cwd=directory, capture_output=True, check=True)
        serve = [f"{programs}/postgres", "-D", directory, "-k", directory, "-h", "", "-p", "5432"]
        with subprocess.Popen(serve, user=user, cwd=directory, stderr=subprocess.DEVNULL) as server:
            try:
                ask = [f"{programs}/pg_isready", "--quiet", "--host", directory, "--port", "5432"]
                wait_until("the database", lambda: subprocess.run(ask, check=False).returncode == 0)
                yield f"postgres://scalebox@/postgres?host={directory}&port=5432"
            finally:
                server.send_signal(signal.SIGINT)


def postgres(bench: Bench) -> None:
    """10,000 runs of /bin/true on two slots, with the state in PostgreSQL on the same machine"""
    count = bench.scaled(10_000)
    with database() as url, Installation(bench) as on_sqlite, Installation(bench) as on_postgres:
        on_postgres.start_server("--store", url)
        for scalebox in (on_sqlite, on_postgres):
            scalebox.filter_rate(WORKERS, "/bin/true")
        contenders = {
            "SQLite": lambda: on_sqlite.filter_rate(count, "/bin/true"),
            "PostgreSQL": lambda: on_postgres.filter_rate(count, "/bin/true"),
        }
        rates = bench.compare(contenders, "tasks/s")
    bench.at_least("against SQLite", rates["PostgreSQL"] / rates["SQLite"], 0.85)


def failover(bench: Bench) -> None:
    """the leader killed, to the first task started by its standby"""

    def seconds() -> float:
        with database() as url, Installation(bench) as first, Installation(bench) as second:
            leader = first.start_server("--listen", "127.0.0.1:0", "--store", url)
            second.start_server("--listen", "127.0.0.1:0", "--store", url)
            # The old h0 may still start what it has prefetched, so only the new one's tasks count.
            lines = f'[[ $PATH == *"{second.home}"* ]] && stamp new || stamp old; sleep 0.1'
            first.start_app({"work": first.script("work", lines)}, numbered_lines(1_000))
            wait_until("a task", lambda: first.stamps("old"))
            killed = time.time()
            leader.kill()
            wait_until("the take-over", lambda: first.stamps("new"))
            return first.stamps("new")[0] - killed

    bench.at_most("to the next task", bench.compare({"scalebox": seconds}, "s")["scalebox"], 3, "s")


ROWS = [postgres, failover]
