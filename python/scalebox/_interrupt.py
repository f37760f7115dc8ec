"""Ctrl-C pauses the apps that this process has started, as it does under `scalebox run --wait`."""

import atexit
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from scalebox._command import Error, NotFound, run

_started: set[int] = set()
os.register_at_fork(after_in_child=_started.clear)


def adopt(app: int) -> None:
    _started.add(app)


def is_ours(app: int) -> bool:
    return app in _started


@contextmanager
def pausing(app: int) -> Iterator[None]:
    """For a call that takes long. It pauses the app even if the program then catches the `KeyboardInterrupt`."""
    try:
        yield
    except KeyboardInterrupt:
        if is_ours(app):
            _pause(app)
        raise


def has_ended_the_program() -> bool:
    """Whether a Ctrl-C has, wherever it struck. At a prompt, the last exception has ended nothing."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")


@atexit.register
def _pause_all_after_interrupt() -> None:
    if has_ended_the_program():
        for app in sorted(_started):
            _pause(app)


def _pause(app: int) -> None:
    try:
        with suppress(NotFound):
            shown = json.loads(run(["app", "show", "--json", "--app-id", str(app)]))
            has_work = any(shown["tasks"][status] for status in ("ready", "queued", "running"))
            if shown["status"] == "RUNNING" and has_work:
                run(["app", "pause", "--interrupt", "--app-id", str(app)])
    except Error as error:
        print(f"scalebox: app {app} may still run: {error}", file=sys.stderr)
