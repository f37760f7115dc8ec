"""A function as a resident module: the process starts once per slot, and calls the function for each task."""

import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from scalebox._shared import Shared

ANSWERS = 3


class Fail(Exception):
    """Raise it to fail the task with an exit code that `retry_rules` can name. Any other exception gives 1."""

    def __init__(self, code: int, message: str = "") -> None:
        if not 1 <= code <= 255:
            raise ValueError(f"an exit code is 1 to 255, not {code}")
        super().__init__(message)
        self.code = code


class Task(Shared):
    __slots__ = ("_emitted", "attempt", "body", "headers", "id", "vtask_dir")

    def __init__(self, line: dict[str, Any]) -> None:
        self.id: int = line["id"]
        self.body: str = line["body"]
        self.headers: dict[str, str] = line["headers"]
        self.attempt: int = line.get("attempt", 1)
        self.vtask_dir: str | None = line.get("vtask_dir")
        self._emitted: list[dict[str, object]] = []

    @property
    def checkpoint_dir(self) -> str:
        """The task's own directory, which is there again for its next attempt. It is made when first asked for."""
        path = os.path.join(os.environ["CHECKPOINTS_DIR"], str(self.id))
        os.makedirs(path, exist_ok=True)
        return path

    def emit(self, body: str, module: str | None = None, headers: Mapping[str, str] | None = None) -> None:
        """Adds a follow-on task, to the default sink unless a module is named. It exists once this task succeeds."""
        self._emitted.append({"module": module, "body": str(body), "headers": dict(headers or {})})

    def _caller(self) -> list[str]:
        return ["--task-id", str(self.id)]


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
        # The function and its children must not eat the next task, nor write among the answers.
        questions, answers = os.fdopen(os.dup(0), encoding="utf-8"), os.dup(ANSWERS)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.close(ANSWERS)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True)
        # With several tasks in flight, only the answer can say which of them printed what.
        logs = (io.StringIO(), io.StringIO()) if int(os.environ["SCALEBOX_RESIDENT"]) > 1 else None
        if logs:
            sys.stdout, sys.stderr = logs
        decode = json.JSONDecoder().raw_decode
        for line in questions:
            answer = memoryview(self._answer(Task(decode(line)[0]), logs))
            while answer:
                answer = answer[os.write(answers, answer) :]

    def _answer(self, task: Task, logs: tuple[io.StringIO, io.StringIO] | None) -> bytes:
        code = self._run(task)
        sys.stdout.flush()
        sys.stderr.flush()
        has_logged = logs and (logs[0].tell() or logs[1].tell())
        if not task._emitted and not has_logged:
            return b'{"id":%d,"code":%d}\n' % (task.id, code)
        answer: dict[str, object] = {"id": task.id, "code": code, "tasks": task._emitted}
        for name, log in zip(("stdout", "stderr"), logs or (), strict=False):
            answer[name] = log.getvalue().encode(errors="replace").decode()
            log.seek(0)
            log.truncate()
        return json.dumps(answer).encode() + b"\n"

    def _run(self, task: Task) -> int:
        try:
            result = self.function(task)
            if result is not None:
                print(result if isinstance(result, str) else json.dumps(result))
        except Exception as error:  # noqa: BLE001 - any error fails the task, not the worker
            traceback.print_exc()
            return error.code if isinstance(error, Fail) else 1
        return 0


def resident(function: Callable[[Task], object]) -> Module:
    """Makes `function(task)` a module; `.serve()` runs it. What it returns is printed: text as it is, else as JSON."""
    return Module(function)
