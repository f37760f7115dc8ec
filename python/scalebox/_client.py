"""Starting an app, adding tasks and reading their results."""

import json
import os
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import IO, Any

from scalebox._command import Error, Incomplete, Waiter, binary, check, run
from scalebox._shared import Shared
from scalebox._text import Value, text, texts

FAILED, TIMED_OUT = 1, 124
FLUSH_SECONDS = 0.05
CUT_MARK = "[... output cut: "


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
        last_line = self.stdout.rstrip("\n").rpartition("\n")[2]
        try:
            return json.loads(last_line)
        except ValueError:
            cut = "; its output was cut, so raise `output_text_size`" if CUT_MARK in self.stdout else ""
            raise Error(
                f"task {self.id} {self.status}, and its last line is no JSON: {last_line[:80]!r}{cut}"
            ) from None


class App(Shared):
    """An app of the server in `$SCALEBOX_HOME`. `App(3)` takes up one that exists."""

    def __init__(self, id: int) -> None:
        self.id = id

    def __repr__(self) -> str:
        return f"App({self.id})"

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
        """Gives each task as it ends, or in the order of creation, until the app has nothing left to do.

        Raises `Incomplete` at the end if the app has stopped short.
        """
        names = [field.name for field in fields(Result)]
        options = [*(["-k"] if in_order else []), *([] if module is None else [f"--module={module}"])]
        with Waiter(["app", "output", "--json", "--follow", *self._caller(), *options]) as waiter:
            for task in map(json.loads, waiter.stdout or ()):
                yield Result(*(task[name] for name in names))
            check(waiter.code(), waiter.last_message)
        if gaps := _gaps(self.show()):
            raise Incomplete(f"app {self.id}: {'; '.join(gaps)}")

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the app has nothing left to do, and says whether all of it succeeded."""
        limit = [] if timeout is None else [f"--timeout={max(timeout, 0)}"]
        with Waiter(["app", "wait", *self._caller(), *limit]) as waiter:
            code = waiter.code()
        if code == TIMED_OUT:
            raise TimeoutError(f"app {self.id} still has work after {timeout} s")
        # The command exits 1 also when it cannot wait at all.
        if code == FAILED and ((app := self.show())["tasks"]["failed"] or _gaps(app)):
            return False
        check(code, waiter.last_message)
        return True

    def show(self) -> dict[str, Any]:
        """As `scalebox app show --json`."""
        return dict(json.loads(self._call("app show --json")))

    def finish(self) -> None:
        """Marks the app FINISHED, which ends its slots."""
        self._call("app set-finished")

    def cancel(self) -> None:
        self._call("app cancel")


def _gaps(app: dict[str, Any]) -> list[str]:
    """Why an app that has nothing left to do has not run all its tasks."""
    cancelled = app["tasks"]["cancelled"]
    return [*app["problems"], *([f"{cancelled} of its tasks were cancelled"] if cancelled else [])]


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
            if not body or "\0" in body:
                raise ValueError(f"a body cannot be empty or hold a NUL: {body[:80]!r}")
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
