"""What a resident function prints while several tasks are in flight, when only its answer can say whose it is."""

import base64
import io
import logging
import os
import signal
import sys
import time
from typing import TextIO

# By then the earlier answers have been read, so the pipe names the right task too, and followers see the output.
HOLD_SECONDS = 0.5
# Longer output goes through the pipe too, which bounds the memory and the size of an answer.
HOLD_BYTES = 17 << 20


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Held(io.BytesIO):
    """Stands under `sys.stdout` or `sys.stderr`, and keeps a quick task's output for its answer."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.until = 0.0

    def fileno(self) -> int:
        return self.descriptor

    def write(self, data: bytes) -> int:  # type: ignore[override]
        count = super().write(data)
        if self.tell() > HOLD_BYTES or time.monotonic() > self.until:
            write_all(self.descriptor, self.take())
        return count

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def _replace(old: TextIO, held: Held) -> TextIO:
    """Handlers of `logging` keep the stream that they were made with, so they move too."""
    old.flush()
    new = io.TextIOWrapper(held, old.encoding, old.errors, line_buffering=True)
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)
    return new


class Logs:
    def __init__(self) -> None:
        self.stdout, self.stderr = Held(1), Held(2)
        sys.stdout = _replace(sys.stdout, self.stdout)
        sys.stderr = _replace(sys.stderr, self.stderr)
        os.register_at_fork(after_in_child=self._disown)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_term)

    def begin(self, *, is_alone: bool) -> None:
        self.stdout.until = self.stderr.until = 0 if is_alone else time.monotonic() + HOLD_SECONDS

    def take(self) -> dict[str, str]:
        """As fields of the answer."""
        if not (self.stdout.tell() or self.stderr.tell()):
            return {}
        stdout, stderr = self.stdout.take(), self.stderr.take().decode(errors="replace")
        try:
            return {"stdout": stdout.decode(), "stderr": stderr}
        except UnicodeDecodeError:
            return {"stdout_base64": base64.b64encode(stdout).decode(), "stderr": stderr}

    def pass_on(self) -> None:
        """For a task that will get no answer."""
        for held in (self.stdout, self.stderr):
            held.until = 0
            write_all(held.descriptor, held.take())

    def _disown(self) -> None:
        self.take()
        self.pass_on()

    def _on_term(self, number: int, _frame: object) -> None:
        self.pass_on()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
