"""A function as a resident module: the process starts once per slot, and calls the function for each task."""

import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

from scalebox._log import Logs, write_all
from scalebox._shared import Shared
from scalebox._text import Value, text, texts, write_result

ANSWERS = 3

encode = json.JSONEncoder(ensure_ascii=False).encode


class Fail(Exception):
    """Raise it to fail the task with an exit code that `retry_rules` can name. Any other exception gives 1."""

    def __init__(self, code: int, message: str = "") -> None:
        if not 1 <= code <= 255:
            raise ValueError(f"an exit code is 1 to 255, not {code}")
        super().__init__(message)
        self.code = code


class Task(Shared):
    """A unit test can make one, as `Task("a.fits")`, and look at `emitted` afterwards."""

    __slots__ = ("attempt", "body", "emitted", "fields", "gathered", "headers", "id", "inputs", "outputs", "vtask_dir")

    def __init__(
        self,
        body: str,
        headers: dict[str, str] | None = None,
        id: int = 0,
        attempt: int = 1,
        vtask_dir: str | None = None,
        fields: dict[str, str] | None = None,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        gathered: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.body = body
        self.headers = {} if headers is None else headers
        self.id = id
        self.attempt = attempt
        self.vtask_dir = vtask_dir
        self.fields = {} if fields is None else fields
        self.inputs = inputs
        self.outputs = outputs
        self.gathered = gathered
        self.emitted: list[dict[str, Any]] = []

    @property
    def checkpoint_dir(self) -> str:
        """The task's own directory, which is there again for its next attempt. It is made when first asked for."""
        path = os.path.join(os.environ["CHECKPOINTS_DIR"], str(self.id))
        os.makedirs(path, exist_ok=True)
        return path

    def emit(self, body: Value, module: str | None = None, headers: Mapping[str, Value] | None = None) -> None:
        """Adds a follow-on task, to the default sink unless a module is named. It exists once this task succeeds."""
        self.emitted.append({"module": module, "body": text(body), "headers": texts(headers)})

    def _caller(self) -> list[str]:
        return ["--task-id", str(self.id)]


def take_channels() -> tuple[TextIO, int]:
    """Gives the questions, and the descriptor for answers. No function or child can then eat or garble either."""
    questions, answers = os.fdopen(os.dup(0), encoding="utf-8"), os.dup(ANSWERS)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.close(ANSWERS)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    return questions, answers


class Module:
    """Calling it calls the function, as a unit test would."""

    def __init__(self, function: Callable[[Task], object]) -> None:
        self.function = function

    def __call__(self, task: Task) -> object:
        return self.function(task)

    def serve(self) -> None:
        """Answers tasks until the slot ends."""
        if "SCALEBOX_RESIDENT" not in os.environ:
            sys.exit("this script is a resident scalebox module: run it from an app file, with `resident: yes`")
        questions, answers = take_channels()
        logs = Logs() if int(os.environ["SCALEBOX_RESIDENT"]) > 1 else None
        decode = json.JSONDecoder().raw_decode
        try:
            for line in questions:
                write_all(answers, self._answer(decode(line)[0], logs))
        finally:
            if logs:
                logs.pass_on()

    def _answer(self, asked: dict[str, Any], logs: Logs | None) -> bytes:
        task = Task(**asked)
        if logs:
            logs.begin(is_alone=task.attempt > 1)
        code, fields = self._run(task)
        sys.stdout.flush()
        sys.stderr.flush()
        if printed := logs.take() if logs else None:
            fields += b"," + encode(printed).encode()[1:-1]
        return b'{"id":%d,"code":%d%b}\n' % (task.id, code, fields)

    def _run(self, task: Task) -> tuple[int, bytes]:
        """Gives the code, and the answer's result and tasks: what JSON cannot hold fails the task too."""
        try:
            value = self.function(task)
            fields = b',"result":null'
            if value is not None:
                result, shown = write_result(value)
                fields = b',"result":' + result.encode()
                print(shown)
            return 0, fields + b',"tasks":' + encode(task.emitted).encode() if task.emitted else fields
        except Exception as error:  # noqa: BLE001 - any error fails the task, not the worker
            traceback.print_exc()
            return error.code if isinstance(error, Fail) else 1, b""


def resident(function: Callable[[Task], object]) -> Module:
    """Makes `function(task)` a module; `.serve()` runs it. What it returns is the task's result, as JSON."""
    return Module(function)
