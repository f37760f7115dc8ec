"""Running the `scalebox` command, through which this package does everything."""

import errno
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import suppress

NOT_FOUND = 2


class Error(Exception):
    """A `scalebox` command failed. The message is the command's own."""


class NotFound(Error):
    """What was asked for does not exist, or the queue is empty."""


class Incomplete(Error):
    """The results are not all there: work was left undone, an input stream broke, or output was cut."""


def binary() -> str:
    """The one on PATH, which in a task is the task's own, else the one that was installed with this package."""
    return shutil.which("scalebox") or os.path.join(sysconfig.get_path("scripts"), "scalebox")


def command(*words: str) -> list[str]:
    return [binary(), "--json-messages", *words]


def read_message(line: bytes) -> tuple[str | None, str]:
    """The kind and the text of a line of standard error. Only the kind may be acted on, since wording changes."""
    with suppress(ValueError, TypeError, KeyError):
        message = json.loads(line)
        return message["kind"], message["message"]
    return None, line.decode(errors="replace").rstrip()


def check(code: int, stderr: bytes) -> None:
    if code != 0:
        message = "\n".join(read_message(line)[1] for line in stderr.splitlines())
        raise (NotFound if code == NOT_FOUND else Error)(message.strip())


def run(options: Sequence[str], *arguments: object) -> str:
    """Gives the command's output less its line end, and passes on its warnings. Arguments are never read as flags."""
    words = command(*options, *(["--", *map(str, arguments)] if arguments else []))
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        why = "a value is past the 128 KiB that one argument can hold" if error.errno == errno.E2BIG else error
        raise Error(f"cannot run scalebox: {why}") from error
    check(done.returncode, done.stderr)
    sys.stderr.write(done.stderr.decode(errors="replace"))
    return done.stdout.decode(errors="replace").removesuffix("\n")


class Waiter(subprocess.Popen[bytes]):
    """A command that waits for an app. Of its progress only stalls are passed on, so that nothing waits in silence."""

    def __init__(self, options: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        super().__init__(command(*options), stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
        self.last_message = b""
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in self.stderr or ():
            self.last_message = line
            kind, message = read_message(line)
            if kind == "stalled":
                sys.stderr.write(f"scalebox: stalled: {message}\n")

    def code(self) -> int:
        self._listener.join()
        return self.wait()

    def __exit__(self, *details: object) -> None:
        self.kill()
        self.code()
        super().__exit__(None, None, None)
