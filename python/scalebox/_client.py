"""Starting an app, adding tasks and reading their results."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from scalebox._command import binary, check, run
from scalebox._shared import Shared

FAILED, TIMED_OUT = 1, 124


@dataclass(frozen=True, slots=True)
class Result:
    """A task that has succeeded or failed for good, with the output of its last attempt."""

    id: int
    module: str
    body: str
    headers: dict[str, str]
    status: str
    code: int
    cause: str
    attempts: int
    host: str
    stdout: str
    stderr: str

    @property
    def ok(self) -> bool:
        return self.status == "succeeded"

    def json(self) -> Any:
        """The value that a resident function returned, which is the last line that it printed."""
        return json.loads(self.stdout.rstrip("\n").rpartition("\n")[2])


class App(Shared):
    """An app of the server in `$SCALEBOX_HOME`. `App(3)` takes up one that exists."""

    def __init__(self, id: int) -> None:
        self.id = id

    def _caller(self) -> list[str]:
        return ["--app-id", str(self.id)]

    def add(self, bodies: Iterable[str], module: str | None = None, headers: Mapping[str, str] | None = None) -> int:
        """Adds a task per body, as they come, and gives how many were new. They are durable when it returns."""
        command = [binary(), "task", "add", "--null", *self._caller(), "--headers", json.dumps(dict(headers or {}))]
        command += [f"--sink-module={module}"] if module else []
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as adding:
            try:
                # A refusal closes the pipe, and its message follows.
                with suppress(BrokenPipeError):
                    for body in [bodies] if isinstance(bodies, str) else bodies:
                        assert adding.stdin is not None
                        adding.stdin.write(_encode(body))
            except BaseException:
                # Closing the pipe would pass half of the list off as the whole.
                adding.kill()
                raise
            output, message = adding.communicate()
        check(adding.returncode, message)
        return int(json.loads(output)["num_tasks"])

    def results(self, module: str | None = None, *, in_order: bool = False) -> Iterator[Result]:
        """Gives each task as it ends, or in the order of creation, until the app has nothing left to do."""
        command = [binary(), "app", "output", "--json", "--follow", *self._caller(), *(["-k"] if in_order else [])]
        names = [field.name for field in fields(Result)]
        with (
            tempfile.TemporaryFile() as messages,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages) as following,
        ):
            try:
                for task in map(json.loads, following.stdout or ()):
                    if module in (None, task["module"]):
                        yield Result(*(task[name] for name in names))
                code = following.wait()
            finally:
                following.kill()
            messages.seek(0)
            check(code, messages.read().rstrip().rpartition(b"\n")[2])

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the app has nothing left to do, and says whether all of it succeeded."""
        limit = [] if timeout is None else ["--timeout", str(timeout)]
        done = subprocess.run([binary(), "app", "wait", *self._caller(), *limit], capture_output=True, check=False)
        if done.returncode == TIMED_OUT:
            raise TimeoutError(f"app {self.id} still has work after {timeout} s")
        if done.returncode != FAILED:
            check(done.returncode, done.stderr)
        return done.returncode == 0

    def show(self) -> dict[str, Any]:
        """As `scalebox app show --json`."""
        return dict(json.loads(self._call("app show --json")))

    def finish(self) -> None:
        """Marks the app FINISHED, which ends its slots."""
        self._call("app set-finished")

    def cancel(self) -> None:
        self._call("app cancel")


def _encode(body: str) -> bytes:
    if "\0" in body:
        raise ValueError(f"a body cannot hold a NUL: {body[:80]!r}")
    return os.fsencode(body) + b"\0"


def start(path: str | os.PathLike[str], *, env_file: str | os.PathLike[str] | None = None) -> App:
    """Creates and starts the app in this directory or file, and the server too if none runs."""
    options = [] if env_file is None else [f"--env-file={os.fspath(env_file)}"]
    file = os.path.join(path, "app.yaml") if os.path.isdir(path) else os.fspath(path)
    place = os.path.abspath(path) if os.path.isdir(path) and os.path.exists(file) else f"--app-file={file}"
    return App(json.loads(run(["run", *options, place]))["app_id"])
