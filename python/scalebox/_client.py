"""Starting an app, adding tasks and reading their results."""

import base64
import json
import os
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from datetime import timedelta
from typing import IO, Any

from scalebox import _interrupt
from scalebox._command import Error, Incomplete, Waiter, check, command, read_message, run
from scalebox._shared import Shared
from scalebox._text import Value, read_result, text, texts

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
    value: Any = None
    """What a resident function returned."""
    _has_value: bool = field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        return self.status == "succeeded"

    def json(self) -> Any:
        """The value that a resident function returned. For any other script, the last line that it printed."""
        if self._has_value or (self.ok and not self.stdout):
            return self.value
        last_line = self.stdout.rstrip("\n").rpartition("\n")[2]
        try:
            return json.loads(last_line)
        except ValueError:
            raise Error(f"task {self.id} {self.status}, and its last line is no JSON: {last_line[:80]!r}") from None


class _CutResult(Result):
    """Its standard output was cut, and so cannot be read."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "stdout":
            raise Incomplete(_cut_message(self.id))
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"Result(id={self.id}, module={self.module!r}, body={self.body!r}, status={self.status!r}, stdout=<cut>)"


def _field(task: dict[str, Any], name: str) -> Any:
    """Bytes that are not UTF-8 come as in a file's name, so that `os.fsencode` gives them back."""
    exact = task.get(f"{name}_base64")
    return task[name] if exact is None else os.fsdecode(base64.b64decode(exact))


def _cut_message(task: int) -> str:
    return f"the standard output of task {task} was cut; the module's `output_text_size` sets how much is kept"


