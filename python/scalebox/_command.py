"""Running the `scalebox` command, through which this package does everything."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence

NOT_FOUND = 2


class Error(Exception):
    """A `scalebox` command failed. The message is the command's own."""


class NotFound(Error):
    """What was asked for does not exist, or the queue is empty."""


def binary() -> str:
    """The one on PATH, which in a task is the task's own, else the one that was installed with this package."""
    return shutil.which("scalebox") or os.path.join(sysconfig.get_path("scripts"), "scalebox")


def check(code: int, message: bytes) -> None:
    if code != 0:
        raise (NotFound if code == NOT_FOUND else Error)(message.decode(errors="replace").strip())


def run(options: Sequence[str], *arguments: object) -> str:
    """Gives the command's output less its line end. Arguments are never read as flags."""
    words = [binary(), *options, *(["--", *map(str, arguments)] if arguments else [])]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    check(done.returncode, done.stderr)
    return done.stdout.decode(errors="replace").removesuffix("\n")
