"""Starting an app, adding tasks and reading their results."""

import json
import os
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import IO, Any

from scalebox._command import NotFound, Waiter, binary, check, run
from scalebox._shared import Shared
from scalebox._text import Value, text, texts

FAILED, TIMED_OUT = 1, 124
FLUSH_SECONDS = 0.05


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

    def add(
        self, bodies: Iterable[Value], module: str | None = None, headers: Mapping[str, Value] | None = None
    ) -> int:
        """Adds a task per body, as they come, and gives how many were new. They are durable when it returns."""
        command = [binary(), "task", "add", "--null", "--direct", "--json", *self._caller()]
        command += ["--headers", json.dumps(texts(headers)), *([f"--sink-module={module}"] if module else [])]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as adding:
            assert adding.stdin is not None
            try:
                _feed(adding.stdin, [bodies] if isinstance(bodies, str | bytes | os.PathLike | Mapping) else bodies)
            except BaseException:
                # Closing the pipe would pass half of the list off as the whole.
                adding.kill()
                adding.communicate()
                raise
            output, message = adding.communicate()
        check(adding.returncode, message)
        return int(json.loads(output)["num_tasks"])

    def results(self, module: str | None = None, *, in_order: bool = False) -> Iterator[Result]:
        """Gives each task as it ends, or in the order of creation, until the app has nothing left to do."""
        if module is not None and module not in self.show()["modules"]:
            raise NotFound(f"app {self.id} has no module {module!r}")
        names = [field.name for field in fields(Result)]
        with Waiter(["app", "output", "--json", "--follow", *self._caller(), *(["-k"] if in_order else [])]) as waiter:
            for task in map(json.loads, waiter.stdout or ()):
                if module in (None, task["module"]):
                    yield Result(*(task[name] for name in names))
            check(waiter.code(), waiter.last_message)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the app has nothing left to do, and says whether all of it succeeded."""
        with Waiter(["app", "wait", *self._caller(), *([] if timeout is None else [f"--timeout={timeout}"])]) as waiter:
            code = waiter.code()
        if code == TIMED_OUT:
            raise TimeoutError(f"app {self.id} still has work after {timeout} s")
        if code != FAILED:
            check(code, waiter.last_message)
        return code == 0

    def show(self) -> dict[str, Any]:
        """As `scalebox app show --json`."""
        return dict(json.loads(self._call("app show --json")))

    def finish(self) -> None:
        """Marks the app FINISHED, which ends its slots."""
        self._call("app set-finished")

    def cancel(self) -> None:
        self._call("app cancel")


def _feed(pipe: IO[bytes], bodies: Iterable[Value]) -> None:
    """A write for each body would be slow, so a thread sends what has gathered while `bodies` takes its time."""
    done = threading.Event()

    def flush() -> None:
        with suppress(BrokenPipeError):
            while not done.wait(FLUSH_SECONDS):
                pipe.flush()

    flusher = threading.Thread(target=flush)
    flusher.start()
    try:
        for body in map(text, bodies):
            if "\0" in body:
                raise ValueError(f"a body cannot hold a NUL: {body[:80]!r}")
            try:
                pipe.write(os.fsencode(body) + b"\0")
            except BrokenPipeError:
                return  # A refusal closes the pipe, and its message follows.
    finally:
        done.set()
        flusher.join()


def start(path: str | os.PathLike[str], *, env_file: str | os.PathLike[str] | None = None) -> App:
    """Creates and starts the app in this directory or file, and the server too if none runs."""
    options = [] if env_file is None else [f"--env-file={os.fspath(env_file)}"]
    file = os.path.join(path, "app.yaml") if os.path.isdir(path) else os.fspath(path)
    place = os.path.abspath(path) if os.path.isdir(path) and os.path.exists(file) else f"--app-file={file}"
    return App(json.loads(run(["run", *options, place]))["app_id"])