class App(Shared):
    """An app of the server in `$SCALEBOX_HOME`. `App(3)` takes up one that exists."""

    def __init__(self, id: int) -> None:
        self.id = id

    def __repr__(self) -> str:
        return f"App({self.id})"

    def _caller(self) -> list[str]:
        return ["--app-id", str(self.id)]

    def add(
        self,
        bodies: Iterable[Value],
        module: str | None = None,
        headers: Mapping[str, Value] | None = None,
        *,
        fields: Mapping[str, Value] | None = None,
        after: Iterable[int] = (),
    ) -> int:
        """Adds a task per body, as they come, and gives how many were new. They are durable when it returns.

        They start only when the tasks with the ids in `after` have succeeded.
        """
        words = command("task", "add", "--null", "--direct", "--json", *self._caller())
        words += ["--headers", json.dumps(texts(headers)), *([f"--sink-module={module}"] if module else [])]
        words += [f"--field={name}={value}" for name, value in texts(fields).items()]
        words += [f"--after={task}" for task in after]
        pipe = subprocess.PIPE
        with _interrupt.pausing(self.id), subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe) as adding:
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

    def add_graph(self, tasks: Iterable[Mapping[str, Any]]) -> int:
        """Adds tasks such as `{"name": "b", "after": ["a"]}`, all or none, and gives how many were new."""
        lines = "".join(json.dumps(dict(task), default=os.fspath) + "\n" for task in tasks)
        words = command("task", "add", "--graph=-", "--direct", "--json", *self._caller())
        with _interrupt.pausing(self.id):
            added = subprocess.run(words, input=lines.encode(), capture_output=True, check=False)
        check(added.returncode, added.stderr)
        return int(json.loads(added.stdout)["num_tasks"])

    def rerun(self, *tasks: int, module: str | None = None) -> int:
        """Runs these finished tasks, or the module's, again, and then whatever depends on them. Gives how many."""
        which = [*map(str, tasks), *([f"--module={module}"] if module else [])]
        return int(json.loads(run(["task", "rerun", *self._caller(), *which]))["num_tasks"])

    def results(self, module: str | None = None, *, in_order: bool = False) -> Iterator[Result]:
        """Gives each task as it ends, or in the order of creation, until the app has nothing left to do.

        Raises `Incomplete` at the end if the app has stopped short, or if a task's output was cut.
        """
        names = [each.name for each in fields(Result) if each.default is MISSING]
        options = [*(["-k"] if in_order else []), *([] if module is None else [f"--module={module}"])]
        first_cut = None
        with _interrupt.pausing(self.id), self._waiter("app output --json --follow", options) as waiter:
            for task in map(json.loads, waiter.stdout or ()):
                is_cut = task["stdout_cut_from"] is not None
                first_cut = first_cut or (task["id"] if is_cut else None)
                values = {name: _field(task, name) for name in names}
                values |= {"value": read_result(task.get("result")), "_has_value": "result" in task}
                yield (_CutResult if is_cut else Result)(**values)
            # The command counts failed tasks as a gap, but here each of them is a result.
            if waiter.code() != FAILED or read_message(waiter.last_message)[0] != "incomplete":
                check(waiter.code(), waiter.last_message)
        app = self.show()
        lost = app["expired_tasks"]
        if lost and module is not None:
            lost = json.loads(run(["module", "show", "--json", *self._caller(), "--", module]))["expired_tasks"]
        expired = [f"`keep_days` has deleted {lost} of its results"] if lost else []
        if gaps := [*app["problems"], *expired, *([_cut_message(first_cut)] if first_cut else [])]:
            raise Incomplete(f"app {self.id}: {'; '.join(gaps)}")

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the app has nothing left to do. False means that tasks failed or that the app was cancelled.

        Raises `Incomplete` if work is undone though no task shows it, as when a vtask never reached its tail.
        """
        limit = [] if timeout is None else [f"--timeout={max(timeout, 0)}"]
        with _interrupt.pausing(self.id), self._waiter("app wait", limit) as waiter:
            code = waiter.code()
        if code == TIMED_OUT:
            raise TimeoutError(f"app {self.id} still has work after {timeout} s")
        # The command exits 1 also when it cannot wait at all.
        if code == FAILED:
            app = self.show()
            if app["tasks"]["failed"] or (app["problems"] and app["status"] == "CANCELLED"):
                return False
            if app["problems"]:
                raise Incomplete(f"app {self.id}: {'; '.join(app['problems'])}")
        check(code, waiter.last_message)
        return True

    def _waiter(self, name: str, options: list[str]) -> Waiter:
        foreground = ["--foreground"] if _interrupt.is_ours(self.id) else []
        return Waiter([*name.split(), *self._caller(), *foreground, *options])

    def show(self) -> dict[str, Any]:
        """As `scalebox app show --json`."""
        return dict(json.loads(self._call("app show --json")))

    def outcome(self) -> str:
        """`running`, `stalled`, `succeeded` or `failed`. Unlike `wait`, it returns at once."""
        return str(self.show()["outcome"])

    def tasks(
        self,
        module: str | None = None,
        *,
        status: str | None = None,
        body: Value | None = None,
        fields: Mapping[str, Value] | None = None,
    ) -> list[dict[str, Any]]:
        """As `scalebox task list --json`. In `body` and in a field's value, `*` stands for any text."""
        given = {"module": module, "status": status, "body": None if body is None else text(body)}
        options = [f"--{name}={value}" for name, value in given.items() if value is not None]
        options += [f"--field={name}={value}" for name, value in texts(fields).items()]
        return _records(["task", "list", *self._caller(), *options])

    def resume(self) -> None:
        """Goes on after a pause, such as the one that Ctrl-C makes."""
        self._call("app resume")

    def finish(self) -> None:
        """Marks the app FINISHED, which ends its slots."""
        self._call("app set-finished")

    def cancel(self) -> None:
        self._call("app cancel")

    def delete(self) -> None:
        """Ends its tasks, and removes it with all its records."""
        self._call("app delete")


def _records(words: list[str]) -> list[dict[str, Any]]:
    return [json.loads(line) for line in run([*words, "--json"]).split("\n") if line]


def prune(older_than: str | timedelta, *, failed: bool = False, dry_run: bool = False) -> list[dict[str, Any]]:
    """Deletes the apps that succeeded longer ago than an age such as `"30d"`, and lists them."""
    age = older_than if isinstance(older_than, str) else f"{older_than.total_seconds()}s"
    flags = [flag for flag, is_set in [("--failed", failed), ("--dry-run", dry_run)] if is_set]
    return _records(["app", "prune", f"--older-than={age}", *flags])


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
    app = App(json.loads(run(["run", *options, place]))["app_id"])
    _interrupt.adopt(app.id)
    return app
