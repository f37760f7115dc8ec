"""Semaphores, variables, globals and queues."""

import json
import re
from contextlib import suppress

from scalebox._command import NotFound, run

LOOKS_LIKE_REGEX = re.compile(r"^\^|\.[*+]")


class Shared:
    """An app's shared state. From a task, each change happens once, however often the task is tried."""

    __slots__ = ()

    def _caller(self) -> list[str]:
        raise NotImplementedError

    def _call(self, command: str, *arguments: object) -> str:
        return run([*command.split(), *self._caller()], *arguments)

    def _value(self, command: str, name: str, *arguments: object) -> str:
        """The command would take a missing name such as `a.+b` for a regex, and act on others that match it."""
        kind, exactly = command.split()[0], f"^{re.escape(name)}$"
        if LOOKS_LIKE_REGEX.search(name):
            values = json.loads(self._call(command, exactly, *arguments))
            if name in values:
                return str(values[name])
        else:
            with suppress(NotFound):
                return self._call(command, name, *arguments)
            # This raises if it is the app that is missing.
            self._call(f"{kind} get", exactly)
        raise NotFound(f"there is no {kind} `{name}`")

    def create_semaphore(self, name: str, value: int, *, exist_ok: bool = False) -> None:
        self._call("semaphore create" + (" --conflict-action IGNORE" if exist_ok else ""), name, value)

    def semaphore(self, name: str) -> int:
        return int(self._value("semaphore get", name))

    def increment(self, name: str, by: int = 1) -> int:
        """Gives the new value."""
        return int(self._value("semaphore increment-n", name, by))

    def decrement(self, name: str, by: int = 1) -> int:
        """Gives the new value. The task that gets 0 is the last of a join."""
        return self.increment(name, -by)

    def variable(self, name: str) -> str:
        return self._value("variable get", name)

    def set_variable(self, name: str, value: str) -> None:
        self._call("variable set", name, value)

    def get_global(self, name: str) -> str:
        return self._value("global get", name)

    def set_global(self, name: str, value: str) -> None:
        self._call("global set", name, value)

    def push(self, queue: str, value: str, priority: float = 0) -> None:
        self._call("queue push", queue, value, priority)

    def pull(self, queue: str) -> str:
        return self._call("queue pull", queue)
