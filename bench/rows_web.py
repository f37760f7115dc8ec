"""The dashboard and the HTTP API."""

import http.client
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from installation import Installation
from measure import Bench, numbered_lines, seconds_of, wait_until
from rows_hosts import TRUE, steady_rate

DASHBOARDS = 10
REFRESH_SECONDS = 2.0

# What each page of the dashboard asks for, and the lists that are hardest for the store.
OF_ANY_TAB = ["/apps/1", "/explain?app=1"]
PAGES = {
    "apps": ["/apps?limit=1000", "/status", "/explain"],
    "an app's graph": [*OF_ANY_TAB, "/apps/1/report", "/slots?app=1&troubled=true"],
    "timeline": [*OF_ANY_TAB, "/apps/1/timeline"],
    "tasks": [*OF_ANY_TAB, "/apps/1/modules", "/clusters", "/apps/1/tasks"],
    "a task": ["/tasks/2", "/apps/1", "/events?app=1&task=2"],
    "vtasks": [*OF_ANY_TAB, "/apps/1/vtasks"],
    "report": [*OF_ANY_TAB, "/apps/1/report.html"],
    "hosts": ["/hosts", "/slots?troubled=true", "/apps", "/apps/1/report"],
    "events": ["/events/latest"],
}
LISTS = {
    "1,000 tasks": ["/apps/1/tasks?limit=1000"],
    "failed tasks": ["/apps/1/tasks?status=failed"],
    "tasks of a status that none has": ["/apps/1/tasks?status=cancelled"],
    "tasks of a host that has none": ["/apps/1/tasks?host=n9"],
}


class Api:
    def __init__(self, scalebox: Installation) -> None:
        dashboard = scalebox.rows("dashboard")[0]
        self.connection = http.client.HTTPConnection(urlsplit(dashboard["api"]).netloc)
        self.headers = {"Authorization": f"Bearer {dashboard['token']}"}

    def get(self, path: str) -> bytes:
        self.connection.request("GET", path, headers=self.headers)
        response = self.connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"{path}: {response.read()!r}")
        return response.read()

    def milliseconds(self, paths: list[str]) -> float:
        return 1e3 * seconds_of(lambda: [self.get(f"/api/v1{path}") for path in paths])


def pages(bench: Bench) -> None:
    """every page of the dashboard, with 1,000,000 finished tasks stored"""
    tasks = bench.scaled(1_000_000)
    with Installation(bench) as scalebox:
        app = scalebox.start_app(
            {"work": {"slots": ["h0:2"], "parameters": {"task_batch_size": 1000}}}, numbered_lines(tasks)
        )
        wait_until("the tasks", lambda: scalebox.succeeded(app) == tasks, pause=0.5)
        api = Api(scalebox)
        times = bench.compare(
            {name: partial(api.milliseconds, paths) for name, paths in (PAGES | LISTS).items()}
            | {
                "/metrics": lambda: 1e3 * seconds_of(lambda: api.get("/metrics")),
                "scalebox app report": lambda: 1e3 * seconds_of(lambda: scalebox.call("app", "report")),
            },
            "ms",
        )
        report: dict[str, Any] = json.loads(api.get("/api/v1/apps/1/report"))
        if report["modules"][0]["attempts"] != tasks:
            raise RuntimeError(f"the report does not count every attempt: {report}")
    bench.at_most("the slowest", max(times.values()), 100, "ms")


@contextmanager
def open_dashboards(scalebox: Installation) -> Iterator[None]:
    """Asks what browsers would, on all pages in turn. Their drawing is left out: it is done on other machines."""
    closed = threading.Event()

    def watch(api: Api, number: int) -> None:
        pause = REFRESH_SECONDS * number / DASHBOARDS
        while not closed.wait(pause):
            api.milliseconds(list(PAGES.values())[(number + 1) % len(PAGES)])
            pause = REFRESH_SECONDS

    watchers = [threading.Thread(target=watch, args=(Api(scalebox), number)) for number in range(DASHBOARDS)]
    for watcher in watchers:
        watcher.start()
    try:
        yield
    finally:
        closed.set()
        for watcher in watchers:
            watcher.join()


def dashboards(bench: Bench) -> None:
    """10,000 runs of /bin/true, with ten dashboards open and with none"""
    with Installation(bench) as scalebox:
        rate = steady_rate(scalebox, scalebox.start_app({"work": TRUE}), bench.scaled(10_000))

        def watched() -> float:
            with open_dashboards(scalebox):
                return rate()

        rates = bench.compare({"ten dashboards": watched, "none": rate}, "tasks/s")
    bench.at_least("against none", rates["ten dashboards"] / rates["none"], 0.95)


ROWS = [pages, dashboards]
